"""The next few tokens of texts that the model has begun to read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int


class Chunk(NamedTuple):
    """A chunk's rows continue some of the texts that the layers' memories hold. Padding changes no memory."""

    texts: Int[Array, " B"]  # which; in order, and none twice
    lengths: Int[Array, " B"]  # of those texts so far
    real: Bool[Array, "B T"]  # padding comes last

    @property
    def counts(self) -> Int[Array, " B"]:
        return self.real.sum(axis=1)

    @property
    def positions(self) -> Int[Array, "B T"]:
        return self.lengths[:, None] + jnp.arange(self.real.shape[1])

    def take(self, memory: Array) -> Array:
        return memory if len(memory) == len(self.texts) else memory[self.texts]

    def put(self, memory: Array, rows: Array) -> Array:
        return rows if len(memory) == len(self.texts) else memory.at[self.texts].set(rows, unique_indices=True)
