"""Runs the command in real processes, and reads what it leaves."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
from orbax.checkpoint import v1 as ocp

ROOT = Path(__file__).parent.parent
TEXT = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(40))[:680]  # an epoch ends in step 7
ALONE = [sys.executable, "-m", "k3jax.train"]
TIMINGS = ("tokens_per_s", "flops_per_s", "mfu")
ENDLESS = ["--budget.tokens=1e9", "--checkpoint.every_steps=1e9"]


def launch(processes, devices, *more):
    counts = [f"--processes={processes}", f"--devices_per_process={devices}"]
    return [sys.executable, ROOT / "launch/local.py", *counts, *more, "--"]


def flags(home, workdir, *more):
    data = [] if any(flag.startswith(("--data=gs://", "--config")) for flag in more) else [f"--data={home}/text.txt"]
    return [f"--config={ROOT}/tests/tiny_run.py", *data, f"--workdir={workdir}", *more]


def environment(home, **more):
    """All runs share one compilation cache."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(home / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | cache | more


class Running(subprocess.Popen):
    """A command in a process group of its own, as a terminal would start it."""

    def __init__(self, home, workdir, *more, under=ALONE, cwd=None, **variables):
        command = [*under, *flags(home, workdir, *more)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
        super().__init__(command, env=environment(home, **variables), cwd=cwd or home, **pipes)

    def read_until(self, words):
        assert any(words in line for line in self.stdout), self.stderr.read()

    def finish(self, status=0):
        output, errors = self.communicate(timeout=600)
        assert self.returncode == status, errors
        return subprocess.CompletedProcess(self.args, status, output, errors)

    def __exit__(self, *_):
        if self.poll() is None:
            os.killpg(self.pid, 9)
        super().__exit__(*_)


def train(home, workdir, *more, status=0, **options):
    with Running(home, workdir, *more, **options) as job:
        return job.finish(status)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(workdir):
    """Without the timings. A run from a bucket has numbered parts."""
    files = [*workdir.glob("metrics.jsonl"), *sorted(workdir.glob("metrics/*.jsonl"))]
    rows = (json.loads(line) for file in files for line in file.read_text().splitlines())
    return [{name: value for name, value in row.items() if name not in TIMINGS} for row in rows]


def saved_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def checkpoint(workdir, step=12):
    path, sharding = workdir / "checkpoints" / str(step), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    stored = ocp.checkpointables_metadata(path).metadata
    abstract = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), stored)
    return jax.device_get(ocp.load_checkpointables(path, abstract))


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}
