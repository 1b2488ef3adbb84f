"""The command and the function, on a trained run."""

import json
import os
import re
import shutil
import subprocess
import sys

import jax
import msgspec
import numpy as np
import pytest
from corpora import BYTES, random_texts, write
from helpers import two_hosts
from running import ENDLESS, ROOT, Running, environment, metrics, snapshot, wait_until
from scipy import special

import k3jax
from k3jax.errors import UserError
from k3jax.evaluate import evaluator, live
from k3jax.evaluate.__main__ import parse_command
from k3jax.evaluate.request import Request
from k3jax.evaluate.subject import Subject
from k3jax.evaluate.table import describe
from k3jax.evaluation.results import Evaluation
from k3jax.evaluation.saved import read_evaluations
from k3jax.storage import Folder
from k3jax.weight_sources import find_weights

COMMAND = [sys.executable, "-m", "k3jax.evaluate"]
SMALL = {"micro_batch_tokens": 64}


def assert_same(found, expected):
    """All but for rounding."""
    (leaves, shape), (others, other_shape) = (jax.tree.flatten(msgspec.to_builtins(x)) for x in (found, expected))
    assert shape == other_shape
    assert leaves == [x if isinstance(x, str) else pytest.approx(x, rel=2e-4, abs=1e-6) for x in others]


def command(home, *flags, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, flags)], env=environment(home, **variables), capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def evaluated(whole, tmp_path_factory):
    """A copy of the run, what it held, and its evaluation with each row split over devices."""
    run = shutil.copytree(whole, tmp_path_factory.mktemp("evaluated") / "run")
    before = snapshot(run)
    return run, before, k3jax.evaluate(run, lengths=[128, 32], mesh={"context": 2, "fsdp": 4}, save=True, **SMALL)


def test_a_mesh_finds_what_one_device_found_at_the_stage_s_end(whole, evaluated):
    found, (_, expected) = evaluated[2], read_evaluations(Folder(whole))
    assert (found.step, found.stage, found.trained_length) == (12, "long", 32)
    assert_same((found.text[:2], found.evidence[:1]), (expected.text, expected.evidence))
    assert expected.text[0].loss.value == metrics(whole)[-1]["val_loss"]
    assert [row.length for row in found.evidence] == [32, 128]


def test_the_run_gains_one_file_and_nothing_else_changes(evaluated):
    run, before, found = evaluated
    changed = [path for path, state in snapshot(run).items() if path.is_file() and before.get(path) != state]
    assert [path.parent for path in changed] == [run / "evaluations/12"]
    assert msgspec.json.decode(changed[0].read_bytes(), type=Evaluation) == found
    assert [row.length for row in read_evaluations(Folder(run))[-1].evidence] == [32, 128]


def test_the_table_shows_each_part_and_marks_lengths_past_those_trained(evaluated):
    found, table = evaluated[2], describe(evaluated[2])
    assert re.search(rf"128\* +data +{found.text[-1].loss.value:.3f} \[one document\]", table)
    assert re.search(rf"recall +32 +{found.evidence[0].accuracy.value:.1%} \[.*\] +41.7% +8", table)
    assert re.search(rf"\n +3-4 +{found.positions[2].loss.value:.3f}", table)


def test_losses_on_other_data_match_the_loaded_model_s_logits(home, whole, tmp_path):
    texts, before = random_texts(12, longest=30), snapshot(whole)
    data = write(tmp_path / "other.jsonl", texts)
    flags = "--all_text", "--parts=text,positions", "--lengths=512", "--micro_batch_tokens=512", "--json"
    result = command(home, whole / "checkpoints/7", f"--data={data}", *flags)
    assert "Not saved in the run" in result.stderr
    assert snapshot(whole) == before
    found = json.loads(result.stdout)
    assert (found["step"], found["stage"], found["evidence"]) == (7, "short", [])

    documents = [[*text.encode(), BYTES.end_of_document] for text in texts]
    tokens = np.array([np.pad(document, (0, 64 - len(document))) for document in documents])
    logs = special.log_softmax(np.float64(k3jax.load(whole / "checkpoints/7")(tokens)), axis=-1)
    nats = [-row[np.arange(len(document) - 1), document[1:]] for row, document in zip(logs, documents, strict=True)]
    text = found["text"][0]
    assert text["loss"]["value"] == pytest.approx(np.concatenate(nats).mean(), rel=1e-5)
    bits = np.concatenate([document[:-1] for document in nats]) / np.log(2)
    assert (text["bytes"], text["bits_per_byte"]["value"]) == (len(bits), pytest.approx(bits.mean(), rel=1e-5))
    for row in found["positions"]:
        expected = np.concatenate([document[row["first"] - 1 : row["last"]] for document in nats])
        assert (row["tokens"], row["loss"]["value"]) == (len(expected), pytest.approx(expected.mean(), rel=1e-5))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tasks=recal", "did you mean recall"),
        ("--tasks=motion", "has pictures, and this model has no vision tower"),
        ("--lengths=8,64", r"the task recall: 3 facts need a window of 12, not 8; raise --lengths"),
        ("--lengths=64,4194305", "--lengths should be less than or equal to 4194304"),
        ("--lengths=8k", "--lengths should be a valid integer"),
        ("--lengths=", "--lengths should be a valid integer"),
        ("--parts=txt", "--parts should be 'text', 'positions' or 'evidence'"),
        ("--questions=0", "--questions should be greater than 0"),
        ("--stage=lng", "did you mean long"),
        ("--facts=9", "it needs 9 symbols"),
        ("--mesh.context=3", "context=3 does not divide"),
        ("--mesh.fsdp=x", "--mesh.fsdp should be a valid integer"),
        ("--data=nowhere", "nowhere"),
        ("--length=64", "unrecognized arguments"),
    ],
)
def test_bad_flags_get_one_clear_line(whole, flag, message):
    with pytest.raises(UserError, match=message) as raised:
        evaluator.run_evaluation(*parse_command([str(whole), flag])[:2])
    assert "\n" not in str(raised.value)


