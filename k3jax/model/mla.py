"""Gated multi-head latent attention, without positional encoding."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from k3jax.config import Compute, ModelConfig
from k3jax.model.basics import RMSNorm, project
from k3jax.model.chunk import Chunk
from k3jax.model.latent_cache import Cache, append, attend_expanded, attend_in_latent_space
from k3jax.parallel.context_mla import MAX_BLOCK, attend_to_latents, swap_halves
from k3jax.parallel.mesh import CONTEXT, shards
from k3jax.weights import Initializer, Role, Weight
from pallas_kernels.attention import causal_attention
from pallas_kernels.attention.passes import BACKENDS, Passes
from pallas_kernels.products import product

LATENT_NORM_EPSILON = 1e-6
EXPAND_FROM = 256  # tokens of a chunk. At K3's widths, both ways to attend take the same operations at 171


class MLA(nnx.Module):
    def __init__(self, config: ModelConfig, init: Initializer) -> None:
        width, heads, rank = config.width, config.heads, config.key_value_rank
        key_width = config.content_key_width + config.shared_key_width
        self.query_down = init.normal(Role.MATRIX, width=width, channels=config.query_rank)
        self.query_norm = RMSNorm(config.query_rank, LATENT_NORM_EPSILON)
        self.query_up = init.normal(Role.HEADS, rank=config.query_rank, heads=heads, channels=key_width)
        self.latent_down = init.normal(Role.MATRIX, width=width, channels=rank + config.shared_key_width)
        self.latent_norm = RMSNorm(rank, LATENT_NORM_EPSILON)
        self.key_up = init.normal(Role.HEADS, rank=rank, heads=heads, channels=config.content_key_width)
        self.value_up = init.normal(Role.HEADS, rank=rank, heads=heads, channels=config.value_width)
        self.gate = init.normal(Role.MATRIX, width=width, channels=heads * config.value_width)
        self.out = init.normal(Role.MATRIX, inputs=heads * config.value_width, width=width)

    def __call__(
        self, x: Float[Array, "B T D"], starts: Int[Array, "B T"], compute: Compute
    ) -> tuple[Float[Array, "B T D"], Float[Array, "B T H"]]:
        """The output, and each query's largest logit."""
        query_latents, latents = self._compress(x)
        with jax.named_scope("attention_core"):
            out, largest = self._attend(query_latents, latents, starts, compute)
        return self._output(x, out), largest

    def resume(
        self, x: Float[Array, "B T D"], memory: Cache, chunk: Chunk, compute: Compute
    ) -> tuple[Float[Array, "B T D"], Cache]:
        """The output for tokens that follow those in `memory`, and the cache with their latents too."""
        query_latents, latents = self._compress(x)
        q, cache = project(query_latents, self.query_up), append(memory, chunk, latents)
        if x.shape[1] >= EXPAND_FROM:
            passes = Passes(self._backend(x.dtype, compute), compute.interpret)
            expand = functools.partial(_expand, (self.key_up, self.value_up))
            return self._output(x, attend_expanded(passes, expand, q, latents, cache, chunk)), cache
        # q . (W c) = (W^T q) . c, and a mean of the values W c is W times the mean of c.
        rank, _, content_width = self.key_up.shape
        content, shared = jnp.split(q, [content_width], axis=-1)
        queries = jnp.concatenate([_by_head("hmk,rhk->hmr", content, self.key_up), shared], axis=-1)
        means = attend_in_latent_space(queries, cache, chunk, q.shape[-1] ** -0.5)[..., :rank].astype(x.dtype)
        return self._output(x, _by_head("hmr,rhv->hmv", means, self.value_up)), cache

    def _compress(self, x: Array) -> tuple[Array, Array]:
        """The latents of the queries, and those of the keys and values."""
        query_latents = self.query_norm(project(x, self.query_down))
        content, shared_key = jnp.split(project(x, self.latent_down), [self.key_up.shape[0]], axis=-1)
        return query_latents, jnp.concatenate([self.latent_norm(content), shared_key], axis=-1)

    def _output(self, x: Array, out: Array) -> Array:
        gate = jax.nn.sigmoid(project(x, self.gate, jnp.float32))
        return project((out.reshape(gate.shape) * gate).astype(x.dtype), self.out)

    def _backend(self, dtype: jnp.dtype, compute: Compute) -> str:
        widths = self.query_up.shape[-1], self.value_up.shape[-1]
        return BACKENDS.choose(compute.attention_backend, dtype, widths, compute.interpret)

    def _attend(self, query_latents: Array, latents: Array, starts: Array, compute: Compute) -> tuple[Array, Array]:
        weights, backend = (self.key_up, self.value_up), self._backend(latents.dtype, compute)
        # That kernel's backward pass visits other documents too, so long rows reach it in blocks.
        needs_blocks = backend == "mosaic_gpu" and len(starts) == 1 and starts.size > MAX_BLOCK
        if shards(CONTEXT) == 1 and not needs_blocks:
            q = project(query_latents, self.query_up)
            return causal_attention(q, *_expand(weights, latents), starts, backend, compute.interpret)
        q = project(swap_halves(query_latents.squeeze(0)), self.query_up)
        out, largest = attend_to_latents(Passes(backend, compute.interpret), _expand, weights, q, latents[0], starts[0])
        return out[None], largest[None]


def _expand(weights: tuple[Weight, Weight], latents: Array) -> tuple[Array, Array]:
    """Every head's keys and values."""
    key_up, value_up = weights
    content, shared_key = jnp.split(latents, [key_up.shape[0]], axis=-1)
    shared_keys = jnp.repeat(shared_key[..., None, :], key_up.shape[1], axis=-2)
    return jnp.concatenate([project(content, key_up), shared_keys], axis=-1), project(content, value_up)


def _by_head(subscripts: str, x: Float[Array, "B T H N"], weight: Weight) -> Float[Array, "B T H N2"]:
    out = product(subscripts, x.reshape(-1, *x.shape[2:]).swapaxes(0, 1), weight[...], x.dtype, x.dtype)
    return out.swapaxes(0, 1).reshape(*x.shape[:3], -1)
