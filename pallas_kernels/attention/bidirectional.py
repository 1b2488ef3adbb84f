"""Attention in both directions within each document, from the causal kernels.

A causal pass over the sequence looks back, and one over its mirror image looks ahead. Both count a
token's own key, so it is taken out once. That is at most half of the sum, and costs at most a bit.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.attention.passes import BACKENDS as CAUSAL
from pallas_kernels.attention.passes import Passes
from pallas_kernels.backends import Backends
from pallas_kernels.documents import document_starts

# Not `mosaic_gpu`, whose backward pass visits the blocks of other documents.
BACKENDS = Backends("bidirectional attention", **{name: CAUSAL.needs[name] for name in ("triton", "splash", "xla")})


@functools.partial(jax.jit, static_argnames=("backend", "interpret"))
def bidirectional_attention(
    q: Float[Array, "T H K"],
    k: Float[Array, "T H K"],
    v: Float[Array, "T H V"],
    segment_ids: Int[Array, " T"],
    backend: str | None = None,
    interpret: Any = False,
) -> Float[Array, "T H V"]:
    """softmax(q k^T / sqrt(K)) v over the whole of each token's own document, in float32."""
    passes = Passes(BACKENDS.choose(backend, v.dtype, (q.shape[-1], v.shape[-1]), interpret), interpret)
    starts = document_starts(jnp.stack([segment_ids, segment_ids[::-1]]))
    return _attend(passes, q.astype(v.dtype), k.astype(v.dtype), v, jnp.concatenate([starts[0], starts[1] + len(q)]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(passes: Passes, q: Array, k: Array, v: Array, starts: Array) -> Array:
    return _forward(passes, q, k, v, starts)[0]


def _forward(passes: Passes, q: Array, k: Array, v: Array, starts: Array) -> tuple[Array, Any]:
    outs, _, log_totals = passes.forward(_mirror(q), _mirror(k), _mirror(v), starts, causal=True)
    (back, ahead), logs = _halves(outs), jnp.stack([*_halves(log_totals), _own_logits(q, k)])
    weights = jnp.exp(logs - logs.max(axis=0))[..., None]
    total = weights[0] + weights[1] - weights[2]
    out = (weights[0] * back + weights[1] * ahead - weights[2] * v) / total
    return out, (q, k, v, starts, out, logs.max(axis=0) + jnp.log(total[..., 0]))


def _backward(passes: Passes, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, starts, out, log_total = saved
    twice = passes.backward(
        _mirror(q), _mirror(k), _mirror(v), starts, _mirror(out), _mirror(log_total), _mirror(d_out), causal=True
    )
    own_weight = jnp.exp(_own_logits(q, k) - log_total)[..., None]
    d_logit = own_weight * jnp.sum(d_out * (v - out), axis=-1, keepdims=True) * q.shape[-1] ** -0.5
    own = d_logit * k, d_logit * q, own_weight * d_out
    sums = (sum(_halves(both), -once) for both, once in zip(twice, own, strict=True))
    return *(x.astype(v.dtype) for x in sums), None


_attend.defvjp(_forward, _backward)


def _own_logits(q: Array, k: Array) -> Array:
    return jnp.sum(q.astype(jnp.float32) * k, axis=-1) * q.shape[-1] ** -0.5


def _mirror(x: Array) -> Array:
    """The sequence, followed by itself backwards."""
    return jnp.concatenate([x, x[::-1]])


def _halves(mirrored: Array) -> tuple[Array, Array]:
    there, back = jnp.split(mirrored, 2)
    return there, back[::-1]
