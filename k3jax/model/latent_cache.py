"""Attention to the latents that MLA has cached. It visits the filled blocks only, whatever the cache's capacity."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from k3jax.model.chunk import Chunk
from pallas_kernels.attention.passes import Passes
from pallas_kernels.attention.xla import MASKED
from pallas_kernels.platform import target_platform
from pallas_kernels.products import product

CAPACITY_MULTIPLE = 1024
Cache = Float[Array, "texts capacity R"]
Partial = tuple[Array, Array]  # an output over some keys, and the log of their sum of exponentials


def append(cache: Cache, chunk: Chunk, latents: Float[Array, "B T R"]) -> Cache:
    places = jnp.where(chunk.real, chunk.positions, cache.shape[1])
    return cache.at[chunk.texts[:, None], places].set(latents, mode="drop")


def attend_in_latent_space(
    q: Float[Array, "B T H R"], cache: Cache, chunk: Chunk, scale: float
) -> Float[Array, "B T H R"]:
    """For few tokens: the latents serve all heads as both keys and values. The cache includes the chunk."""
    large, small = (1024, 256) if target_platform() == "cpu" else (16_384, CAPACITY_MULTIPLE)
    queries, positions = lax.collapse(q, 1, 3), jnp.repeat(chunk.positions, q.shape[2], axis=1)

    def add_block(size: int, number: Array, so_far: Partial) -> Partial:
        latents = chunk.take(lax.dynamic_slice_in_dim(cache, number * size, size, axis=1))
        visible = number * size + jnp.arange(size) <= positions[..., None]
        logits = jnp.where(visible, product("bqr,bkr->bqk", queries, latents, q.dtype) * scale, MASKED)
        largest = logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - largest)
        total = weights.sum(axis=-1, keepdims=True)
        out = product("bqk,bkr->bqr", weights, latents, q.dtype) / total
        return _merge(so_far, (out, (largest + jnp.log(total))[..., 0]))

    filled, done = jnp.max(chunk.positions + 1, where=chunk.real, initial=0), jnp.int32(0)
    so_far = jnp.zeros(queries.shape, jnp.float32), jnp.full(positions.shape, MASKED, jnp.float32)
    if q.shape[1] == 1 and cache.shape[1] > large:  # one token is so little work that the turns of the loop count
        so_far = lax.fori_loop(0, filled // large, functools.partial(add_block, large), so_far)
        done = filled // large * large
    return lax.fori_loop(done // small, -(-filled // small), functools.partial(add_block, small), so_far)[0].reshape(
        q.shape
    )


def attend_expanded(
    passes: Passes,
    expand: Callable[[Array], tuple[Array, Array]],
    q: Float[Array, "B T H K"],
    latents: Float[Array, "B T R"],
    cache: Cache,
    chunk: Chunk,
) -> Float[Array, "B T H V"]:
    """For many tokens, which repay expanding the latents into keys and values. It uses training's kernels."""
    size = q.shape[1]

    def attend_row(row: tuple[Array, Array, Array, Array]) -> Array:
        queries, own, text, length = row

        def attend(latents: Array, start: Array | int, causal: bool) -> Partial:
            out, _, log_total = passes.forward(queries, *expand(latents), jnp.full(size, start), causal=causal)
            return out, log_total

        def add_block(number: Array, so_far: Partial) -> Partial:
            # Blocks count back from the chunk, as the kernels can hide a block's first keys but not its last.
            first = length - (number + 1) * size
            block = cache[text, jnp.maximum(first + jnp.arange(size), 0)]
            return _merge(so_far, attend(block, jnp.maximum(-first, 0), causal=False))

        return lax.fori_loop(0, -(-length // size), add_block, attend(own, 0, causal=True))[0]

    return lax.map(attend_row, (q, latents, chunk.texts, jnp.where(chunk.real[:, 0], chunk.lengths, 0)))


def _merge(old: Partial, new: Partial) -> Partial:
    """By a sigmoid, so that a block which a row does not see changes no bit of its output."""
    return old[0] + (new[0] - old[0]) * lax.logistic(new[1] - old[1])[..., None], jnp.logaddexp(old[1], new[1])
