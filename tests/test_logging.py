"""What a job leaves besides its checkpoints: MFU, its page, and a run of the real W&B client, offline."""

import contextlib
import dataclasses
import json
import signal
import struct
import sys

import pytest
import tiny_run
from running import metrics, train

from benchmarks.made_up import make_run
from k3jax.config import Compute, Logging
from k3jax.errors import UserError
from k3jax.model.blueprint import Blueprint
from k3jax.storage import Folder
from k3jax.training import loop, wandb_mirror
from k3jax.training.resuming import Request


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    folders = dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path_factory.mktemp("wandb")))
    for name, value in (folders | {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": ""}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def records(path):
    """The client's file is a LevelDB log: blocks of 32 KiB, with 7 bytes before the first and before each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_two_jobs_log_to_one_wandb_run_and_end_with_a_page_if_they_can(home, whole, tmp_path):
    settings = ["--logging.wandb_project=tests", "--logging.report=True", "--logging.peak_flops=1e9"]
    assert "report.html" in train(home, tmp_path, *settings, "--stop_after_steps=4").stdout.splitlines()[-1]
    assert "Model FLOPs utilisation" in (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").write_text("my notes")
    assert "WARNING: no report was written (" in train(home, tmp_path, *settings).stderr
    assert (tmp_path / "report.html").read_text() == "my notes"
    assert metrics(tmp_path) == metrics(whole)

    rows = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    flops = Blueprint(tiny_run.config.model, Compute()).flops_per_token
    for row in (row for row in rows if "loss" in row):
        assert row["mfu"] == pytest.approx(row["tokens_per_s"] * flops(row["seq_len"]) / 1e9)
    assert '"mfu"' not in (whole / "metrics.jsonl").read_text()

    found = [record for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    first, second = (record.run for record in found if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "tests", tmp_path.name)
    assert values(first.config.update)["model.width"] == 24
    logged = [values(record.history.item) for record in found if record.HasField("history")]
    for theirs, ours in zip(logged, rows, strict=True):
        assert theirs.items() >= {name: value for name, value in ours.items() if name != "overload_by_layer"}.items()
    assert [record.exit.exit_code for record in found if record.HasField("exit")] == [0, 0]


def test_wandb_learns_of_a_job_that_failed(tmp_path):
    config = make_run(tmp_path, settings={"logging.wandb_project": "tests"}, until=0)
    with contextlib.suppress(OSError), wandb_mirror.WandbMirror(Folder(tmp_path), config.logging) as mirror:
        mirror.log({"step": 7, "loss": 1.5})
        raise OSError
    found = list(records(next(tmp_path.glob("wandb/offline-run-*/*.wandb"))))
    assert [values(record.history.item)["loss"] for record in found if record.HasField("history")] == [1.5]
    assert [record.exit.exit_code for record in found if record.HasField("exit")] == [1]


def test_a_missing_client_is_named_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()  # as an earlier job's logs are
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    config = dataclasses.replace(tiny_run.config, workdir=str(tmp_path / "run"), logging=Logging(wandb_project="tests"))
    with pytest.raises(UserError, match="needs the wandb package"):
        loop.train(config, Request())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("project", "fault", "message"),
    [("a/b", None, "project name"), ("p", signal.SIGKILL, "status -9"), ("p", signal.SIGSTOP, "did not finish")],
)
def test_a_client_that_refuses_dies_or_hangs_only_warns(tmp_path, capfd, monkeypatch, project, fault, message):
    config = make_run(tmp_path, settings={"logging.wandb_project": project}, until=0)
    with wandb_mirror.WandbMirror(Folder(tmp_path), config.logging) as mirror:
        mirror.log({"step": 0})
        if fault:
            mirror._process.send_signal(fault)
        if fault == signal.SIGSTOP:
            monkeypatch.setattr(wandb_mirror, "FINISH_SECONDS", 0.1)
        for step in range(300):  # more than a pipe holds
            mirror.log({"step": step, "stage": 1000 * "x"})
    (warning,) = (line for line in capfd.readouterr().err.splitlines() if line.startswith("WARNING"))
    assert message in warning
    assert mirror._process.wait(60) is not None
