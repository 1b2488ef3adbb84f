"""KDA as Triton kernels: `prepare` and a scan forward, then a scan and two kernels of gradients backward.

Only the scans are sequential. Where heads x rows are too few to fill the chip, they cut the tokens
into spans: a first, lighter pass finds each span's effect on the state, so that all can run at once.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
from jax import Array, ShapeDtypeStruct, lax
from jaxtyping import Float, Int

from pallas_kernels.gpu.launch import launch, shared_memory_kib
from pallas_kernels.kda.chunk import pad_to_chunks
from pallas_kernels.kda.triton import tiles
from pallas_kernels.kda.triton.input_gradients import kda_input_gradients
from pallas_kernels.kda.triton.prepare import kda_prepare
from pallas_kernels.kda.triton.product_gradients import kda_product_gradients
from pallas_kernels.kda.triton.scans import kda_backward_scan, kda_forward_scan
from pallas_kernels.padding import pad_to_multiple
from pallas_kernels.platform import gpu_cores
from pallas_kernels.products import product

CHUNK = tiles.C.value
MIN_SPAN, MAX_SPANS = 4, 32  # chunks in a span, and spans in a row
UNUSED = ShapeDtypeStruct((1,), jnp.float32)


class _Options(NamedTuple):
    activate: bool
    query_scale: float
    interpret: bool


class _Prepared(NamedTuple):
    """For each chunk of each head, in the terms of `kda/chunk.py`, with M = (I + L)^-1."""

    readers: Array  # Q e^G
    predictors: Array  # K e^G
    writers: Array  # M^T (K e^(G_last - G))
    attention: Array  # A M
    forgotten: Array  # 1 - e^G_last


def kda_triton(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    log_decay: Float[Array, "B T H K"],
    beta: Float[Array, "B T H"],
    starts: Int[Array, "B T"],
    state: Float[Array, "B H K V"],
    *,
    activate: bool,
    interpret: Any,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    batch, length, heads, key_width = q.shape
    value_width = v.shape[-1]
    *wide, beta, document = pad_to_chunks(q, k, v, log_decay, beta, starts, CHUNK, activate)
    beta = beta.reshape(batch, -1, CHUNK, heads).mT
    options = _Options(activate, key_width**-0.5 if activate else 1.0, bool(interpret))
    out, state = _run(options, *map(_widen, wide), beta, document, _widen(_widen(state).mT))
    return out[:, :length, :, :value_width], state.mT[:, :, :key_width, :value_width]


def _widen(x: Array) -> Array:
    return pad_to_multiple(x, max(32, triton.next_power_of_2(x.shape[-1])), -1)


class _Layout:
    """The kernels' shapes and launch settings for one call."""

    def __init__(self, options: _Options, k: Array, v: Array) -> None:
        self.batch, length, self.heads, self.key_width = k.shape
        self.options, self.chunks, self.value_width = options, length // CHUNK, v.shape[-1]
        self.operand = jnp.bfloat16 if v.dtype == jnp.bfloat16 else jnp.float32
        self.summing = jnp.asarray(tiles.summing_matrices(), self.operand)
        self.activation = {"ACTIVATE": options.activate, "QUERY_SCALE": options.query_scale}
        self.half = self.operand == jnp.bfloat16
        self.roomy = self.half and shared_memory_kib() > 200  # as on Hopper and Blackwell

        lanes, cores = self.batch * self.heads, gpu_cores()
        whole_head = self.roomy and 2 * lanes > cores
        self.block = min(self.key_width, self.value_width, 128 if whole_head else 64)
        spans = min(cores * self.block // (lanes * self.value_width), self.chunks // MIN_SPAN, MAX_SPANS)
        self.span = -(-self.chunks // spans) if spans >= 4 else self.chunks  # fewer would not repay the first pass
        self.spans = -(-self.chunks // self.span)

    def by_chunk(self, *shape: int, dtype: Any = None) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((self.batch, self.chunks, self.heads, *shape), dtype or self.operand)

    def records(self, wanted: bool) -> list[ShapeDtypeStruct]:
        shapes = [self.by_chunk(self.value_width, self.key_width), self.by_chunk(CHUNK, self.value_width)]
        return shapes if wanted else [UNUSED, UNUSED]

    def for_each_chunk(self, kernel: Any, inputs: list[Array], outputs: list[Any], **constants: Any) -> list[Array]:
        return launch(
            kernel,
            (self.batch * self.chunks * self.heads,),
            inputs,
            outputs,
            warps=4,
            stages=1,
            interpret=self.options.interpret,
            H=self.heads,
            K=self.key_width,
            BLOCK=32 if self.roomy and kernel is not kda_input_gradients else 16,  # more would spill registers
            STAGES=2 if self.roomy else 1,
            **constants,
        )

    def scan(self, kernel: Any, inputs: list[Array], states: Array, outputs: list[Any], **constants: Any) -> Any:
        """From `states` of [B, spans, H, rows, K]. The first result is the state at each span's other end."""
        return launch(
            kernel,
            (math.prod(states.shape[:-1]) // self.block,),
            [*inputs, states],
            [states, *outputs],
            warps=8 if self.block == 128 else 4,
            stages=2 if self.half else 1,
            interpret=self.options.interpret,
            CHUNKS=self.chunks,
            SPAN=self.span,
            H=self.heads,
            K=self.key_width,
            V=self.value_width,
            BLOCK=self.block,
            STAGES=2 if self.half else 1,
            **constants,
        )

    def in_every_span(self, state: Array) -> Array:
        return jnp.broadcast_to(state, (self.batch, self.spans, self.heads, *state.shape[-2:]))


def _forward(
    options: _Options,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    document: Array,
    state: Array,
    record: bool = True,
) -> tuple[tuple[Array, Array], Any]:
    layout = _Layout(options, k, v)
    value_width, key_width = state.shape[2:]
    prepared, inverse, scales = _prepare(layout, [q, k, log_decay, beta], document)
    scan = functools.partial(layout.scan, kda_forward_scan, [*prepared, beta, v])

    states, transitions = state[:, None], None
    if layout.spans > 1:
        probe = layout.in_every_span(jnp.eye(value_width + key_width, key_width, -value_width, jnp.float32))
        effects = scan(probe, [UNUSED] * 3, ROWS=value_width + key_width, FULL=False, RECORD=False)[0]
        from_zero, transitions = jnp.split(effects, [value_width], axis=3)
        states = _incoming(state, transitions, from_zero, reverse=False)
    states, out, *records = scan(states, [v, *layout.records(record)], ROWS=value_width, FULL=True, RECORD=record)
    return (out, states[:, -1]), ([q, k, log_decay, beta], document, prepared, inverse, scales, records, transitions)


def _prepare(layout: _Layout, inputs: list[Array], document: Array) -> tuple[_Prepared, Array, Array]:
    """What the scans read; and for the backward pass, N^T and the inverse norms of the queries and keys."""
    keyed, wide = layout.by_chunk(CHUNK, layout.key_width), functools.partial(layout.by_chunk, dtype=jnp.float32)
    # No entry of the inverse exceeds 1, so float16 serves: three more bits than bfloat16, at the same speed.
    fine = layout.by_chunk(CHUNK, CHUNK, dtype=jnp.float16 if layout.half else jnp.float32)
    shapes = [keyed, keyed, keyed, layout.by_chunk(CHUNK, CHUNK), wide(layout.key_width), fine, wide(2, CHUNK)]
    readers, predictors, writers, attention, whole_decay, inverse, scales = layout.for_each_chunk(
        kda_prepare, [*inputs, document, layout.summing], shapes, **layout.activation
    )
    forgotten = jnp.where(document[:, CHUNK - 1 :: CHUNK, None, None] == 0, -jnp.expm1(whole_decay), 1)
    return _Prepared(readers, predictors, writers, attention, forgotten), inverse, scales


def _backward(options: _Options, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array | None, ...]:
    (q, k, log_decay, beta), document, prepared, inverse, scales, records, transitions = saved
    d_out, d_state = cotangents
    layout = _Layout(options, k, d_out)
    scan = functools.partial(layout.scan, kda_backward_scan, [*prepared, beta, d_out])

    d_states = d_state[:, None]
    if layout.spans > 1:
        from_zero = scan(layout.in_every_span(jnp.zeros(d_state.shape[2:], jnp.float32)), [UNUSED] * 2, FULL=False)[0]
        d_states = _incoming(d_state, transitions.mT, from_zero, reverse=True)
    d_states, *d_records = scan(d_states, layout.records(True), FULL=True)

    inputs = [beta, document, prepared.forgotten, inverse, *records, d_out, *d_records]
    like_keyed, like_pairs = layout.by_chunk(3, CHUNK, layout.key_width), layout.by_chunk(2, CHUNK, CHUNK)
    shapes = [d_out, beta, like_keyed, prepared.forgotten, like_pairs, beta]
    d_v, d_beta, *d_parts = layout.for_each_chunk(kda_product_gradients, inputs, shapes, V=layout.value_width)
    # As one kernel, the two would spill registers.
    inputs = [q, k, log_decay, document, layout.summing, scales, *d_parts]
    d_q, d_k, d_log_decay = layout.for_each_chunk(
        kda_input_gradients, inputs, inputs[:3], RESIDENT=layout.roomy, **layout.activation
    )
    return d_q, d_k, d_v, d_log_decay, d_beta, None, d_states[:, 0]


def _incoming(state: Array, transitions: Array, from_zero: Array, reverse: bool) -> Array:
    """The state that enters each span, when a span turns S into S transition + from_zero."""

    def cross(state: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        return product("...vi,...ik->...vk", state, span[0], jnp.float32) + span[1], state

    spans = transitions.swapaxes(0, 1), from_zero.swapaxes(0, 1)
    return lax.scan(cross, state, spans, reverse=reverse, unroll=True)[1].swapaxes(0, 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(options: _Options, *arrays: Any) -> tuple[Array, Array]:
    return _forward(options, *arrays, record=False)[0]  # type: ignore[misc]


_run.defvjp(_forward, _backward)
