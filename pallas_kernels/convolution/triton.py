"""The convolution in Triton. A program walks along a run of tokens, with the last three in its registers.

It loads four tokens at a time, to keep the memory busy. A name's number says how many tokens back it lies.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from pallas_kernels.gpu.launch import launch, sigmoid

RUN, CHANNELS = 64, 512  # of a program


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve_triton(interpret: bool, *inputs: Array) -> Array:
    return _forward(interpret, *inputs)[0]


def _forward(interpret: bool, *inputs: Array) -> tuple[Array, Any]:
    return _launch(convolution_forward, inputs, inputs[:1], interpret)[0], inputs


def _backward(interpret: bool, inputs: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    x, before, taps, _ = inputs
    sums = ShapeDtypeStruct((len(x) * triton.cdiv(x.shape[1], RUN), *taps.shape), jnp.float32)
    d_x, d_before, d_taps = _launch(convolution_backward, [*inputs, d_out], [x, before, sums], interpret)
    return d_x, d_before, d_taps.sum(axis=0), None


convolve_triton.defvjp(_forward, _backward)


def _launch(kernel: Any, inputs: Any, outputs: Any, interpret: bool) -> list[Array]:
    batch, length, *rest = inputs[0].shape
    channels = math.prod(rest)
    grid = (batch * triton.cdiv(length, RUN) * triton.cdiv(channels, CHANNELS),)
    sizes = {"T": length, "N": channels, "RUN": RUN, "BLOCK": CHANNELS}
    return launch(kernel, grid, inputs, outputs, warps=4, stages=1, interpret=interpret, **sizes)


@triton.jit
def convolution_forward(
    x: tl.tensor, before: tl.tensor, taps: tl.tensor, position: tl.tensor, out: tl.tensor,
    T: tl.constexpr, N: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _, row, first, channels = _assignment(T, N, RUN, BLOCK)
    x, out, position = x + row * T * N, out + row * T * N, position + row * T
    w3, w2, w1, w0 = _load_taps(taps, channels, N)
    x3, x2, x1 = _load_window(x, before + row * 3 * N, first, channels, N)
    for group in range(first, tl.minimum(first + RUN, T), 4):
        inputs, reaches = _load_group(x, group, channels, T, N), _load_positions(position, group, T)
        for i in tl.static_range(4):
            x0, reach = inputs[i].to(tl.float32), reaches[i]
            total = w0 * x0 + w1 * _if(reach > 0, x1) + w2 * _if(reach > 1, x2) + w3 * _if(reach > 2, x3)
            tl.store(_token(out, group + i, N) + channels, total * sigmoid(total), _inside(group + i < T, channels, N))
            x3, x2, x1 = x2, x1, x0


@triton.jit
def convolution_backward(
    x: tl.tensor, before: tl.tensor, taps: tl.tensor, position: tl.tensor, d_out: tl.tensor,
    d_x: tl.tensor, d_before: tl.tensor, d_taps: tl.tensor,
    T: tl.constexpr, N: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's gradient is complete three tokens later, so the walk goes that far into the next run."""
    run, row, first, channels = _assignment(T, N, RUN, BLOCK)
    x, d_x, d_out, position = x + row * T * N, d_x + row * T * N, d_out + row * T * N, position + row * T
    start, end = tl.where(first == 0, -3, first), tl.minimum(first + RUN, T)
    w3, w2, w1, w0 = _load_taps(taps, channels, N)
    x3, x2, x1 = _load_window(x, before + row * 3 * N, first, channels, N)
    d3 = tl.zeros([BLOCK], tl.float32)
    d2, d1, d_w3, d_w2, d_w1, d_w0 = d3, d3, d3, d3, d3, d3
    for group in range(first, end + 3, 4):
        inputs, d_outputs = _load_group(x, group, channels, T, N), _load_group(d_out, group, channels, T, N)
        reaches = _load_positions(position, group, T)
        for i in tl.static_range(4):
            x0, reach, done = inputs[i].to(tl.float32), reaches[i], group + i - 3
            seen3, seen2, seen1 = _if(reach > 2, x3), _if(reach > 1, x2), _if(reach > 0, x1)
            total = w0 * x0 + w1 * seen1 + w2 * seen2 + w3 * seen3
            gate = sigmoid(total)
            d_total = d_outputs[i] * gate * (1 + total * (1 - gate))
            own = _if(group < end, d_total)
            d_w3, d_w2, d_w1, d_w0 = d_w3 + own * seen3, d_w2 + own * seen2, d_w1 + own * seen1, d_w0 + own * x0
            target = _token_or_before(d_x, d_before + row * 3 * N, done, N) + channels
            tl.store(target, d3 + w3 * _if(reach > 2, d_total), _inside((start <= done) & (done < end), channels, N))
            d3, d2, d1 = d2 + w2 * _if(reach > 1, d_total), d1 + w1 * _if(reach > 0, d_total), w0 * d_total
            x3, x2, x1 = x2, x1, x0
    for tap in tl.static_range(4):
        tl.store(d_taps + (run * 4 + tap) * N + channels, (d_w3, d_w2, d_w1, d_w0)[tap], channels < N)


@triton.jit
def _assignment(T: tl.constexpr, N: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The run's number, its row, its first token and its channels."""
    RUNS: tl.constexpr = (T + RUN - 1) // RUN
    BLOCKS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    run, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    return run.to(tl.int64), (run // RUNS).to(tl.int64), run % RUNS * RUN, block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _token(x: tl.tensor, token: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return x + tl.cast(token, tl.int64) * N


@triton.jit
def _token_or_before(x: tl.tensor, before: tl.tensor, token: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return _token(tl.where(token < 0, before + 3 * N, x), token, N)


@triton.jit
def _inside(wanted: tl.tensor, channels: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return channels < tl.where(wanted, N, 0)


@triton.jit
def _load_window(x: tl.tensor, before: tl.tensor, first: tl.tensor, channels: tl.tensor, N: tl.constexpr) -> tl.tuple:
    tokens = [_token_or_before(x, before, first - back, N) for back in (3, 2, 1)]
    return [tl.load(token + channels, channels < N, 0.0).to(tl.float32) for token in tokens]


@triton.jit
def _load_group(x: tl.tensor, first: tl.tensor, channels: tl.tensor, T: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    return [tl.load(_token(x, first + i, N) + channels, _inside(first + i < T, channels, N), 0.0) for i in (0, 1, 2, 3)]


@triton.jit
def _load_positions(position: tl.tensor, first: tl.tensor, T: tl.constexpr) -> tl.tuple:
    return [tl.load(position + first + i, first + i < T, 0) for i in (0, 1, 2, 3)]


@triton.jit
def _load_taps(taps: tl.tensor, channels: tl.tensor, N: tl.constexpr) -> tl.tuple:
    return [tl.load(taps + tap * N + channels, channels < N, 0.0) for tap in (0, 1, 2, 3)]


@triton.jit
def _if(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, 0.0)
