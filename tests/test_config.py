import re
import subprocess
import sys
from pathlib import Path

import pytest
from corpora import write_ranks

from k3jax.config import PRESETS
from k3jax.config.loading import check_with_any_preset, flatten, read_config_file, unflatten
from k3jax.config.timeline import Timeline
from k3jax.errors import UserError
from k3jax.preflight import check_inputs
from k3jax.storage import Folder
from k3jax.train import parse_command
from k3jax.training.describe import _rates
from k3jax.training.fitting import fit_without_data
from k3jax.training.loop import train
from k3jax.training.workdir import Run, write_run

HEADER = "from curricula import K3_STAGES\nfrom k3jax.config import *\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_of(*flags):
    return parse_command(flags)[0]


@pytest.mark.parametrize("preset", PRESETS)
def test_the_stage_files_share_one_schedule_and_directory(preset):
    configs = [config_of(f"--config={name}_stage.py", f"--model={preset}") for name in ("8k", "64k", "256k", "1m")]
    timelines = [Timeline(config) for config in configs]
    phases = timelines[0].phases
    assert [phase.stage.seq_len for phase in phases] == [2**13, 2**16, 2**18, 2**20]
    assert all(timeline.phases == phases for timeline in timelines)
    assert [timeline.goal for timeline in timelines] == [phase.last_step for phase in phases]
    assert timelines[0].tokens == pytest.approx(PRESETS[preset].budget.tokens, rel=0.05)
    assert len({config.workdir for config in configs}) == 1
    assert all(phase.stage.evidence.share > 0 for phase in phases)


def test_the_quickstart_is_the_curriculum_at_a_128th():
    stages = config_of("--config=quickstart.py").stages
    assert [stage.seq_len for stage in stages] == [64, 512, 2048, 8192]
    assert all(stage.evidence.facts >= 8 for stage in stages)


def test_flags_beat_the_file_and_the_file_beats_the_preset(tmp_path):
    (tmp_path / "1m_stage.py").write_text(
        HEADER + "config = Config(stages=K3_STAGES, seed=5, budget=Budget(batch_tokens=7))"
    )
    config = config_of(
        "--config=1m_stage.py", "--model=small", "--model.width=96", "--budget.tokens=2e6", "--compute.remat", "none",
        "--stages.64k.evidence.share=0.5", "--mesh.fsdp=None", "--data", "a", "b", "--data=c",
    )  # fmt: skip
    assert (config.seed, config.budget.batch_tokens, config.budget.tokens) == (5, 7, 2_000_000)
    assert (config.model.width, config.model.layers, config.optimizer.peak_lr) == (96, 13, PRESETS["small"].peak_lr)
    assert (config.compute.remat, config.stages[1].evidence.share, config.data.paths) == ("none", 0.5, ("a", "b", "c"))
    assert unflatten(flatten(config)) == config


def test_a_run_keeps_its_preset_on_other_hardware(tmp_path):
    assert config_of("--config=1m_stage.py").preset == "nano"
    first = config_of("--config=1m_stage.py", "--model=small")
    write_run(Folder(first.workdir), Run(first, "fingerprint"))
    assert config_of("--config=1m_stage.py") == first


