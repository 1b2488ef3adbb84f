"""A decode state's arrays on the devices, where programs update them in place."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from k3jax.generation.programs import BY_HEAD, BY_TEXT, Programs, Setting
from k3jax.generation.sharding import GROUPS
from k3jax.generation.state import CACHE, LOGITS, State, to_host
from k3jax.model.chunk import Chunk
from k3jax.model.kda import KDAMemory
from k3jax.model.latent_cache import CAPACITY_MULTIPLE
from k3jax.parallel.room import check_room, shard_bytes
from pallas_kernels.convolution import TAPS

Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Memories:
    """Empty, or a copy of a state's. Each group of devices holds the same number of texts, in order."""

    def __init__(self, programs: Programs, shapes: Shapes, state: State | None) -> None:
        arrays = {name: _place(name, shape, state) for name, shape in shapes.items()}
        self._programs, self.logits = programs, arrays[LOGITS]
        self.layers: list[Any] = [
            arrays[f"{i}{CACHE}"] if f"{i}{CACHE}" in arrays else KDAMemory(arrays[f"{i}.state"], arrays[f"{i}.tails"])
            for i in range(len(programs.layers))
        ]

    def read(self, tokens: Array | np.ndarray, features: np.ndarray | None, chunk: Chunk) -> None:
        """It returns while the devices are still at work."""
        stream, chunk = self._programs.embed(tokens, features, chunk)
        for number, layer in enumerate(self._programs.layers):
            stream, self.layers[number] = layer(stream, self.layers[number], chunk)
        self.logits = self._programs.head(stream, self.logits, chunk)

    @property
    def arrays(self) -> dict[str, Array]:
        arrays = {LOGITS: self.logits}
        for i, memory in enumerate(self.layers):
            is_kda = isinstance(memory, KDAMemory)
            arrays |= {f"{i}.state": memory.state, f"{i}.tails": memory.tails} if is_kda else {f"{i}{CACHE}": memory}
        return arrays


def memory_shapes(setting: Setting, texts: int, capacity: int, held: int = 0) -> Shapes:
    """Refuses what a device could not hold beside `held` bytes."""
    config, compute, mesh = setting
    rows = -(-texts // mesh.shape[GROUPS]) * mesh.shape[GROUPS]
    heads, width, latent = config.heads, config.kda_head_width, config.key_value_rank + config.shared_key_width

    def array(spec: PartitionSpec, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), jnp.dtype(dtype), sharding=jax.NamedSharding(mesh, spec))

    shapes = {LOGITS: array(BY_TEXT, "float32", config.vocab_size)}
    for i in range(config.layers):
        if i in config.mla_layers:
            shapes[f"{i}{CACHE}"] = array(BY_TEXT, compute.dtype, capacity + -capacity % CAPACITY_MULTIPLE, latent)
        else:
            shapes[f"{i}.state"] = array(BY_HEAD, "float32", heads, width, width)
            shapes[f"{i}.tails"] = array(BY_HEAD, compute.dtype, heads, 3, TAPS - 1, width)

    what = f"with the weights and any given state, {texts:,} texts with a capacity of {capacity:,} tokens"
    needed = held + sum(map(shard_bytes, shapes.values()))
    check_room(needed, mesh.local_devices, what, "give fewer prompts, or a lower capacity")
    return shapes


def _place(name: str, wanted: jax.ShapeDtypeStruct, state: State | None) -> Array:
    if state is None:
        return jnp.zeros(wanted.shape, wanted.dtype, device=wanted.sharding)
    array = state.arrays[name]
    if isinstance(array, jax.Array) and array.shape == wanted.shape and array.sharding == wanted.sharding:
        return jnp.copy(array)
    array = to_host(array)

    def shard(index: Any) -> np.ndarray:
        """Cut or padded with zeros, to other rows and another capacity."""
        own, known = np.zeros(wanted.sharding.shard_shape(wanted.shape), wanted.dtype), array[index]
        where = tuple(map(slice, np.minimum(own.shape, known.shape)))
        own[where] = known[where]
        return own

    return jax.make_array_from_callback(wanted.shape, wanted.sharding, shard)
