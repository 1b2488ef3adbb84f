"""The command, in real processes."""

import contextlib
import json
import math
import os
import pty
import shutil
import subprocess
import sys
import termios
import zipfile

import jax
import numpy as np
import pytest
from helpers import assert_close
from orbax.checkpoint import v1 as ocp
from running import ROOT, TEXT, checkpoint, environment, flags, launch, metrics, saved_steps, snapshot, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import k3jax
from k3jax.data.layout import BatchLayout
from k3jax.errors import UserError
from k3jax.train import parse_command
from k3jax.training.job import prepare_job


def test_what_a_run_prints_and_writes(home, whole):
    output = (whole.parent / "output.txt").read_text()
    assert (
        output.index("Parameters") < output.index("KDA xla") < output.index("step 1/12") < output.index("held-out loss")
    )
    assert "\r" not in output

    rows = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
    steps, evaluations = ([row for row in rows if key in row] for key in ("loss", "val_loss"))
    assert [(row["step"], row["tokens"]) for row in steps] == [(n, 128 * n) for n in range(1, 13)]
    assert all({"stage", "seq_len", "lr", "grad_norm", "max_violation", "tokens_per_s"} < set(row) for row in steps)
    assert [(row["step"], row["seq_len"], row["evidence_questions"]) for row in evaluations] == [
        (7, 16, 8),
        (12, 32, 8),
    ]
    assert evaluations[0]["evidence_chance"] == pytest.approx((1 / 3 + 1 / 2) / 2)
    assert evaluations[1]["val_loss"] < steps[0]["loss"] - 1.5

    events = EventAccumulator(str(whole / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in steps])
    assert saved_steps(whole) == [7, 10, 12]
    record = ocp.checkpointables_metadata(whole / "checkpoints" / "12").custom_metadata
    assert (record["format_version"], record["position"]) == (1, {"step": 12, "tokens": 1536})
    assert record["config"]["model.width"] == 24


def test_twelve_steps_equal_three_times_four_bit_for_bit(home, whole, tmp_path):
    train(home, tmp_path, "--stop_after_steps=4")
    assert metrics(tmp_path)[-1]["step"] == 4
    assert "Resuming from step 4" in train(home, tmp_path, "--stop_after_steps=8").stdout
    with (tmp_path / "metrics.jsonl").open("a") as file:  # what a crash leaves after the last checkpoint
        file.write('{"step": 9, "loss": 0}\n\0\0\0ss": 0}\n{"step": 10, "lo')
    (tmp_path / "checkpoints" / "9.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "checkpoints" / "9.orbax-checkpoint-tmp" / "part").touch()
    train(home, tmp_path)
    np.testing.assert_equal(checkpoint(tmp_path), checkpoint(whole))
    assert metrics(tmp_path) == metrics(whole)
    assert saved_steps(tmp_path) == [7, 10, 12]

    rates = [0.02 * n / 6 for n in range(1, 7)] + [0.002 + 0.009 * (1 + math.cos(math.pi * n / 6)) for n in range(1, 7)]
    assert [row["lr"] for row in metrics(tmp_path) if "lr" in row] == pytest.approx(rates)


@pytest.mark.slow
def test_a_stage_continues_from_the_one_before_on_another_mesh(home, whole, tmp_path):
    train(home, tmp_path, "--until=short")
    assert metrics(tmp_path) == metrics(whole)[:8]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[:-1]))  # a crash during the evaluation
    train(home, tmp_path, "--until=short")
    assert metrics(tmp_path) == metrics(whole)[:8]
    assert "Nothing to do" in train(home, tmp_path, "--until=short").stdout
    train(home, tmp_path, "--mesh.context=4", under=launch(2, 2))
    assert [row["step"] for row in metrics(tmp_path)] == [row["step"] for row in metrics(whole)]
    for name in ("loss", "val_loss"):
        assert_close(*(np.array([row[name] for row in metrics(run) if name in row]) for run in (tmp_path, whole)), 1e-4)
    tokens = np.frombuffer(TEXT[:50].encode(), np.uint8)[None]
    assert_close(k3jax.load(tmp_path)(tokens), k3jax.load(whole)(tokens), 1e-3)


def test_a_loaded_model_scores_what_the_live_one_did(home, whole):
    model = k3jax.load(whole)
    assert abs(model.stacks[1].ffn.bias[...]).max() > 0.01
    job = prepare_job(parse_command(flags(home, whole))[0])
    phase = job.timeline.phases[-1]
    sample, length = job.pipeline.scored, phase.stage.seq_len
    batch = BatchLayout(length, 1, phase.rows, 1).gather(lambda n: sample.row(n, length), range(sample.rows(length)))
    tokens, targets, weights, segment_ids = (field[0] for field in batch[:4])
    losses = -np.take_along_axis(jax.nn.log_softmax(model(tokens, segment_ids)), targets[..., None], -1)[..., 0]
    assert np.average(losses, weights=weights) == pytest.approx(metrics(whole)[-1]["val_loss"], rel=1e-5)


def test_a_checkpoint_of_another_shape_or_format_is_named(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["config"]["model.expert_width"] = 21
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"experts.\w+: .* has \(1, 1, 7, 20, 14\), but .* \(1, 1, 7, 21, 14\)"):
        k3jax.load(run)
    (run / "run.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        k3jax.load(run)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model=small", "holds a different model"),
        ("--model.width=32", "model.width is 24 there and 32 here"),
        ("--seed=1", "seed is 0 there and 1 here"),
        ("--budget.tokens=9999", "budget.tokens is 1536"),
        (f"--data={ROOT}/README.md", "trained on other text"),
    ],
)
def test_another_run_in_the_directory_is_refused_untouched(home, whole, flag, message):
    before = snapshot(whole)
    (line,) = train(home, whole, flag, status=2).stderr.splitlines()
    assert message in line
    assert "--workdir" in line
    assert snapshot(whole) == before


def test_a_terminal_gets_a_bar(home, whole, tmp_path):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, "-m", "k3jax.train", *flags(home, tmp_path, "--stop_after_steps=3")]
    with subprocess.Popen(command, env=environment(home, TQDM_MININTERVAL="0"), stdout=terminal):
        os.close(terminal)
        screen = b""
        with contextlib.suppress(OSError):  # how Linux ends a terminal
            while chunk := os.read(reader, 4096):
                screen += chunk
    assert any(all(part in line for part in ("%|", "loss", "tokens/s", "left")) for line in screen.decode().split("\r"))


@pytest.mark.slow
def test_the_wheel_trains_the_1m_curriculum_from_any_folder(home, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(tmp_path / "site")
    packaged = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site").rglob("*.py")}
    assert packaged == {
        p.relative_to(ROOT) for top in ("k3jax", "pallas_kernels", "curricula") for p in (ROOT / top).rglob("*.py")
    }

    command = [sys.executable, "-m", "k3jax.train", "--config=1m_stage.py", "--stop_after_steps=8"]
    subprocess.run(
        command, env=environment(home, PYTHONPATH=str(tmp_path / "site"), XLA_FLAGS=""), cwd=tmp_path, check=True
    )
    first, last = metrics(tmp_path / "runs/k3")
    assert (last["step"], last["seq_len"]) == (8, 8192)
    assert last["loss"] < first["loss"] - 0.2
    assert "<svg" in (tmp_path / "runs/k3/report.html").read_text()
