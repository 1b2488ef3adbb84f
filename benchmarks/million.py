"""One real step at 1,048,576 tokens on a CPU, through `k3jax.train`, and how memory grows on the way there.

The run takes one step in each stage, on a single row of plain recall, and is stopped after each to read its peak.
"""

import sys
import tempfile

from tabulate import tabulate

from benchmarks.processes import run
from curricula import K3_STAGES
from k3jax.storage import Folder
from k3jax.training.metrics import read_rows

# A dense KDA layer, a KDA layer with experts, and a causal MLA layer with experts and one head of 24/16.
MODEL = {"layers": 3, "width": 32, "heads": 1, "kda_head_width": 16, "dense_width": 64, "experts": 8}
MODEL |= {"content_key_width": 16, "shared_key_width": 8, "value_width": 16, "latent_width": 16, "expert_width": 16}
# A budget of two steps at 1M, so that the run stops before that stage's evaluation.
FLAGS = [
    *("--config=1m_stage.py", "--model=nano", *(f"--model.{name}={size}" for name, size in MODEL.items())),
    *("--budget.batch_tokens=1", "--budget.tokens=2097152", "--stages.1m.share=1e6"),
    *(f"--stages.{stage.name}.evidence.share=1" for stage in K3_STAGES),
    *(f"--stages.{s.name}.evidence.tasks.{t.name}.weight=0" for s in K3_STAGES for t in s.evidence.tasks[1:]),
    *(
        "--evaluation.questions=1",
        "--evaluation.text_tokens=100",
        "--mesh.context=2",
        "--mesh.expert=2",
        "--compute.remat=layer",
    ),
]


def main() -> None:
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for step in range(1, len(K3_STAGES) + 1):
            command = [sys.executable, "-m", "k3jax.train", *FLAGS, f"--workdir={folder}", f"--stop_after_steps={step}"]
            memory = run(command, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").peak_gib
            row = next(row for row in read_rows(Folder(folder)) if row["step"] == step)
            table.append([row["tokens"], row["seq_len"], row["seq_len"] / row["tokens_per_s"], memory, row["loss"]])
            print(f"Step {step} is done.", flush=True)
    print(tabulate(table, ["tokens so far", "tokens a row", "seconds", "peak GiB", "loss"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
