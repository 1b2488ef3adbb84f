"""Block attention residuals: a layer reads a softmax mixture of block sums, not their plain sum."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from k3jax.config import ModelConfig
from k3jax.model.basics import inverse_rms
from k3jax.weights import vector
from pallas_kernels.platform import target_platform


class Stream(NamedTuple):
    """What passes from layer to layer.

    `blocks` has room for every block from the start. Each slot is written once, and read only after.
    """

    blocks: Float[Array, "S B T D"]
    partial: Float[Array, "B T D"]  # the running sum of the current block

    @classmethod
    def of(cls, embedded: Float[Array, "B T D"], blocks: int) -> "Stream":
        return cls(jnp.stack([embedded] * blocks), embedded)

    def add(self, update: Float[Array, "B T D"]) -> "Stream":
        return Stream(self.blocks, self.partial + update)

    def close_block(self, slot: Int[Array, ""], when: Bool[Array, ""]) -> "Stream":
        stores = when & (jnp.arange(len(self.blocks)) == slot)[:, None, None, None]
        return Stream(jnp.where(stores, self.partial, self.blocks), jnp.where(when, 0, self.partial))


class Mix(nnx.Module):
    def __init__(self, width: int) -> None:
        self.query = vector(0, width)
        self.gain = vector(1, width)

    def __call__(self, stream: Stream, finished: Int[Array, ""] | int) -> Float[Array, "B T D"]:
        """Mixes the first `finished` blocks and the running sum."""
        return self.weigh(stream, finished)[0]

    @jax.named_scope("mix")
    def weigh(
        self, stream: Stream, finished: Int[Array, ""] | int
    ) -> tuple[Float[Array, "B T D"], list[Float[Array, "_ B T 1"]]]:
        """The mixture, and in some pieces the weights of all blocks and of the running sum."""
        query = self.query[...] * self.gain[...]

        def score(sources: Array, exists: Array) -> Array:
            return jnp.where(exists[:, None, None], jnp.sum(sources * query, axis=-1) * inverse_rms(sources), -jnp.inf)

        # A CPU does not fuse reductions over so short an axis. A GPU compiles block after block slowly.
        pieces = len(stream.blocks) if target_platform() == "cpu" else 1
        sources = [*jnp.split(stream.blocks, pieces), stream.partial[None]]
        exist = [*jnp.split(jnp.arange(len(stream.blocks)) < finished, pieces), jnp.ones(1, bool)]
        scores = list(map(score, sources, exist))
        highest = lax.stop_gradient(functools.reduce(jnp.maximum, [x.max(axis=0) for x in scores]))
        shares = [jnp.exp(x - highest)[..., None] for x in scores]
        total = sum(share.sum(axis=0) for share in shares)
        weights = [share / total for share in shares]
        mixed = sum(jnp.sum(weight * source, axis=0) for weight, source in zip(weights, sources, strict=True))
        return jnp.astype(mixed, stream.partial.dtype), weights


class Sum(nnx.Module):
    """Plain residuals, for ablations."""

    def __call__(self, stream: Stream, finished: Int[Array, ""] | int) -> Float[Array, "B T D"]:
        exists = (jnp.arange(len(stream.blocks)) < finished)[:, None, None, None]
        return (jnp.sum(stream.blocks, axis=0, where=exists) + stream.partial).astype(stream.partial.dtype)


def make_mix(config: ModelConfig) -> Mix | Sum:
    return Mix(config.width) if config.residuals == "attention" else Sum()
