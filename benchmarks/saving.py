"""What checkpoints cost a run of `k3jax.train`: the time that training waits, and each host's share."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
from tabulate import tabulate

from benchmarks.processes import run
from k3jax.train import parse_command
from k3jax.training.job import prepare_job
from k3jax.training.store import Store
from k3jax.training.workdir import Contents, Run

# Mostly experts, so that the state is large and a step is quick: the worst case for saving.
MODEL = {"layers": 2, "residual_block": 1, "width": 256, "latent_width": 256, "expert_width": 256}
FLAGS = ["--config=quickstart.py", "--model=nano", "--optimizer.name=adamw", "--logging.every_steps=1"]
FLAGS += [f"--model.{name}={size}" for name, size in MODEL.items()]
SAVES = 4


def time_saves(experts: int) -> dict[str, float]:
    """Through the job's own step and store, with steps going on while each save is written."""
    with tempfile.TemporaryDirectory() as folder:
        config, _ = parse_command([*FLAGS, f"--model.experts={experts}", f"--workdir={folder}"])
        job = prepare_job(config)
        phase = job.timeline.phases[0]
        placement = job.placement(phase)
        state, batch = job.programs.setup(placement).initialize(0), next(iter(job.training_batches(phase, range(1, 2))))
        steps, waits, slowed = [], [], []

        def step() -> float:
            nonlocal state
            start = time.perf_counter()
            state = jax.block_until_ready(job.programs.train(placement, state, batch, 1e-3)[0])
            return time.perf_counter() - start

        with closing(Store(job.workdir, Run(config, ""), job.timeline)) as store:
            store.open(
                job.workdir.read_versioned("lease.json").version, Contents(None, (), 0), 0, job.pipeline.tokenizer
            )
            for number in range(1, SAVES + 1):
                steps.append(usual := statistics.median(step() for _ in range(3)))
                start = time.perf_counter()
                store.save(number, 0, state)
                waits.append(time.perf_counter() - start)
                slowed.append(0.0)
                while store.is_saving():
                    slowed[-1] += step() - usual
        start = time.perf_counter()
        size = sum(np.array(leaf).nbytes for leaf in jax.tree.leaves(state))
        copy = time.perf_counter() - start

    usual, wait, lost = (statistics.median(times[1:]) for times in (steps, waits, slowed))  # the first compiles
    interval = min(config.checkpoint.every_steps * usual, config.checkpoint.every_minutes * 60)
    seconds = {"step": usual, "plain copy": copy, "wait": wait, "lost to the background": lost}
    return {"state, MB": size / 1e6, **seconds, "wait, % of the run": 100 * wait / interval}


def share_of_hosts(experts: int, hosts: int) -> dict[str, float]:
    """A run that saves, and one that resumes and saves again."""
    launch = [sys.executable, "launch/local.py", f"--processes={hosts}", "--", *FLAGS, f"--model.experts={experts}"]
    launch += [f"--mesh.expert={hosts}", "--stages.64.batch_tokens=256"]
    with tempfile.TemporaryDirectory() as folder:
        peak = max(run([*launch, f"--workdir={folder}", f"--stop_after_steps={step}"]).peak_gib for step in (1, 2))
        written = [
            sum(file.stat().st_size for file in Path(folder).glob(f"checkpoints/2/*/ocdbt.process_{host}/d/*"))
            for host in range(hosts)
        ]
    return {"hosts": hosts, "largest share of the bytes": max(written) / sum(written), "peak GiB of a host": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=512, help="of the larger model; the smaller has a sixteenth")
    experts = parser.parse_args().experts
    print(tabulate([share_of_hosts(experts, hosts) for hosts in (1, 4)], "keys", floatfmt=".2f"), flush=True)
    print(tabulate([time_saves(experts // 16), time_saves(experts)], "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
