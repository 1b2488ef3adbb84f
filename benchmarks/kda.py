"""KDA forward + backward against Tokamax's chunked XLA path, in one process, taking turns.

Run it from the checkout with the peers' Python (see docs/benchmarks.md): python -m benchmarks.kda
"""

import argparse
import functools
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import tokamax
from jax import Array
from tabulate import tabulate

from pallas_kernels.kda import kda
from pallas_kernels.timing import hardware, median_seconds

MEAN_DOCUMENT = 200  # tokens, when packed


def ours(
    segment_ids: Array | None, q: Array, k: Array, v: Array, z: Array, beta: Array, log_rate: Array, bias: Array
) -> Array:
    logits = jnp.exp(log_rate)[:, None] * (z + bias.reshape(len(log_rate), -1))
    return kda(q, k, v, logits, beta, segment_ids, activate=True)[0]


def peer(_: None, q: Array, k: Array, v: Array, z: Array, beta: Array, log_rate: Array, bias: Array) -> Array:
    options = {"use_qk_l2norm": True, "use_gate_in_kernel": True, "lower_bound": -5.0, "implementation": "xla_chunked"}
    return tokamax.ops.kimi_delta_attention(q, k, v, z, beta, a_log=log_rate, delta_time_bias=bias, **options)[0]


def forward_and_backward(
    function: Callable[..., Array], segment_ids: Array | None, cotangent: Array, *inputs: Array
) -> tuple[Array, ...]:
    out, pullback = jax.vjp(functools.partial(function, segment_ids), *inputs)
    return out, *pullback(cotangent)


def heads_first(x: Array) -> Array:
    return jnp.moveaxis(x, 2, 0) if x.ndim > 1 else x


def compare(length: int, heads: int, width: int) -> dict[str, object]:
    cotangent, q, k, v, z = jax.random.normal(jax.random.key(0), (5, 1, length, heads, width))
    beta = jax.random.uniform(jax.random.key(1), (1, length, heads))
    inputs = [cotangent, q, k, v, z, beta, jnp.zeros(heads), jnp.full(heads * width, -4.0)]
    packed = jnp.cumsum(jax.random.bernoulli(jax.random.key(2), 1 / MEAN_DOCUMENT, (1, length)), axis=1)

    calls, memory = [], []
    contenders: list[tuple[Callable[..., Array], list[Array | None]]] = [
        (ours, [None, *inputs]),
        (peer, [None, *map(heads_first, inputs)]),
        (ours, [packed, *inputs]),
    ]
    for function, arguments in contenders:
        compiled = jax.jit(functools.partial(forward_and_backward, function)).lower(*arguments).compile()
        calls.append(functools.partial(compiled, *arguments))
        memory.append(compiled.memory_analysis().temp_size_in_bytes / 1e6)  # type: ignore[union-attr]
    results = zip(map(heads_first, calls[0]()), calls[1](), strict=True)
    difference = max(float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b)) for a, b in results)
    seconds = median_seconds(calls)
    return {
        "T": length,
        "heads": f"{heads} x {width}",
        "k3jax ms": 1e3 * seconds[0],
        "Tokamax ms": 1e3 * seconds[1],
        "speed-up": seconds[1] / seconds[0],
        "packed over whole": seconds[2] / seconds[0],
        "k3jax MB": memory[0],
        "Tokamax MB": memory[1],
        "difference": difference,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 64])
    parser.add_argument("--heads", type=int, default=4)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)  # Tokamax reports each shape that it has not tuned
    print(hardware())
    rows = [compare(length, flags.heads, width) for width in flags.widths for length in flags.lengths]
    print(tabulate(rows, "keys", floatfmt=".4g"))


if __name__ == "__main__":
    main()
