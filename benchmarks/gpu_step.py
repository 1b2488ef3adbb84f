"""A whole training step on rows that are one document, as the count of FLOPs assumes.

It gives its speed, its peak memory and a profile by operation.
"""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
from jax.profiler import ProfileData
from tabulate import tabulate

from benchmarks import text_8k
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
    programs.compile(trace_training, placement).result()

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
    print(tabulate(profile(step), ["operation", "ms", "share"], floatfmt=".3g"), end="\n\n", flush=True)


def profile(call: Callable[[], object]) -> list[tuple[str, float, float]]:
    """The costliest operations of one call. Those whose names differ only by a number count as one."""
    totals = collections.defaultdict[str, float](float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        planes = list(ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes)
    on_gpu = [line for plane in planes if "GPU:0" in plane.name for line in plane.lines if "Stream" in line.name]
    for line in on_gpu or [line for plane in planes for line in plane.lines]:
        for event in line.events:
            if on_gpu or ("hlo_op" in dict(event.stats) and not event.name.startswith(("while", "call"))):
                totals[re.sub(r"[._]\d+$", "", event.name)[:80]] += event.duration_ns / 1e6
    costliest = sorted(totals.items(), key=lambda item: -item[1])[:25]
    return [(name, time, time / sum(totals.values())) for name, time in costliest]
