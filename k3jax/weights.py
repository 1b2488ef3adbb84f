"""Weights that declare what they are. The optimiser and the mesh go by this, never by name or rank."""

import enum
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

MAX_WEIGHTS = 64  # from one initialiser


class Role(enum.Enum):
    MATRIX = "[in, out], orthogonalised whole"
    ROUTER = "a MATRIX that is always used in float32"
    HEADS = "[in, heads, out], orthogonalised a head at a time"
    EXPERTS = "[experts, in, out], orthogonalised an expert at a time"
    TABLE = "a matrix for AdamW, with weight decay"
    VECTOR = "for AdamW, without weight decay, and always used in float32"


class Axes(TypedDict, total=False):
    """The logical axes that a weight can have, with their sizes."""

    width: int
    rank: int  # a narrow latent that a projection reads
    latent: int  # the routed experts' input and output
    experts: int
    expert_width: int
    heads: int
    vocab: int
    taps: int
    rows: int  # of the vision tower's table of positions
    columns: int
    inputs: int  # any other axis that a projection reads
    channels: int  # anything else


class Weight(nnx.Param):
    """A trained float32 array. Stacked layers put more axes before `axes`."""

    role: Role
    axes: tuple[str, ...]
    sizes: tuple[int, ...]  # of those axes, also where a device holds only a shard


class RouterBias(nnx.Variable):
    """Set by Quantile Balancing alone: it has no gradient, decay or optimiser state."""


class Initializer:
    def __init__(self, key: Array, std: float) -> None:
        # One split compiles much faster than a fold for each weight.
        self.keys, self.std = iter(jax.random.split(key, MAX_WEIGHTS)), std

    def normal(self, role: Role, **axes: Unpack[Axes]) -> Weight:
        return _declare(self.std * jax.random.normal(next(self.keys), _shape(axes)), role, axes)

    def uniform(self, role: Role, low: float, high: float, **axes: Unpack[Axes]) -> Weight:
        values = jax.random.uniform(next(self.keys), _shape(axes), minval=low, maxval=high)
        return _declare(values, role, axes)


def vector(value: float, size: int) -> Weight:
    return _declare(jnp.full(size, value, jnp.float32), Role.VECTOR, {"channels": size})


def _declare(values: Array, role: Role, axes: Axes) -> Weight:
    return Weight(values, role=role, axes=tuple(axes), sizes=values.shape)


def _shape(axes: Axes) -> tuple[int, ...]:
    return tuple(axes.values())  # type: ignore[arg-type]
