"""A model's weights as generation holds them: split over its mesh, in the compute type, and each layer's apart.

Training stacks its layers. To slice one out for every token would copy it whole, with all its unused experts.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3jax.config import ModelConfig
from k3jax.generation.sharding import weight_specs
from k3jax.model.blueprint import Arrays, Blueprint
from k3jax.model.decoder import Model
from k3jax.model.layer import Layer
from k3jax.model.stacking import lay_out
from k3jax.parallel.room import shard_bytes
from k3jax.weights import Role, Weight


class Parts(NamedTuple):
    model: Model  # with everything but the layers
    layers: list[Layer]
    fingerprint: str  # the same on any mesh


def wanted_arrays(blueprint: Blueprint, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    shapes = {name: jax.ShapeDtypeStruct(v.shape, v.dtype) for name, v in blueprint.variables.items()}
    specs = weight_specs(blueprint.assemble(shapes), mesh)
    return {
        name: jax.ShapeDtypeStruct(v.shape, _held_type(v, blueprint.dtype), sharding=NamedSharding(mesh, spec))
        for (name, v), spec in zip(blueprint.variables.items(), specs, strict=True)
    }


def largest_first(wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.ShapeDtypeStruct]:
    """The order to read in: a run's arrays arrive in float32, for which there is most room at first."""
    return dict(sorted(wanted.items(), key=lambda pair: -shard_bytes(pair[1])))


def loading_peak(wanted: Mapping[str, jax.ShapeDtypeStruct]) -> int:
    """A device's bytes while an array is there in float32 as well, or while the largest is taken apart."""
    arrays = largest_first(wanted).values()
    sizes = list(map(shard_bytes, arrays))
    arriving = (shard_bytes(array.update(dtype=jnp.float32)) for array in arrays)
    return max(sum(sizes) + sizes[0], *map(sum, zip(itertools.accumulate(sizes), arriving, strict=True)))


def take_apart(blueprint: Blueprint, arrays: Arrays, mesh: Mesh) -> Parts:
    """Empties `arrays` as it goes, so that only one of them is ever held twice."""
    layout, config = lay_out(blueprint.config), blueprint.config
    pieces: dict[str, list[Array]] = {}
    sums = []
    for name, wanted in wanted_arrays(blueprint, mesh).items():
        array = jax.device_put(arrays.pop(name), wanted.sharding)
        leading = array.shape[:2] if name.startswith("stacks.") else ()
        sharding = NamedSharding(mesh, PartitionSpec(*wanted.sharding.spec[len(leading) :]))
        pieces[name] = [_take(array, np.array(i, np.int32), wanted.dtype, sharding) for i in np.ndindex(leading)]
        sums += jax.block_until_ready([_checksum(piece) for piece in pieces[name]])

    model = blueprint.assemble({name: None if name.startswith("stacks.") else own[0] for name, own in pieces.items()})
    stacks = blueprint.assemble({name: name for name in pieces}).stacks
    layers = {
        int(number): jax.tree.map(lambda name, index=index: pieces[name][index], stack)
        for place, stack in zip(layout, stacks, strict=True)
        for index, number in enumerate(np.ravel(place.layers))
    }
    return Parts(model, [layers[number] for number in range(config.layers)], _fingerprint(config, sums))


def _held_type(variable: nnx.Variable, dtype: str) -> Any:
    """Only what the model would round anyway is held in the compute type."""
    rounded = isinstance(variable, Weight) and variable.role not in (Role.VECTOR, Role.ROUTER)
    return jnp.dtype(dtype if rounded and "taps" not in variable.axes else "float32")


@functools.partial(jax.jit, static_argnames=("dtype", "sharding"))
def _take(array: Array, index: Array, dtype: Any, sharding: NamedSharding) -> Array:
    """A copy, even for an empty index."""
    return lax.with_sharding_constraint(array[tuple(index)].astype(dtype), sharding)


@jax.jit
def _checksum(array: Array) -> Array:
    """A sum of integers does not depend on how it is split."""
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.itemsize}").astype(jnp.uint32)
    for axis in range(array.ndim):
        bits = (bits + lax.broadcasted_iota(jnp.uint32, array.shape, axis)) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.sum()


def _fingerprint(config: ModelConfig, sums: list[Array]) -> str:
    """Of the weights, and of the settings that their shapes do not show."""
    settings = dataclasses.replace(config, init_std=1, vision=None)
    return xxhash.xxh64_hexdigest(repr((dataclasses.astuple(settings), [int(x) for x in sums])).encode())
