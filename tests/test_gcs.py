"""Runs and text in a bucket of the emulator, in real processes."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close
from running import TEXT, Running, checkpoint, launch, metrics, saved_steps, train, wait_until
from soak import Bucket, soak
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RUN = "gs://bucket/run"


def python(gcs, code):
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | gcs.variables, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def copy_run(gcs, source, target):
    for name in gcs.names(f"{source}/"):
        gcs.put(name.replace(source, target, 1), gcs.storage.get_file("bucket", name))


@pytest.mark.slow
def test_a_killed_run_resumes_on_the_same_hosts_or_on_others(home, whole, gcs, tmp_path):
    gcs.put("text/a.txt", TEXT.encode())
    settings = ["--data=gs://bucket/text", "--stages.short.mesh.fsdp=4", "--stages.long.mesh.replica=2"]
    settings += ["--stages.long.mesh.context=2"]
    train(home, "gs://bucket/calm", *settings, under=launch(2, 2), **gcs.variables)
    calm = gcs.download("calm", tmp_path / "calm")

    # Step 8 is the first of the second stage. The save after it gets as far as its last object.
    gcs.fault = lambda method, name: 503 if method == "POST" and "checkpoints/10/commit" in name else None
    with Running(home, RUN, *settings, under=launch(2, 2), **gcs.variables) as job:
        wait_until(lambda: gcs.names("run/checkpoints/10/optimizer/manifest") or job.poll())
        assert job.poll() is None, job.stderr.read()
        os.killpg(job.pid, signal.SIGKILL)
    gcs.fault = lambda *_: None

    for processes, devices, flags in [(2, 2, settings), (1, 1, settings[:1]), (4, 1, settings)]:
        name = f"on{processes}"
        copy_run(gcs, "run", name)
        output = train(home, f"gs://bucket/{name}", *flags, under=launch(processes, devices), **gcs.variables).stdout
        assert output.count("Resuming from step 8") == 1
        resumed = gcs.download(name, tmp_path / name)
        assert saved_steps(resumed) == [7, 10, 12]
        if processes == 2:
            np.testing.assert_equal(checkpoint(resumed), checkpoint(calm))
            assert metrics(resumed) == metrics(calm)
        # Other batches would move the loss by a few percent.
        for row, expected in zip(metrics(resumed), metrics(whole), strict=True):
            key = "loss" if "loss" in row else "val_loss"
            assert (row["step"], row[key]) == (expected["step"], pytest.approx(expected[key], rel=1e-4))
        assert_close(checkpoint(resumed)["model"], checkpoint(whole)["model"], 2e-3)

    events = EventAccumulator(str(resumed / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))


def test_all_that_a_run_writes_goes_to_the_bucket(home, whole, gcs, tmp_path):
    variables = gcs.variables | {"JAX_COMPILATION_CACHE_DIR": "", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    train(home, RUN, "--stop_after_steps=4", "--profile_steps=2-3", cwd=tmp_path, **variables)
    assert not list(tmp_path.iterdir())
    assert any(name.endswith(".xplane.pb") for name in gcs.names("run/tensorboard/plugins/profile/"))
    assert gcs.names("run/compilation_cache/jit_train_step")

    errors = train(home, RUN, "--stop_after_steps=7", JAX_LOG_COMPILES="1", **variables).stderr
    assert "cache hit for 'jit_train_step'" in errors
    code = f"import k3jax; print(k3jax.load('{RUN}')([[1, 2]]).tolist())"
    assert_close(np.array(python(gcs, code)), np.array(python(gcs, code.replace(RUN, f"{whole}/checkpoints/7"))), 0)

    # Storage that fails is no damage, even if it fails only for Orbax: the newest checkpoint must not give way.
    before = gcs.names("run/checkpoints")
    for status, part, client in [(403, "process_0/d/", "tensorstore"), (401, "/_METADATA", "gcsfs")]:
        gcs.fault = lambda _, name: status if "checkpoints/7/" in name and part in name else None  # noqa: B023
        gcs.failing_client = client
        assert "cannot read gs://bucket/run/checkpoints/7" in train(home, RUN, status=1, **variables).stderr
    assert gcs.names("run/checkpoints") == before


@pytest.mark.parametrize(
    ("workdir", "data", "status", "message"),
    [
        ("gs://absent/run", "gs://bucket/a.txt", None, "the bucket of gs://absent/run does not exist"),
        (RUN, "gs://absent/a.txt", None, "the bucket of gs://absent does not exist"),
        (RUN, "gs://bucket/b.txt", None, "gs://bucket/b.txt holds no text"),
        (RUN, "gs://bucket/a.txt", 401, "give this host credentials"),
        (RUN, "gs://bucket/a.txt", 403, "no access to gs://bucket/run"),
    ],
)
def test_a_bucket_that_cannot_be_used_is_named(home, gcs, workdir, data, status, message):
    gcs.put("a.txt", TEXT.encode())
    gcs.fault = lambda *_: status
    errors = train(home, workdir, f"--data={data}", status=2, **gcs.variables).stderr
    assert message in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert gcs.names() == ["a.txt"]


def test_a_refused_listing_is_not_an_empty_one(home, gcs):
    gcs.fault = lambda method, name: 403 if method == "GET" and not name else None
    assert "no access" in train(home, RUN, status=2, **gcs.variables).stderr


def test_patterns_find_in_a_bucket_what_they_find_on_a_disk(gcs, tmp_path):
    for name in ["t/a.txt", "t/b [1].md", "t/deep/c.txt", "t/.git/d.txt", "t/.e.txt", "t2/f.txt", "t/run/run.json"]:
        gcs.put(name, b"\xef\xbb\xbf" + name.encode() + b"\r\n")
    gcs.download("t", tmp_path / "t"), gcs.download("t2", tmp_path / "t2")
    patterns = ["", "t", "t/", "t/a.txt", "t/b [1].md", "t/*.txt", "t/**/*.txt", "t*", "t/d??p", "t/.git", "*/*.txt"]
    code = f"""
import json
from k3jax.corpus.inputs import find_inputs
found = lambda root, pattern: find_inputs([root + pattern], skip=[root + "t/run"]).files
names = lambda root, pattern: [(file.path.removeprefix(root), file.size) for file in found(root, pattern)]
print(json.dumps([[names(root, pattern) for pattern in {patterns}] for root in ("gs://bucket/", "{tmp_path}/")]))
"""
    in_bucket, on_disk = python(gcs, code)
    assert in_bucket == on_disk
    assert in_bucket[1] == [["t/a.txt", 12], ["t/b [1].md", 15], ["t/deep/c.txt", 17]]


@pytest.mark.slow
def test_a_short_soak_in_a_bucket(home, gcs, tmp_path):
    assert soak(home, Bucket(gcs, tmp_path), kills=4, seed=0)["failed requests"] >= 2
