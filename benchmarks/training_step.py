"""The comparison model's training speed through `k3jax.train`, and then through MaxText.

python -m benchmarks.training_step --peers=PATH/TO/THE/PEERS/bin/python

MaxText calls cloud services by default, so it runs in a Linux network namespace with only loopback.
"""

import argparse
import re
import statistics
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from benchmarks import comparison
from benchmarks.processes import command, run
from k3jax.storage import Folder
from k3jax.training.metrics import read_rows

STEPS, WARM_UP = 7, 2
DOCUMENTS = 16
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Figures(NamedTuple):
    tokens_per_s: float
    peak_gib: float
    first_step: float  # seconds from the command's start to that step's line
    resumed_step: float | None = None  # the same, with the first job's checkpoint and compiled programs
    resumed_peak_gib: float | None = None


def prepare_long_documents(folder: Path) -> Path:
    """A row of MaxText's synthetic data is one document. Shorter ones would save us attention."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    (raw := folder / "raw").mkdir()
    for number in range(DOCUMENTS):
        (raw / f"{number}.txt").write_bytes(b"".join(source.read_bytes() for source in sources[number::DOCUMENTS]))
    run(command("prepare", raw, f"--out={folder}/corpus", "--held_out=0.2"))
    return folder / "corpus"


def time_k3jax(length: int, corpus: Path, workdir: Path, *more: str) -> Figures:
    flags = [f"--config={comparison.__file__}", f"--data={corpus}", f"--workdir={workdir}", *more]
    train = command("train", *flags, f"--stages.only.seq_len={length}")
    first = run([*train, f"--stop_after_steps={STEPS}"])
    speed = statistics.median(row["tokens_per_s"] for row in read_rows(Folder(workdir))[WARM_UP:])
    resumed = run([*train, f"--stop_after_steps={STEPS + 1}"])
    first_step, resumed_step = first.seconds_until(" step 1/"), resumed.seconds_until(f" step {STEPS + 1}/")
    return Figures(speed, first.peak_gib, first_step, resumed_step, resumed.peak_gib)


def time_maxtext(python: str, length: int, workdir: Path) -> Figures:
    base = next(Path(python).parent.parent.glob("lib/*/site-packages/maxtext/configs/base.yml"))
    settings = maxtext_settings(length) | {"base_output_directory": workdir}
    train = [*LOOPBACK_ONLY, python, "-m", "maxtext.trainers.pre_train.train", str(base)]
    train += [f"{name}={value}".replace(" ", "") for name, value in settings.items()]
    finished = run(train, DECOUPLE_GCLOUD="TRUE", HF_HUB_OFFLINE="1", JAX_PLATFORMS="cpu", PYTHONUNBUFFERED="1")
    seconds = [float(found) for found in re.findall(r"completed step: \d+, seconds: ([\d.]+)", finished.output)]
    speed = length / statistics.median(seconds[WARM_UP:])
    return Figures(speed, finished.peak_gib, finished.seconds_until("completed step: 0,"))


def maxtext_settings(length: int) -> dict[str, object]:
    """The fastest that we found."""
    model = comparison.config.model
    off = (
        "enable_goodput_recording monitor_goodput monitor_step_time_deviation enable_gcp_goodput_metrics "
        "enable_gcp_step_deviation_metrics enable_rolling_window_goodput enable_checkpointing enable_tensorboard "
        "scan_layers sparse_matmul megablox"
    )
    return {
        **dict.fromkeys(off.split(), False),
        "kda_kernel": "tokamax",
        "remat_policy": "none",
        "hardware": "cpu",
        "skip_jax_distributed_system": True,
        "jax_cache_dir": "",
        "run_name": "k3",
        "dataset_type": "synthetic",
        "steps": STEPS,
        "max_target_length": length,
        "per_device_batch_size": 1,
        "dtype": "float32",
        "weight_dtype": "float32",
        "model_name": "kimi-k3",
        "override_model_config": True,
        "vocab_size": model.vocab_size,
        "base_emb_dim": model.width,
        "base_num_decoder_layers": model.layers,
        "full_attn_layers": list(model.mla_layers),
        "attn_res_block_size": model.residual_block,
        "base_num_query_heads": model.heads,
        "base_num_kv_heads": model.heads,
        "head_dim": model.kda_head_width,
        "q_lora_rank": model.query_rank,
        "kv_lora_rank": model.key_value_rank,
        "qk_nope_head_dim": model.content_key_width,
        "qk_rope_head_dim": model.shared_key_width,
        "v_head_dim": model.value_width,
        "base_mlp_dim": model.dense_width,
        "num_experts": model.experts,
        "num_experts_per_tok": model.experts_per_token,
        "routed_expert_hidden_size": model.latent_width,
        "moe_expert_input_dim": model.latent_width,
        "moe_router_input_dim": model.width,
        "base_moe_mlp_dim": model.expert_width,
        "moe_intermediate_size": model.expert_width,
        "shared_intermediate_size": model.shared_experts * model.expert_width,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", required=True, help="the Python that has MaxText")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        corpus = prepare_long_documents(Path(folder))
        for length in flags.lengths:
            figures = {
                f"k3jax, remat={remat}": time_k3jax(
                    length, corpus, Path(folder, f"{remat} {length}"), f"--compute.remat={remat}"
                )
                for remat in ("none", "layer")
            }
            figures["MaxText"] = peer = time_maxtext(flags.peers, length, Path(folder, "maxtext"))
            rows = [(name, own.tokens_per_s / peer.tokens_per_s, *own) for name, own in figures.items()]
            headers = [
                f"{length} tokens",
                "speed-up",
                "tokens/s",
                "peak GiB",
                "first step, s",
                "resumed, s",
                "its peak GiB",
            ]
            print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
