"""What parts of a step cost: attention at 64K tokens, the update, the wait for data, and each part of the model."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tabulate import tabulate

from benchmarks import comparison
from benchmarks.profiles import profile
from benchmarks.training_step import prepare_long_documents
from k3jax.optim.quantile_balancing import margin_histogram
from k3jax.train import parse_command
from k3jax.training.hardware import compiler_options, reuse_host_memory
from k3jax.training.job import Job, prepare_job
from k3jax.training.programs import trace_training
from k3jax.training.step import apply_gradients, compute_gradients
from pallas_kernels.attention import causal_attention
from pallas_kernels.platform import compiling_for
from pallas_kernels.timing import hardware, median_seconds

MATRIX, LONG_ROW, BATCH = 2048, 2**16, 2**15
STEPS, WARM_UP = 12, 2


def make_job(*flags: str) -> Job:
    with tempfile.TemporaryDirectory() as folder:
        return prepare_job(parse_command([*flags, f"--workdir={folder}"])[0])


def attention_rate() -> list[dict[str, object]]:
    """One of the comparison model's layers. Only the visible half counts, and no recomputation."""
    model = comparison.config.model
    widths = [model.content_key_width + model.shared_key_width] * 2 + [model.value_width] * 2
    q, k, v, cotangent = (
        jax.random.normal(jax.random.key(i), (1, LONG_ROW, model.heads, n)) for i, n in enumerate(widths)
    )
    matrix = jax.random.normal(jax.random.key(0), (MATRIX, MATRIX))

    def both_passes(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        return jax.vjp(lambda *inputs: causal_attention(*inputs)[0], *inputs)[1](cotangent)

    program = jax.jit(both_passes).lower(cotangent, q, k, v).compile(compiler_options())
    (before,), start = median_seconds([lambda: matrix @ matrix]), time.perf_counter()
    jax.block_until_ready(program(cotangent, q, k, v))
    rate = 3 * LONG_ROW**2 * model.heads * (q.shape[-1] + v.shape[-1]) / (time.perf_counter() - start)
    limit = 2 * MATRIX**3 / min(before, *median_seconds([lambda: matrix @ matrix]))
    return [{"attention, GFLOP/s": rate / 1e9, "matmul, GFLOP/s": limit / 1e9, "share": f"{rate / limit:.0%}"}]


def update_share() -> list[dict[str, object]]:
    """The histograms are taken in the forward pass, so they are timed alone and added."""
    job = make_job(f"--config={comparison.__file__}", "--optimizer.name=muon", f"--budget.batch_tokens={BATCH}")
    phase, model = job.timeline.phases[0], job.config.model
    setup, batch = job.programs.setup(job.placement(phase)), next(iter(job.training_batches(phase, range(1, 2))))
    state, jit = setup.initialize(0), functools.partial(jax.jit, compiler_options=compiler_options())
    differentiate, update = (jit(functools.partial(part, setup)) for part in (compute_gradients, apply_gradients))
    margins = jax.random.uniform(jax.random.key(0), (model.layers - 1, BATCH, model.experts), minval=-0.5, maxval=0.5)
    count = jit(jax.vmap(lambda margins: margin_histogram(margins, jnp.zeros(model.experts), jnp.ones(BATCH, bool))))
    with compiling_for(setup.mesh):
        gradients = differentiate(state, batch)
        calls = [
            lambda: differentiate(state, batch),
            lambda: update(state, gradients, np.float32(1e-3)),
            lambda: count(margins),
        ]
        passes, after, histograms = median_seconds(calls, rounds=2)
    share = f"{(after + histograms) / (passes + after):.1%}"
    return [{"step, s": passes + after, "Muon, clip and biases, s": after, "histograms, s": histograms, "share": share}]


def data_wait() -> list[dict[str, object]]:
    """It includes the copy to the device. The quickstart has the shortest steps of any config."""
    jobs = [make_job(f"--config={config}") for config in ("quickstart.py", comparison.__file__)]
    rows = list[dict[str, object]]()
    for job, phase in [(own, phase) for own in jobs for phase in own.timeline.phases]:
        placement, waits, steps = job.placement(phase), [], []
        state = job.programs.setup(placement).initialize(0)
        batches = iter(job.training_batches(phase, range(phase.steps_before + 1, phase.last_step + 1)))
        for _ in range(STEPS):
            start, batch = time.perf_counter(), next(batches)
            waits.append(time.perf_counter() - start)
            state, _ = jax.block_until_ready(job.programs.train(placement, state, batch, 1e-3))
            steps.append(time.perf_counter() - start)
        wait, step = (1e3 * statistics.mean(times[WARM_UP:]) for times in (waits, steps))
        rows.append({"stage": phase.stage.name, "step, ms": step, "wait, ms": wait, "share": f"{wait / step:.2%}"})
    return rows


def shares_of_a_step() -> list[dict[str, str]]:
    """The step that is compared with MaxText's."""
    with tempfile.TemporaryDirectory() as folder:
        job = make_job(f"--config={comparison.__file__}", f"--data={prepare_long_documents(Path(folder))}")
        phase = job.timeline.phases[0]
        placement, batch = job.placement(phase), next(iter(job.training_batches(phase, range(1, 2))))
    program = job.programs.compile(trace_training, placement).result()
    state, _ = job.programs.train(placement, job.programs.setup(placement).initialize(0), batch, 1e-3)
    return profile(program, lambda: job.programs.train(placement, state, batch, 1e-3))


def main() -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    reuse_host_memory()
    print(hardware())
    for measure in (attention_rate, update_share, data_wait, shares_of_a_step):
        print(tabulate(measure(), "keys", floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
