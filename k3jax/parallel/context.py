"""A row cut into consecutive shards, one a device: what a shard needs to know of those before it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from k3jax.parallel.mesh import CONTEXT, shards
from pallas_kernels.documents import document_starts


def shard_offset(length: int) -> Int[Array, ""] | int:
    """Where in the row this shard of `length` tokens begins."""
    return lax.axis_index(CONTEXT) * length if shards(CONTEXT) > 1 else 0


def local_starts(segment_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """Where each token's document starts, counted from this shard's first token: negative in an earlier shard."""
    if shards(CONTEXT) == 1:
        return document_starts(segment_ids)
    length = segment_ids.shape[1]
    starts = document_starts(lax.all_gather(segment_ids, CONTEXT, axis=1, tiled=True))
    return lax.dynamic_slice_in_dim(starts, shard_offset(length), length, axis=1) - shard_offset(length)


def halo(x: Float[Array, "B T *rest"], tokens: int) -> Float[Array, "B tokens *rest"]:
    """The last `tokens` of the shard before, or zeros."""
    return shift(x[:, -tokens:], 1) if shards(CONTEXT) > 1 else jnp.zeros((len(x), tokens, *x.shape[2:]), x.dtype)


def shift(x: Array, distance: int) -> Array:
    """The `x` of the shard `distance` before this one, or zeros if there is none."""
    count = shards(CONTEXT)
    return lax.ppermute(x, CONTEXT, [(i, i + distance) for i in range(count) if 0 <= i + distance < count])
