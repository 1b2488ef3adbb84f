"""The mixture in plain XLA. It reads every block, and gives the unfinished ones no weight."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.norms import inverse_rms
from pallas_kernels.platform import target_platform


def mix(
    blocks: Float[Array, "S B T D"],
    partial: Float[Array, "B T D"],
    finished: Int[Array, ""] | int,
    query: Float[Array, " D"],
) -> Float[Array, "B T D"]:
    pieces = _weighted_pieces(blocks, partial, finished, query)
    return jnp.astype(sum(jnp.sum(weight * source, axis=0) for weight, source in pieces), partial.dtype)


def mixing_weights(
    blocks: Float[Array, "S B T D"],
    partial: Float[Array, "B T D"],
    finished: Int[Array, ""] | int,
    query: Float[Array, " D"],
) -> Float[Array, "S+1 B T"]:
    return jnp.concatenate([weight[..., 0] for weight, _ in _weighted_pieces(blocks, partial, finished, query)])


def _weighted_pieces(blocks: Array, partial: Array, finished: Array | int, query: Array) -> list[tuple[Array, Array]]:
    def score(sources: Array, exists: Array) -> Array:
        return jnp.where(exists[:, None, None], jnp.sum(sources * query, axis=-1) * inverse_rms(sources), -jnp.inf)

    # A CPU does not fuse reductions over so short an axis. A GPU compiles block after block slowly.
    pieces = len(blocks) if target_platform() == "cpu" else 1
    sources = [*jnp.split(blocks, pieces), partial[None]]
    exist = [*jnp.split(jnp.arange(len(blocks)) < finished, pieces), jnp.ones(1, bool)]
    scores = list(map(score, sources, exist))
    highest = lax.stop_gradient(functools.reduce(jnp.maximum, [x.max(axis=0) for x in scores]))
    shares = [jnp.exp(x - highest)[..., None] for x in scores]
    total = sum(share.sum(axis=0) for share in shares)
    return [(share / total, source) for share, source in zip(shares, sources, strict=True)]
