"""Flash attention in Triton, for the GPUs and types on which Tokamax needs a mask of tokens x tokens.

Triton's tiles are powers of two, so a key of 192 channels is taken as a front of 128 and a rest of 64.
"""

import functools
from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from pallas_kernels.gpu.launch import LOG2_E, dot, launch, shared_memory_kib, tile
from pallas_kernels.padding import pad_to_multiple

MASKED = tl.constexpr(-1e30)


def block_size(_queries: int) -> int:
    return 128


def forward(q: Array, k: Array, v: Array, starts: Array, causal: bool, interpret: Any) -> list[Array]:
    call, inputs, own = _prepare(q, k, v, causal, interpret)
    shapes = [(len(q), *inputs[2].shape[1:]), q.shape[1::-1], q.shape[1::-1]]
    outputs = [ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    out, largest, log_total = call(attention_forward, (len(q) // own, q.shape[1]), [*inputs, starts], outputs)
    return [out[..., : v.shape[-1]], largest.T, log_total.T]


def backward(
    q: Array,
    k: Array,
    v: Array,
    starts: Array,
    out: Array,
    log_total: Array,
    d_out: Array,
    causal: bool,
    interpret: Any,
) -> list[Array]:
    call, padded, own = _prepare(q, k, v, causal, interpret)
    mean_d_weight = jnp.sum(out * d_out, axis=-1)
    inputs = [*padded, starts, pad_to_multiple(d_out, padded[2].shape[-1], -1), log_total.T, mean_d_weight.T]
    (d_q,) = call(attention_query_gradients, (len(q) // own, q.shape[1]), inputs, padded[:1])
    # For each block of keys, the first query that starts after it.
    stops = jnp.searchsorted(starts, jnp.arange(own, len(k) + 1, own), method="scan_unrolled").astype(jnp.int32)
    d_k, d_v = call(attention_key_gradients, (len(k) // own, q.shape[1]), [*inputs, stops], padded[1:])
    return [d_q[..., : q.shape[-1]], d_k[..., : k.shape[-1]], d_v[..., : v.shape[-1]]]


def _prepare(q: Array, k: Array, v: Array, causal: bool, interpret: Any) -> tuple[Any, list[Array], int]:
    """A launcher, the padded inputs, and the tokens that a program owns. It visits the others STEP at a time."""
    width, half = q.shape[-1], q.dtype.itemsize == 2
    front = max(16, triton.next_power_of_2(width) // 2)
    rest, values = (triton.next_power_of_2(max(16, n)) for n in (width - front, v.shape[-1]))
    own = (128 if shared_memory_kib() > 128 else 64) if half else 32
    shape: dict[str, Any] = {"T": len(q), "S": len(k), "H": q.shape[1], "FRONT": front, "REST": rest, "V": values}
    settings: dict[str, Any] = {
        "warps": 8 if own == 128 else 4,
        "stages": 2 if half else 1,
        "OWN": own,
        "STEP": 32 if half else 16,
    }
    call = functools.partial(launch, interpret=bool(interpret), SCALE=width**-0.5, CAUSAL=causal, **shape, **settings)
    padded = [pad_to_multiple(x, size, -1) for x, size in ((q, front + rest), (k, front + rest), (v, values))]
    return call, padded, own


@triton.jit
def attention_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, out: tl.tensor, largest: tl.tensor,
    log_total: tl.tensor, T: tl.constexpr, S: tl.constexpr, H: tl.constexpr, FRONT: tl.constexpr, REST: tl.constexpr,
    V: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    first = T - OWN - tl.program_id(0) * OWN  # the longest first
    rows = first + tl.arange(0, OWN)
    q_front, q_rest = _load_parts(q, first, OWN, H, FRONT, REST)
    own_starts = tl.load(starts + rows)
    total, sums, top = tl.zeros([OWN, V], tl.float32), tl.zeros([OWN], tl.float32), tl.full([OWN], MASKED, tl.float32)
    for key in range(tl.load(starts + first) // (2 * STEP) * 2 * STEP, first + OWN if CAUSAL else S, 2 * STEP):
        k_front, k_rest = _load_parts(k, key, 2 * STEP, H, FRONT, REST)
        logits = dot(q_rest, tl.trans(k_rest), dot(q_front, tl.trans(k_front))) * (SCALE * LOG2_E)
        visible = _visible(rows[:, None], own_starts[:, None], key + tl.arange(0, 2 * STEP)[None, :], CAUSAL)
        logits = tl.where(visible, logits, MASKED)
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(_rows(v, key, 2 * STEP, H, V, V))
        total = dot(weights.to(values.dtype), values, total * rescale[:, None])
        sums, top = sums * rescale + tl.sum(weights, 1), new_top
    tl.store(_rows(out, first, OWN, H, V, V), total / sums[:, None])
    tl.store(_of_head(largest, T) + rows, top / LOG2_E)
    tl.store(_of_head(log_total, T) + rows, top / LOG2_E + tl.log(sums))


@triton.jit
def attention_query_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, d_out: tl.tensor, log_total: tl.tensor,
    mean_d_weight: tl.tensor, d_q: tl.tensor, T: tl.constexpr, S: tl.constexpr, H: tl.constexpr, FRONT: tl.constexpr,
    REST: tl.constexpr, V: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    first = T - OWN - tl.program_id(0) * OWN
    rows = first + tl.arange(0, OWN)[:, None]
    q_front, q_rest = _load_parts(q, first, OWN, H, FRONT, REST)
    d_outputs, own_starts = tl.load(_rows(d_out, first, OWN, H, V, V)), tl.load(starts + rows)
    offset, mean = tl.load(_of_head(log_total, T) + rows), tl.load(_of_head(mean_d_weight, T) + rows)
    d_front, d_rest = tl.zeros([OWN, FRONT], tl.float32), tl.zeros([OWN, REST], tl.float32)
    for key in range(tl.load(starts + first) // STEP * STEP, first + OWN if CAUSAL else S, STEP):
        k_front, k_rest = _load_parts(k, key, STEP, H, FRONT, REST)
        logits = dot(q_rest, tl.trans(k_rest), dot(q_front, tl.trans(k_front))) * SCALE
        visible = _visible(rows, own_starts, key + tl.arange(0, STEP)[None, :], CAUSAL)
        d_weights = dot(d_outputs, tl.trans(tl.load(_rows(v, key, STEP, H, V, V))))
        d_logits = (tl.where(visible, tl.exp(logits - offset), 0.0) * (d_weights - mean)).to(k_front.dtype)
        d_front, d_rest = dot(d_logits, k_front, d_front), dot(d_logits, k_rest, d_rest)
    _store_parts(d_q, first, d_front * SCALE, d_rest * SCALE, OWN, H, FRONT, REST)


@triton.jit
def attention_key_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, d_out: tl.tensor, log_total: tl.tensor,
    mean_d_weight: tl.tensor, stops: tl.tensor, d_k: tl.tensor, d_v: tl.tensor, T: tl.constexpr, S: tl.constexpr,
    H: tl.constexpr, FRONT: tl.constexpr, REST: tl.constexpr, V: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    """Here a row is a key, and a column a query."""
    first = tl.program_id(0) * OWN
    k_front, k_rest = _load_parts(k, first, OWN, H, FRONT, REST)
    values = tl.load(_rows(v, first, OWN, H, V, V))
    d_front, d_rest = tl.zeros([OWN, FRONT], tl.float32), tl.zeros([OWN, REST], tl.float32)
    d_values = tl.zeros([OWN, V], tl.float32)
    for query in range(first if CAUSAL else 0, tl.load(stops + tl.program_id(0)), STEP):
        columns = query + tl.arange(0, STEP)[None, :]
        q_front, q_rest = _load_parts(q, query, STEP, H, FRONT, REST)
        d_outputs = tl.load(_rows(d_out, query, STEP, H, V, V))
        logits = dot(k_rest, tl.trans(q_rest), dot(k_front, tl.trans(q_front))) * SCALE
        visible = _visible(columns, tl.load(starts + columns), first + tl.arange(0, OWN)[:, None], CAUSAL)
        weights = tl.where(visible, tl.exp(logits - tl.load(_of_head(log_total, T) + columns)), 0.0)
        d_values = dot(weights.to(values.dtype), d_outputs, d_values)
        d_weights = dot(values, tl.trans(d_outputs)) - tl.load(_of_head(mean_d_weight, T) + columns)
        d_logits = (weights * d_weights).to(values.dtype)
        d_front, d_rest = dot(d_logits, q_front, d_front), dot(d_logits, q_rest, d_rest)
    _store_parts(d_k, first, d_front * SCALE, d_rest * SCALE, OWN, H, FRONT, REST)
    tl.store(_rows(d_v, first, OWN, H, V, V), d_values)


@triton.jit
def _visible(query: tl.tensor, start: tl.tensor, key: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    return (start <= key) & (key <= query) if CAUSAL else start <= key


@triton.jit
def _of_head(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return x + tl.program_id(1).to(tl.int64) * T


@triton.jit
def _rows(
    x: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TAKEN: tl.constexpr
) -> tl.tensor:
    """Pointers to TAKEN channels of this program's head, in an array of [tokens, H, WIDTH]."""
    return x + (tl.cast(first, tl.int64) * H + tl.program_id(1)) * WIDTH + tile(ROWS, TAKEN, H * WIDTH)


@triton.jit
def _load_parts(
    x: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr, FRONT: tl.constexpr, REST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    front = tl.load(_rows(x, first, ROWS, H, FRONT + REST, FRONT))
    return front, tl.load(_rows(x + FRONT, first, ROWS, H, FRONT + REST, REST))


@triton.jit
def _store_parts(
    x: tl.tensor, first: tl.tensor, front: tl.tensor, rest: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr,
    FRONT: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(_rows(x, first, ROWS, H, FRONT + REST, FRONT), front)
    tl.store(_rows(x + FRONT, first, ROWS, H, FRONT + REST, REST), rest)