def test_a_model_that_only_some_presets_allow_is_left_to_the_one_chosen():
    assert config_of("--config=1m_stage.py", "--model=small", "--model.experts_per_token=20").model.experts == 32
    check_with_any_preset(read_config_file("1m_stage.py"), {"model.experts_per_token": "20"})
    with pytest.raises(UserError, match=r"below model.experts \(16\)"):
        config_of("--config=1m_stage.py", "--model.experts_per_token=20")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=1m_stgae.py", "did you mean 1m_stage.py"),
        ("--model=nanno", "did you mean nano"),
        ("--optimizer.peak_rl=1", "did you mean --optimizer.peak_lr"),
        ("--peak_lr=1", "did you mean --optimizer.peak_lr"),
        ("--stop_after_step=1", "did you mean --stop_after_steps"),
        ("--stop_after_steps=soon", "should be a whole number"),
        ("--stop_after_steps=0", "at least 1"),
        ("--model.width=wide", "model.width should be a valid integer.*'wide'"),
        ("--model.width=1.5", "model.width should be a valid integer"),
        ("--optimizer.peak_lr=nan", "optimizer.peak_lr should be"),
        ("--optimizer.name=adam", "'muon' or 'adamw'"),
        ("--stages.2k.seq_len=0", "stages.2k.seq_len should be greater than 0"),
        ("--stages.2k.name=8k", "names in stages must differ"),
        ("--stages.64.evidence.facts=16", "16 facts need a window of 66"),
        ("--stages.64.evidence.symbols=99", "symbols should be from"),
        ("--model.experts_per_token=999", "should be below model.experts"),
        ("--model.vocab_size=256", "below the tokenizer's 384"),
        ("--model=k3", "pass --data"),
        ("--until=9k", "until names no stage"),
        ("--data=notes.text", "nothing found at notes.text; did you mean notes.txt"),
        ("--data=", "a path of the data is empty"),
        ("--data=empty", "holds no text"),
        ("--data=empty.txt", "holds no text"),
        ("--data=notes.txt", "only 4 tokens"),
        ("--data.sources.web.weight=1", "data.sources.web.paths is not set"),
        ("--data.sources.web.wieght=1", "unknown flag"),
        ("--data.tokenizer=notes.txt", "is no tiktoken file"),
        ("--stages.8k.long_documents.min_tokens=5000", "should be a power of two from 4096"),
        ("--mesh.fsdp=3", "does not divide 8 device.*try --stages.64.mesh.fsdp=\\d"),
        ("--mesh.expert=3", "stage 64: expert=3 does not divide the model's 16 experts; try"),
        (
            "--stages.2k.mesh.context=5",
            "stage 2k: context=5 does not divide 2048 tokens.*try --stages.2k.mesh.context=",
        ),
        ("--stages.8k.seq_len=1e9", "stage 8k needs .* GiB a device, and .* are usable; try a smaller"),
        ("--compute.remat=true", "'none', 'layer' or 'offload'"),
        ("--compute.kda_backend=pallas_tpu", "needs a TPU"),
        ("--workdir=notes.txt", "is a file"),
        ("--workdir=foreign", "has metrics.jsonl but no run.json"),
        ("--workdir=s3://bucket/run", "neither a local path nor gs://"),
        ("--workdir=gs://", "neither a local path nor gs://"),
        ("--data=s3://bucket/text", "neither a local path nor gs://"),
        ("--skip_steps=7-5", "the first and the last as in 100-120"),
        ("--skip_steps=5-99999", "but the run has"),
        ("--go_back_to=4", "names no checkpoint .* it has none"),
        ("--go_bak_to=4", "did you mean --go_back_to"),
        ("--start.stage=2k", "needs --start.weights"),
        ("--start.weights=empty", "holds no run"),
        ("--limits.lease_seconds=0.1", "should be greater than or equal to 1"),
        ("--workdir=~nobody-has-this-name/x", "unknown user's home"),
        ("--data=~nobody-has-this-name/x", "nothing found"),
        ("seed=3", "unexpected argument"),
    ],
)
def test_bad_flags_get_one_clear_line(tmp_path, flag, message):
    for folder in ("empty", "foreign"):
        (tmp_path / folder).mkdir()
    for name, text in {"notes.txt": "abc", "empty.txt": "", "foreign/metrics.jsonl": "{}"}.items():
        (tmp_path / name).write_text(text)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=message) as error:
        train(*parse_command(["--config=quickstart.py", flag]))
    assert "\n" not in str(error.value)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config = Config(stages=K3_STAGES, sede=1)", "line 3: Config has no field sede; did you mean seed"),
        ("config = Config(stages=K3_STAGES, seed='x')", "seed should be a valid integer"),
        ("config = Config(stages=K3_STAGES, budget=Budget(tokens=True))", "budget.tokens should be a number"),
        ("config = Config(stages=K3_STAGES, optimizer='muon')", "optimizer should be"),
        ("config = Config(stages=K3_STAGES, optimizer=Budget())", "optimizer should be"),
        ("config = Config(stages=K3_STAGES, model='small')", "model should be"),
        ("config = Config(stages=K3_STAGES, data=Data(paths=7))", "data.paths should be a valid tuple"),
        ("config = Config(stages=K3_STAGES[0])", "stages must be a tuple"),
        ("config = Config(stages=K3_STAGES, preset=['nano'])", "did you mean nano"),
        ("config = Config(", "SyntaxError.*line 3"),
        ("settings = 1", "must set `config`"),
    ],
)
def test_bad_files_get_one_clear_line(tmp_path, line, message):
    (tmp_path / "mine.py").write_text(HEADER + line)
    with pytest.raises(UserError, match=message):
        config_of("--config=mine.py")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("train --help --config=1m_stage.py", 0, "--seed=0"),
        ("train --config=1m_stage.py --sede=1", 2, "--seed"),
        ("train --config=1m_stage.py --optimizer.peak_lr=x", 2, "valid number"),
        ("train --config=1m_stage.py --model.experts_per_token=999", 2, "should be below model.experts"),
        ("train --config=1m_stage.py --model=k3", 2, "pass --data"),
        ("train --config=1m_stage.py --data=nowhere", 2, "nothing found"),
        ("train --config=1m_stage.py --stages.1m.evidence.facts=99", 2, "it needs 99 symbols"),
        ("plan --config=1m_stage.py --data=nowhere", 2, "nothing found"),
        ("__main__", 0, "  evaluate  Measures a model"),
        ("__main__ train", 2, "python -m k3jax.COMMAND"),
        ("plan --help", 0, "--hardware"),
        ("plan --config=1m_stage.py --until=2m", 2, "names no stage"),
        ("show --help", 0, "--evaluation"),
        ("show --config=1m_stage.py --stage=2m", 2, "names no stage"),
        ("prepare --help", 0, "--shards"),
        ("prepare absent --out=corpus", 2, "nothing found"),
        ("generate --help", 0, "--top_p"),
        ("generate absent --prompt=a", 2, "holds no run"),
        ("generate GOLDEN --prompt=a --image=absent.png", 2, "no file absent.png"),
        ("evaluate --help", 0, "--lengths"),
        ("evaluate GOLDEN --tasks=recal", 2, "did you mean recall"),
        ("evaluate GOLDEN --data=nowhere", 2, "nothing found"),
        ("convert GOLDEN GOLDEN", 2, "is not empty"),
        ("convert --help", 0, "--experts"),
        ("convert absent out", 2, "holds no run"),
    ],
)
def test_help_and_errors_wait_for_no_heavy_library(words, status, said):
    command = [sys.executable, "-X", "importtime", "-m", *f"k3jax.{words}".split()]
    command = [Path(__file__).parent / "data/golden" if word == "GOLDEN" else word for word in command]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert said in result.stdout + result.stderr
    assert "k3jax" in imported
    assert not imported & {"jax", "jaxlib", "flax", "orbax", "grain", "gcsfs", "scipy", "matplotlib", "huggingface_hub"}


