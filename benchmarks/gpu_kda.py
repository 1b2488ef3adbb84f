"""The Triton KDA kernels on a GPU: accuracy on the hard inputs, and speed against FLA."""

import functools
import itertools
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tabulate import tabulate

from pallas_kernels.check import relative_error, values_and_gradients
from pallas_kernels.kda import kda
from pallas_kernels.timing import median_seconds
from pallas_kernels.trials import HARD_KDA_CASES, Sizes, kda_trial

WIDTH = 128
FLA_SECONDS = 900  # most of it is FLA's autotuning
Case = tuple[int, int, list[int] | None]  # tokens, heads, and the edges of packed documents


def speed_cases(rehearse: bool) -> list[Case]:
    rng, cases = np.random.default_rng(0), list[Case]()
    for tokens, heads in [(256, 1)] if rehearse else itertools.product([8192, 65_536], [16, 96]):
        cuts = np.sort(rng.choice(np.arange(1, tokens), max(1, tokens // 1024), replace=False))
        cases += [(tokens, heads, None), (tokens, heads, [0, *cuts.tolist(), tokens])]
    return cases


def time_fla(python: str, cases: list[Case]) -> list[float]:
    """In a process of its own, which ends before JAX takes the GPU's memory."""
    command = [python, str(Path(__file__).with_name("fla_kda.py")), json.dumps(cases)]
    try:
        result = subprocess.run(command, capture_output=True, timeout=FLA_SECONDS, check=True)
        output = result.stdout
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        output, last_words = error.stdout or b"", (error.stderr or b"").decode().splitlines()[-1:]
        print(f"FLA did not finish ({type(error).__name__}):", *last_words)
    return [float(seconds) for seconds in re.findall(r"^seconds (\S+)", output.decode(), re.MULTILINE)]


def check_accuracy(rehearse: bool) -> bool:
    """Against the float64 token loop. Few heads are cut into spans, and many are not."""
    rows: list[list[Any]] = []
    forms = [("bfloat16", 2, 2e-2), ("bfloat16", 96, 2e-2), ("float32", 2, 1e-4)]
    for dtype, heads, allowed in forms[:1] if rehearse else forms:
        trial = kda_trial(Sizes(tokens=1100 if heads == 2 and not rehearse else 300, heads=heads, dtype=dtype))
        kernel, exact = (
            jax.jit(functools.partial(values_and_gradients, trial, name, rehearse)) for name in ("triton", "reference")
        )
        for (keys, decay), arrays in zip(HARD_KDA_CASES, trial.cases(), strict=True):
            actual = kernel(*arrays)
            with jax.enable_x64():
                errors = jax.tree.map(relative_error, actual, exact(*(x.astype(jnp.float64) for x in arrays)))
            error = np.max(jax.device_get(jax.tree.leaves(errors)))
            rows.append([dtype, heads, f"{keys} keys, log-decay {'mixed' if decay is None else decay}", error, allowed])
    heads, tokens = (1, 256) if rehearse else (96, 2**31 // (96 * WIDTH * 64) * 64 + 256)
    rows.append(
        ["bfloat16", heads, f"the last of {tokens * heads * WIDTH:,} elements", _far_error(tokens, heads), 2e-2]
    )
    print(tabulate(rows, ["type", "heads", "input", "worst error", "allowed"], floatfmt=".1e"), end="\n\n", flush=True)
    return all(error <= allowed for *_, error, allowed in rows)


def _far_error(tokens: int, heads: int) -> float:
    """The last document of a row, against that document alone. One array serves as every input, to fit."""

    @jax.jit
    def last_document(x: Array) -> Any:
        ids = (jnp.arange(x.shape[1]) >= x.shape[1] - 128).astype(jnp.int32)[None]
        results = _forward_and_backward(ids, x, x, x, x, x, jnp.full(x.shape[:3], 0.5))
        return [result[:, -128:].astype(jnp.float32) for result in results]

    x = jax.random.normal(jax.random.key(0, impl="rbg"), (1, tokens, heads, WIDTH), jnp.bfloat16)
    return float(np.max(jax.tree.map(relative_error, last_document(x), last_document(x[:, -128:]))))


def _forward_and_backward(segment_ids: Array | None, d_out: Array, *inputs: Array) -> list[Array]:
    interpret = jax.default_backend() == "cpu"
    run = functools.partial(kda, segment_ids=segment_ids, backend="triton", interpret=interpret, activate=True)
    out, pullback = jax.vjp(lambda *inputs: run(*inputs)[0], *inputs)
    return [out, *pullback(d_out)]


def compare_speed(cases: list[Case], fla_seconds: list[float]) -> None:
    run, rows = jax.jit(_forward_and_backward), []
    for (tokens, heads, edges), fla in itertools.zip_longest(cases, fla_seconds, fillvalue=np.nan):  # type: ignore[misc]
        keys, shape = jax.random.split(jax.random.key(0, impl="rbg"), 5), (1, tokens, heads, WIDTH)
        inputs = [*(jax.random.normal(key, shape, jnp.bfloat16) for key in keys), jnp.full(shape[:3], 0.5)]
        ids = jnp.asarray(np.searchsorted(edges or [], np.arange(tokens), side="right")[None])
        (ours,) = median_seconds([functools.partial(run, ids, *inputs)], rounds=10)
        rows.append([tokens, heads, bool(edges), 1e3 * ours, 1e3 * fla, fla / ours])
    headers = ["T", "heads", "packed", "k3jax ms", "FLA ms", "times FLA's speed"]
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n", flush=True)
