"""Blockwise attention in plain XLA, with a running softmax and a recomputing backward pass.

Each block of queries visits only the key blocks that it can see, so masked blocks cost nothing.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.platform import target_platform
from pallas_kernels.products import product

# Finite, so that a query with no key in some block gives no inf - inf.
MASKED = -1e30


def block_size(queries: int) -> int:
    """Larger blocks multiply faster, but more of them is masked."""
    return min(queries, 1024 if target_platform() != "cpu" else 512 if queries > 4096 else 256)


def forward(q: Array, k: Array, v: Array, starts: Array, causal: bool, _interpret: Any) -> list[Array]:
    size = block_size(len(q))
    q, k, v, starts = *(_to_blocks(x, size) for x in (q, k, v)), starts.reshape(-1, size)

    def attend_block(i: Array) -> tuple[Array, Array, Array]:
        queries, own_starts = q[i], starts[i]

        def add_keys(j: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, largest, total = running
            logits = _logits(queries, k[j], own_starts, i if causal else len(k), j)
            new_largest = jnp.maximum(largest, logits.max(axis=-1))
            weights = jnp.exp(logits - new_largest[..., None])
            rescale = jnp.exp(largest - new_largest)
            out = out * rescale[..., None] + product("hqk,hkd->hqd", weights, v[j], v.dtype)
            return out, new_largest, total * rescale + weights.sum(axis=-1)

        zeros = jnp.zeros(queries.shape[:2], jnp.float32)
        empty = jnp.zeros(v.shape[1:], jnp.float32), zeros + MASKED, zeros
        out, largest, total = lax.fori_loop(own_starts[0] // size, i + 1 if causal else len(k), add_keys, empty)
        return out / total[..., None], largest, largest + jnp.log(total)

    return [_from_blocks(x) for x in lax.map(attend_block, jnp.arange(len(q)))]


def backward(
    q: Array, k: Array, v: Array, starts: Array, out: Array, log_total: Array, d_out: Array, causal: bool, _: Any
) -> list[Array]:
    size, width = block_size(len(q)), q.shape[-1]
    q, k, v, out, log_total, d_out = (_to_blocks(x, size) for x in (q, k, v, out, log_total, d_out))
    starts = starts.reshape(-1, size)

    def visit_queries(d_keys_values: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        queries, own_starts, own_log_total, own_d_out = q[i], starts[i], log_total[i], d_out[i]
        mean_d_weight = jnp.sum(own_d_out * out[i], axis=-1, keepdims=True)
        # Key and value gradients are built transposed: a CPU is slow at transposing the big operand.
        queries_t, d_out_t = queries.mT, own_d_out.mT

        def visit_keys(j: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_queries, d_k, d_v = sums
            logits = _logits(queries, k[j], own_starts, i if causal else len(k), j)
            weights = jnp.exp(logits - own_log_total[..., None])
            d_weights = product("hqd,hkd->hqk", own_d_out, v[j], v.dtype)
            d_logits = weights * (d_weights - mean_d_weight) * width**-0.5
            return (
                d_queries + product("hqk,hkd->hqd", d_logits, k[j], k.dtype),
                _add_to_block(d_k, j, product("hdq,hqk->hdk", queries_t, d_logits, k.dtype)),
                _add_to_block(d_v, j, product("hdq,hqk->hdk", d_out_t, weights, v.dtype)),
            )

        sums = jnp.zeros(queries.shape, jnp.float32), *d_keys_values
        d_queries, d_k, d_v = lax.fori_loop(own_starts[0] // size, i + 1 if causal else len(k), visit_keys, sums)
        return (d_k, d_v), d_queries.astype(q.dtype)

    zeros = jnp.zeros(k.mT.shape, jnp.float32), jnp.zeros(v.mT.shape, jnp.float32)
    (d_k, d_v), d_q = lax.scan(visit_queries, zeros, jnp.arange(len(q)))
    return [_from_blocks(x) for x in (d_q, d_k.mT, d_v.mT)]


def _logits(queries: Array, keys: Array, starts: Array, query_block: Array | int, key_block: Array) -> Array:
    size, width = queries.shape[1:]
    query_position = query_block * size + jnp.arange(size)[:, None]
    key_position = key_block * size + jnp.arange(size)
    visible = (starts[:, None] <= key_position) & (key_position <= query_position)
    return jnp.where(visible, product("hqd,hkd->hqk", queries, keys, keys.dtype) * width**-0.5, MASKED)


def _to_blocks(x: Array, size: int) -> Array:
    """[T, H, ...] to [blocks, H, size, ...]."""
    return x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)


def _from_blocks(x: Array) -> Array:
    return lax.collapse(x.swapaxes(1, 2), 0, 2)


def _add_to_block(blocks: Array, index: Array, addend: Array) -> Array:
    return lax.dynamic_update_index_in_dim(blocks, blocks[index] + addend, index, 0)