@pytest.mark.parametrize(("flags", "size"), [([], 384), (["--model.vocab_size=163840"], 163_840)])
def test_a_presets_vocabulary_becomes_the_tokenizers_unless_one_is_given(flags, size):
    config = config_of("--config=quickstart.py", "--model=k3", "--data.tokenizer=bytes", *flags)
    assert fit_without_data(config).model.vocab_size == size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=x"], "both set"),
        (["--data.sources.a.weight=1"], "in stage 64, the source b has no weight"),
        (["--data.sources.a.weight=0", "--data.sources.b.weight=0"], "every source has weight 0"),
        (["--data.sources.a.weight=-1"], "data.sources.a.weight should be greater than or equal to 0"),
        (["--data.sources.a.stage_weights.8K=1"], "names no stage 8K"),
    ],
)
def test_a_bad_mixture_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        config_of("--config=quickstart.py", "--data.sources.a.paths=x", "--data.sources.b.paths=y", *flags)


def test_a_flag_without_a_value_does_not_swallow_the_next():
    assert config_of("--config=quickstart.py", "--seed", "3", "--data.image_field", "").seed == 3
    for rest in (["--seed=3"], []):
        with pytest.raises(UserError, match=r"--logging\.wandb_project has no value"):
            config_of("--config=quickstart.py", "--logging.wandb_project", *rest)


def test_the_early_check_passes_a_task_that_fits_only_with_the_runs_tokenizer(tmp_path):
    # Three names of two writes each, ASK and the instruction, three answers, and one token of text.
    window, ranks = 3 * 2 * 2 + 2 + 3 * 2 + 1, write_ranks(tmp_path / "ranks", [b"latest"])
    evidence = "Evidence(facts=3, tasks=(Task(name='latest', difficulty={'writes': 2}),))"
    (tmp_path / "mine.py").write_text(
        f"{HEADER}config = Config(stages=(Stage(name='a', seq_len={window}, share=1, evidence={evidence}),))"
    )
    flags = ["--config=mine.py", "--model=nano"]
    fit_without_data(parse_command([*flags, f"--data.tokenizer={ranks}"], check_inputs)[0])
    with pytest.raises(UserError, match=f"need a window of {window + 5}, not {window}"):
        fit_without_data(config_of(*flags))
    with pytest.raises(UserError, match="need a window of"):
        parse_command([*flags, "--stages.a.seq_len=8"], check_inputs)


def test_the_stage_in_which_the_warm_up_ends_shows_the_peak_rate():
    config = config_of("--config=1m_stage.py", "--model=nano")
    first, second = (_rates(config.optimizer, Timeline(config), phase) for phase in Timeline(config).phases[:2])
    assert first[0] < first[1] == config.optimizer.peak_lr > first[2] > second[0] > second[1]
    assert len(second) == 2
