"""A whole training step on rows that are one document, as the count of FLOPs assumes.

It gives its speed, its peak memory and a profile.
"""

import tempfile
from pathlib import Path

import jax
from tabulate import tabulate

from benchmarks import text_8k
from benchmarks.profiles import profile
from benchmarks.training_step import prepare_long_documents
from k3jax.planning.chips import find_chip
from k3jax.train import parse_command
from k3jax.training.job import Job, prepare_job
from k3jax.training.programs import trace_training
from pallas_kernels.timing import median_seconds


def measure_step(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = f"--data={prepare_long_documents(Path(folder))}"
        _measure(
            prepare_job(parse_command([f"--config={text_8k.__file__}", data, f"--workdir={folder}/run", *flags])[0])
        )


def _measure(job: Job) -> None:
    phase, programs = job.timeline.phases[0], job.programs
    placement, batches = job.placement(phase), iter(job.training_batches(phase, range(1, 12)))
    state, batch = programs.setup(placement).initialize(job.config.seed), next(batches)
    program = programs.compile(trace_training, placement).result()

    def step() -> object:
        nonlocal state, batch
        state, metrics = programs.train(placement, state, batch, job.config.optimizer.peak_lr / 100)
        batch = next(batches)
        return metrics

    (seconds,), device = median_seconds([step], rounds=3), jax.devices()[0]
    chip, memory = find_chip(device.device_kind), device.memory_stats()
    print(f"{job.blueprint.parameters:,} parameters, {placement}", job.blueprint.compute, sep="\n")
    print(f"{phase.batch_tokens / seconds:,.0f} tokens/s")
    if chip:
        print(f"{job.step_flops(phase) / seconds / chip.flops / jax.device_count():.1%} MFU, recomputation not counted")
    if memory:
        print(f"{memory['peak_bytes_in_use'] / 2**30:.1f} GiB at the peak")
    print(tabulate(profile(program, step), "keys"), end="\n\n", flush=True)
