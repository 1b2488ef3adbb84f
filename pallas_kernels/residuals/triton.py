"""The mixture and its norm as one Triton kernel each way. They read only the finished blocks, and once from memory."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from pallas_kernels import norms
from pallas_kernels.gpu.launch import launch
from pallas_kernels.platform import gpu_cores

EPSILON = tl.constexpr(norms.EPSILON)
CHANNELS_A_WARP, WARPS_A_CORE = 512, 16  # as many as fit the registers of the backward pass


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def read_residuals_triton(interpret: bool, blocks: Array, partial: Array, *rest: Array) -> tuple[Array, Array, Array]:
    return _forward(interpret, blocks, partial, *rest)[0]


def _forward(interpret: bool, blocks: Array, partial: Array, *rest: Array) -> tuple[tuple[Array, Array, Array], Any]:
    # Wider blocks only ask for a wider gradient. XLA drops this cast together with theirs.
    inputs, settings = [blocks.astype(partial.dtype), partial, *rest], _settings(partial, interpret)
    (out,) = launch(residuals_forward, (settings["M"],), inputs, [partial], **settings)
    return (out, blocks, partial), inputs


def _backward(interpret: bool, inputs: list[Array], cotangents: tuple[Array, Array, Array]) -> tuple[Array | None, ...]:
    settings = _settings(cotangents[0], interpret)
    programs = min(settings["M"], gpu_cores() * WARPS_A_CORE // settings["warps"])
    sums = ShapeDtypeStruct((programs, 2, settings["D"]), jnp.float32)
    d_blocks, d_partial, d_vectors = launch(
        residuals_backward, (programs,), [*inputs, *cotangents], [sums], updated=2, **settings
    )
    return d_blocks, d_partial, None, *d_vectors.sum(axis=0)


read_residuals_triton.defvjp(_forward, _backward)


def _settings(partial: Array, interpret: bool) -> dict[str, Any]:
    width = triton.next_power_of_2(partial.shape[-1])
    shape = {"M": math.prod(partial.shape[:-1]), "D": partial.shape[-1], "WIDTH": width}
    return shape | {"warps": min(max(1, width // CHANNELS_A_WARP), WARPS_A_CORE), "stages": 1, "interpret": interpret}


@triton.jit
def residuals_forward(
    blocks: tl.tensor, partial: tl.tensor, finished: tl.tensor, query: tl.tensor, gain: tl.tensor, out: tl.tensor,
    M: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * D
    mixed, _ = _mix(blocks + row, partial + row, tl.load(finished), _load(query, D, WIDTH), M, D, WIDTH)
    _store(out + row, mixed * _inverse_rms(mixed, D) * _load(gain, D, WIDTH), D)


@triton.jit
def residuals_backward(
    blocks: tl.tensor, partial: tl.tensor, finished: tl.tensor, query: tl.tensor, gain: tl.tensor, d_out: tl.tensor,
    d_blocks: tl.tensor, d_partial: tl.tensor, d_vectors: tl.tensor,
    M: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to `d_blocks` and `d_partial`. Each program sums the query's and the gain's gradient over its own tokens."""
    count, queries = tl.load(finished), _load(query, D, WIDTH)
    d_query, d_gain = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for token in tl.range(tl.program_id(0), M, tl.num_programs(0), disable_licm=True):
        row = tl.cast(token, tl.int64) * D
        d_outputs = _load(d_out + row, D, WIDTH)
        mixed, log_total = _mix(blocks + row, partial + row, count, queries, M, D, WIDTH)
        scale = _inverse_rms(mixed, D)
        d_gain += d_outputs * mixed * scale
        d_unit = d_outputs * _load(gain, D, WIDTH)
        along = tl.sum(d_unit * mixed) * scale
        d_mixed = (d_unit - mixed * (scale * along / D)) * scale
        mean_d_weight = along * scale * scale * EPSILON  # d_mixed . mixed, of which the norm leaves only this
        d_query += _pull_back(partial + row, d_partial + row, d_mixed, queries, log_total, mean_d_weight, D)
        for block in range(count):
            at = row + tl.cast(block, tl.int64) * M * D
            d_query += _pull_back(blocks + at, d_blocks + at, d_mixed, queries, log_total, mean_d_weight, D)
    d_vectors += tl.program_id(0) * 2 * D
    _store(d_vectors, tl.where(count > 0, d_query, 0.0), D)  # or Adam would follow a lone source's rounding errors
    _store(d_vectors + D, d_gain, D)


@triton.jit
def _mix(
    blocks: tl.tensor, partial: tl.tensor, count: tl.tensor, queries: tl.tensor,
    M: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One token's mixture, and the log of its sum of exponentials."""
    mixed = _load(partial, D, WIDTH)
    top, total = tl.sum(mixed * queries) * _inverse_rms(mixed, D), 1.0
    for block in tl.range(count, num_stages=2):
        source = _load(blocks + tl.cast(block, tl.int64) * M * D, D, WIDTH)
        score = tl.sum(source * queries) * _inverse_rms(source, D)
        new_top = tl.maximum(top, score)
        share, rescale = tl.exp(score - new_top), tl.exp(top - new_top)
        mixed, total, top = mixed * rescale + share * source, total * rescale + share, new_top
    return mixed * (1 / total), top + tl.log(total)


@triton.jit
def _pull_back(
    x: tl.tensor, d_x: tl.tensor, d_mixed: tl.tensor, queries: tl.tensor, log_total: tl.tensor,
    mean_d_weight: tl.tensor, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds to one source's gradient, and returns its part of the query's."""
    source, so_far = _load(x, D, queries.shape[0]), _load(d_x, D, queries.shape[0])
    scale = _inverse_rms(source, D)
    score = tl.sum(source * queries) * scale
    weight = tl.exp(score - log_total)
    d_score = weight * (tl.sum(source * d_mixed) - mean_d_weight) * scale
    _store(d_x, so_far + weight * d_mixed + d_score * queries - (d_score * score * scale / D) * source, D)
    return d_score * source


@triton.jit
def _inverse_rms(x: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / D + EPSILON)


@triton.jit
def _load(x: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(x + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < D, 0.0).to(tl.float32)


@triton.jit
def _store(x: tl.tensor, values: tl.tensor, D: tl.constexpr) -> None:
    tl.store(x + tl.arange(0, values.shape[0]), values, tl.arange(0, values.shape[0]) < D)
