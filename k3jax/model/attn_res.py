"""Block attention residuals: a layer reads a softmax mixture of block sums, not their plain sum."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from k3jax.config import Compute, ModelConfig
from k3jax.model.basics import RMSNorm
from k3jax.weights import vector
from pallas_kernels.norms import EPSILON
from pallas_kernels.residuals import mixing_weights, read_residuals


class Stream(NamedTuple):
    """What passes from layer to layer.

    `blocks` has room for every block from the start. Each slot is written once, and read only after.
    """

    blocks: Float[Array, "S B T D"]
    partial: Float[Array, "B T D"]  # the running sum of the current block

    @classmethod
    def of(cls, embedded: Float[Array, "B T D"], blocks: int) -> "Stream":
        return cls(jnp.zeros((blocks, *embedded.shape), embedded.dtype), embedded)

    def add(self, update: Float[Array, "B T D"], anew: Bool[Array, ""] | bool = False) -> "Stream":
        return Stream(self.blocks, jnp.where(anew, 0, self.partial) + update)

    def store(self, slot: Int[Array, ""], when: Bool[Array, ""]) -> "Stream":
        """With the running sum also in that slot."""
        block = jnp.where(when, self.partial, _block(self.blocks, slot))
        blocks = lax.dynamic_update_index_in_dim(self.blocks, block, slot, 0, allow_negative_indices=False)
        return Stream(blocks, self.partial)


class Unrolled(Stream):
    """For layers whose numbers are constants. Where `when` is false XLA drops this form, but copies for the other."""

    def store(self, slot: Int[Array, ""], when: Bool[Array, ""]) -> Stream:
        stores = when & (jnp.arange(len(self.blocks)) == slot)[:, None, None, None]
        return Stream(jnp.where(stores, self.partial, self.blocks), self.partial)


class Replay(Stream):
    """A stream in the backward pass. All its blocks are already stored, so storing one only steers its gradient."""

    def store(self, slot: Int[Array, ""], when: Bool[Array, ""]) -> Stream:
        return _as_stored(Stream(*self), slot, when)


@jax.custom_vjp
def _as_stored(stream: Stream, _slot: Array, _when: Array) -> Stream:
    return stream


def _take_from_slot(saved: tuple[Array, Array], d: Stream) -> tuple[Stream, None, None]:
    """The slot can keep its gradient: no earlier layer reads it, and it began as a constant."""
    slot, when = saved
    return (
        Stream(d.blocks, (d.partial + jnp.where(when, _block(d.blocks, slot), 0)).astype(d.partial.dtype)),
        None,
        None,
    )


_as_stored.defvjp(lambda stream, slot, when: (stream, (slot, when)), _take_from_slot)


def _block(blocks: Array, slot: Array) -> Array:
    return lax.dynamic_index_in_dim(blocks, slot, keepdims=False, allow_negative_indices=False)


class Mix(nnx.Module):
    def __init__(self, width: int) -> None:
        self.query = vector(0, width)
        self.gain = vector(1, width)

    @jax.named_scope("mix")
    def __call__(
        self, norm: RMSNorm, stream: Stream, finished: Int[Array, ""] | int, compute: Compute
    ) -> tuple[Float[Array, "B T D"], Stream]:
        """The normalised mixture of the first `finished` blocks and the running sum, and the stream to go on with."""
        assert norm.epsilon == EPSILON, "the kernel's own"
        vectors = self.query[...] * self.gain[...], norm.gain[...]
        x, blocks, partial = read_residuals(*stream, finished, *vectors, compute.residuals_backend, compute.interpret)
        return x, Stream(blocks, partial)

    def weights(self, stream: Stream, finished: Int[Array, ""] | int) -> Float[Array, "S+1 B T"]:
        return mixing_weights(*stream, finished, self.query[...] * self.gain[...])


class Sum(nnx.Module):
    """Plain residuals, for ablations."""

    def __call__(
        self, norm: RMSNorm, stream: Stream, finished: Int[Array, ""] | int, _compute: Compute
    ) -> tuple[Float[Array, "B T D"], Stream]:
        exists = (jnp.arange(len(stream.blocks)) < finished)[:, None, None, None]
        return norm(
            (jnp.sum(stream.blocks, axis=0, where=exists) + stream.partial).astype(stream.partial.dtype)
        ), stream


def make_mix(config: ModelConfig) -> Mix | Sum:
    return Mix(config.width) if config.residuals == "attention" else Sum()
