"""Going back, skipping, starting from other weights, and damaged checkpoints."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import tiny_run
from helpers import assert_close, slow
from running import checkpoint, metrics, saved_steps, snapshot, train

import k3jax
from k3jax.config import Checkpointing
from k3jax.errors import UserError
from k3jax.evaluation.results import Evaluation
from k3jax.evaluation.saved import as_file, read_evaluations
from k3jax.storage import Folder
from k3jax.training import checkpoints
from k3jax.training.resuming import Request, plan_resumption
from k3jax.training.workdir import Contents, Run

CONFIG = tiny_run.config
SLOWER = dataclasses.replace(CONFIG, optimizer=dataclasses.replace(CONFIG.optimizer, peak_lr=0.001))


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def spoil(file, how):
    content = file.read_bytes()
    if how == "deleted":
        file.unlink()
    elif how == "flipped":
        middle = len(content) // 2
        file.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    else:
        file.write_bytes({"emptied": b"", "cut": content[: len(content) // 2], "garbage": b"\xff" * len(content)}[how])


def largest_file(folder):
    return max(folder.glob("**/ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)


@pytest.mark.slow
def test_going_back_and_skipping_happens_once(home, whole, tmp_path):
    keep, back = "--checkpoint.keep=9", ["--go_back_to=4", "--skip_steps=5"]
    train(home, tmp_path, keep, "--stop_after_steps=10")
    for step in (4, 7):
        Folder(tmp_path).write(*as_file(Evaluation(step=step)))
    output = train(home, tmp_path, keep, *back, "--stop_after_steps=6", "--optimizer.peak_lr=0.01").stdout
    assert "Going back from step 10 to step 4.\n  optimizer.peak_lr was 0.02, and is now 0.01" in output
    assert saved_steps(tmp_path) == [2, 4, 6]
    assert [evaluation.step for evaluation in read_evaluations(Folder(tmp_path))] == [4]
    assert metrics(tmp_path)[:4] == metrics(whole)[:4]
    fifth, sixth = metrics(tmp_path)[4:]
    assert (fifth["step"], fifth["skipped"], sixth["step"], sixth["lr"]) == (5, "on request", 6, 0.01)
    assert checkpoint(tmp_path, 6)["optimizer"]["count"] == 5

    output = train(home, tmp_path, "--checkpoint.keep=8", *back, "--optimizer.peak_lr=0.01").stdout
    assert "Resuming from step 6.\n  checkpoint.keep was 9, and is now 8" in output
    assert [row["step"] for row in metrics(tmp_path)] == [row["step"] for row in metrics(whole)]
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["skipped_steps"] == [[5, 5]]
    changes = {"optimizer.peak_lr": [0.02, 0.01], "skipped_steps": ["none", "5-5"]}
    assert record["history"] == [
        {"step": 4, "went_back_from": 10, "changes": changes},
        {"step": 6, "changes": {"checkpoint.keep": [9, 8]}},
    ]


@pytest.mark.parametrize(
    ("config", "asked", "outcome"),
    [
        (CONFIG, Request(), (10, [range(5, 7)])),
        (CONFIG, Request(go_back_to=4), (10, [range(5, 7)])),
        (CONFIG, Request(go_back_to=4, skip_steps=(range(5, 7), range(11, 12))), (10, [range(5, 7), range(11, 12)])),
        (CONFIG, Request(go_back_to=4, skip_steps=(range(6, 9),)), (4, [range(6, 9)])),
        (CONFIG, Request(go_back_to=8, skip_steps=(range(6, 7), range(9, 10))), (8, [range(5, 7), range(9, 10)])),
        (SLOWER, Request(go_back_to=4), (4, [])),
        (SLOWER, Request(), "peak_lr is 0.02 there and 0.001 here.* with --go_back_to"),
        (CONFIG, Request(go_back_to=4, skip_steps=(range(9, 10),)), "was done long ago"),
        (CONFIG, Request(go_back_to=5), "names no checkpoint .* it has 4, 8, 10"),
        (CONFIG, Request(skip_steps=(range(6, 12),)), "step 7, which is already trained"),
    ],
)
def test_what_a_command_does_to_a_run_that_has_gone_back(config, asked, outcome):
    # With one kept, step 4 can only be there as a stage's end.
    stored = dataclasses.replace(CONFIG, checkpoint=Checkpointing(keep=1 if "long ago" in outcome else 3))
    contents = Contents(Run(stored, "", (range(5, 7),), ({"step": 4, "went_back_from": 9},)), (4, 8, 10), 10)
    if isinstance(outcome, str):
        with pytest.raises(UserError, match=outcome):
            plan_resumption(contents, config, asked)
    else:
        resumption = plan_resumption(contents, config, asked)
        assert (resumption.steps[0], list(resumption.skipped)) == outcome


def test_a_run_starts_a_later_stage_from_another_s_weights(home, whole, tmp_path):
    start = [f"--start.weights={whole}/checkpoints/7", "--start.stage=long"]
    assert "Starting from the weights of" in train(home, tmp_path, *start, "--stop_after_steps=8").stdout
    assert metrics(tmp_path) == [row for row in metrics(whole) if row["step"] == 8]
    assert checkpoint(tmp_path, 8)["optimizer"]["count"] == 1

    errors = train(home, tmp_path / "other", start[0], "--model.expert_width=21", status=2).stderr
    assert "20, 14)" in errors
    assert "21, 14)" in errors


@pytest.mark.parametrize("how", [slow("deleted"), slow("emptied"), "cut", slow("garbage"), "flipped"])
def test_no_damage_to_any_file_goes_unnoticed(copy, how):
    saved = checkpoint(copy)
    abstract = jax.device_put(saved)
    noticed, verdict = [], UserError if how == "flipped" else checkpoints.DamagedError  # a flip may rename a weight
    for file in [file for file in (copy / "checkpoints/12").rglob("*") if file.is_file() and file.stat().st_size]:
        content = file.read_bytes()
        spoil(file, how)
        try:
            np.testing.assert_equal(jax.device_get(checkpoints.load(Folder(copy), 12, abstract)), saved)
        except verdict:
            noticed.append(file)
        file.write_bytes(content)
    assert largest_file(copy / "checkpoints/12") in noticed


@pytest.mark.parametrize("file", ["data", slow("commit_success.txt")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(home, whole, copy, file):
    newest = copy / "checkpoints/12"
    spoil(*((largest_file(newest / "model"), "flipped") if file == "data" else (newest / file, "deleted")))
    assert_close(k3jax.load(copy)([[1, 2]]), k3jax.load(whole / "checkpoints/10")([[1, 2]]), 0)
    assert "falling back to step 10" in train(home, copy).stderr
    np.testing.assert_equal(checkpoint(copy), checkpoint(whole))
    assert metrics(copy) == metrics(whole)


@pytest.mark.slow
def test_a_run_without_a_sound_checkpoint_stops_and_writes_nothing(home, copy):
    def refused(message):
        before = snapshot(copy)
        assert message in train(home, copy, status=2).stderr
        assert snapshot(copy) == before

    for step in saved_steps(copy):
        spoil(largest_file(copy / f"checkpoints/{step}"), "cut")
    refused("no other checkpoint can serve")
    shutil.rmtree(copy / "checkpoints")
    refused("has no complete checkpoint now")