def test_a_trained_length_that_is_too_short_for_the_tasks_is_left_out(whole, capsys):
    source = find_weights(str(whole))
    for facts, lengths in ((None, [16, 32]), (5, [32])):
        config = evaluator._load_data(Subject.of(source, Request(facts=facts))).config
        assert [stage.seq_len for stage in config.stages] == lengths
    assert "Rows of 16 tokens are left out" in capsys.readouterr().err


def test_a_run_whose_data_is_elsewhere_says_how_to_name_it(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["config"]["data.paths"] = ["moved.txt"]
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"the data of .*run is not here \(nothing found at moved\.txt.*give --data"):
        k3jax.evaluate(run)


def test_a_run_without_a_checkpoint_and_an_unknown_option_are_refused(whole, tmp_path):
    shutil.copy(whole / "run.json", tmp_path)
    with pytest.raises(UserError, match="has no checkpoint yet"):
        k3jax.evaluate(tmp_path)
    with pytest.raises(UserError, match="did you mean lengths"):
        k3jax.evaluate(whole, length=[64])


def test_a_checkpoint_that_goes_while_it_is_read_gives_way_to_the_newest(whole, tmp_path, monkeypatch):
    run, tried = shutil.copytree(whole, tmp_path / "run"), []
    (run / "checkpoints/12").rename(tmp_path / "12")
    source, read_step = find_weights(str(run)), live.read_step

    def read_late(source, abstract):
        tried.append(source.steps)
        if len(tried) == 1:
            (tmp_path / "12").rename(run / "checkpoints/12")
            shutil.rmtree(run / "checkpoints/10")
        return read_step(source, abstract)

    monkeypatch.setattr(live, "read_step", read_late)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    head = jax.ShapeDtypeStruct((source.model.width, source.model.vocab_size), np.float32, sharding=sharding)
    assert live.read_newest(str(run), source, {"head": head})[0] == 12
    assert tried == [(10,), (12,)]


def test_a_result_is_not_saved_once_its_step_is_undone_and_not_lost_if_saving_fails(whole, tmp_path, capsys):
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "evaluations")
    source, record = find_weights(str(run)), json.loads((run / "run.json").read_text())
    (run / "evaluations").touch()
    live.save(Evaluation(step=12), source)
    assert "WARNING: the result is not saved" in capsys.readouterr().err
    (run / "evaluations").unlink()
    (run / "run.json").write_text(json.dumps(record | {"history": [{"step": 7, "went_back_from": 12}]}))
    live.save(Evaluation(step=12), source)
    assert not (run / "evaluations").exists()


@pytest.mark.slow
def test_two_hosts_evaluate_a_run_in_a_bucket(home, whole, gcs):
    for path in filter(os.path.isfile, whole.rglob("*")):
        gcs.put(f"run/{path.relative_to(whole)}", path.read_bytes())
    # Each host has its own rows of an odd length. The one longer row is best shared.
    flags = "--lengths=17,128", "--questions=2", "--micro_batch_tokens=32", "--json"
    variables = environment(home, JAX_NUM_CPU_DEVICES="2", **gcs.variables, **two_hosts())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    shared = [*COMMAND, "gs://bucket/run", *flags]
    hosts = [subprocess.Popen(shared, env=variables | {"K3JAX_HOST": host}, **pipes) for host in "01"]
    (output, errors), _ = (host.communicate(timeout=600) for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0], errors
    assert re.search(r"17 tokens on (replica|fsdp)=4.\n.*128 tokens on context=4", errors), errors
    assert_same(json.loads(output.splitlines()[-1]), json.loads(command(home, whole, *flags, "--no_save").stdout))
    assert len(gcs.names("run/evaluations/12/")) == 2


@pytest.mark.slow
def test_an_exported_folder_scores_what_its_run_did_but_for_bfloat16(home, whole, tmp_path):
    subprocess.run([sys.executable, "-m", "k3jax.convert", whole, tmp_path / "hf"], env=environment(home), check=True)
    flags = f"--data={home}/text.txt", f"--config={ROOT}/tests/tiny_run.py", "--micro_batch_tokens=128", "--json"
    result = command(home, tmp_path / "hf", *flags)
    assert result.returncode == 0, result.stderr
    found, expected = msgspec.json.decode(result.stdout, type=Evaluation), read_evaluations(Folder(whole))[-1]
    assert (found.step, found.text[0].tokens) == (None, expected.text[0].tokens)
    assert found.text[0].loss.value == pytest.approx(expected.text[0].loss.value, rel=2**-9)
    assert_same(found.evidence, expected.evidence)


@pytest.mark.slow
def test_a_run_is_evaluated_while_it_trains(home, tmp_path):
    with Running(home, tmp_path, *ENDLESS, "--checkpoint.every_steps=20") as job:
        wait_until(lambda: (tmp_path / "newest.json").exists())
        result = command(home, tmp_path, "--micro_batch_tokens=128", "--json")
        assert result.returncode == 0, result.stderr
        step = json.loads(result.stdout)["step"]
        wait_until(lambda: metrics(tmp_path)[-1]["step"] > step + 40)
        assert job.poll() is None
    assert [found.step for found in read_evaluations(Folder(tmp_path))] == [step]
