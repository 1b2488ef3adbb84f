"""The mesh, and the one table that maps logical axes onto it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from k3jax.weights import Weight

Axes = tuple[str, ...]

# From the slowest links to the fastest. The same devices can split a row and the experts: `both` does.
MESH_AXES = ("replica", "fsdp", "context", "expert", "both")
CONTEXT, EXPERT = ("context", "both"), ("expert", "both")
ROWS, WEIGHTS = ("replica", "fsdp", "expert"), MESH_AXES[1:]
BATCH_SPEC = PartitionSpec(None, ROWS, CONTEXT)  # [micro-batches, context groups, tokens]

# A logical axis takes those of its mesh axes that are still free, as far as they divide it.
RULES: dict[str, Axes] = {
    "experts": EXPERT,
    "width": WEIGHTS,
    "rank": WEIGHTS,
    "expert_width": WEIGHTS,
    "latent": (),
    "heads": (),
    "vocab": (),
    "taps": (),
    "rows": (),
    "columns": (),
    "inputs": (),
    "channels": (),
}


class Degrees(NamedTuple):
    """A mesh as users give it. It has replica x fsdp x lcm(context, expert) devices."""

    replica: int = 1
    fsdp: int = 1
    context: int = 1
    expert: int = 1

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of `MESH_AXES`."""
        both = math.gcd(self.context, self.expert)
        return self.replica, self.fsdp, self.context // both, self.expert // both, both

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)

    def size(self, axes: Axes) -> int:
        return _size(self, axes)

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self._asdict().items() if size > 1) or "one device"


@functools.cache
def _size(degrees: Degrees, axes: Axes) -> int:
    return math.prod(size for axis, size in zip(MESH_AXES, degrees.sizes, strict=True) if axis in axes)


def make_mesh(degrees: Degrees, devices: Sequence[jax.Device]) -> Mesh:
    """Neighbours in `devices` become neighbours along the last axes."""
    return Mesh(np.reshape(np.array(devices), degrees.sizes), MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def order_devices(devices: Sequence[jax.Device], degrees: Degrees) -> list[jax.Device]:
    """Host by host, or on TPUs slice by slice and along the torus. All of a run's meshes share one order."""
    if devices[0].platform != "tpu":
        return sorted(devices, key=lambda device: (device.process_index, device.id))
    slices = count_slices(devices)
    shape = (degrees.replica // slices, *degrees.sizes[1:])
    if slices == 1:
        return list(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True).flat)
    across = (slices, *[1] * len(WEIGHTS))
    return list(mesh_utils.create_hybrid_device_mesh(shape, across, devices, allow_split_physical_axes=True).flat)


def count_slices(devices: Sequence[jax.Device]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def split_axes(weight: Weight, sizes: tuple[int, ...]) -> dict[str, Axes]:
    """The mesh axes that split each of the weight's logical axes, on a mesh of these `sizes`."""
    return _split_axes(weight.axes, weight.sizes, sizes)


@functools.cache
def _split_axes(names: Axes, lengths: tuple[int, ...], sizes: tuple[int, ...]) -> dict[str, Axes]:
    free, split = {axis: size for axis, size in zip(MESH_AXES, sizes, strict=True) if size > 1}, {}
    for name, length in zip(names, lengths, strict=True):
        wanted = [axis for axis in RULES[name] if axis in free]
        subsets = (axes for count in range(len(wanted) + 1) for axes in itertools.combinations(wanted, count))
        ways = {math.prod(free[axis] for axis in axes): axes for axes in subsets}
        split[name] = ways[max(parts for parts in ways if length % parts == 0)]
        free = {axis: size for axis, size in free.items() if axis not in split[name]}
    return split


def partition_spec(variable: nnx.Variable, sizes: tuple[int, ...]) -> PartitionSpec:
    split = [axes or None for axes in split_axes(variable, sizes).values()] if isinstance(variable, Weight) else []
    return PartitionSpec(*[None] * (variable.ndim - len(split)), *split)


def axes_of(entry: str | Axes | None) -> Axes:
    """An entry of a PartitionSpec, as a tuple."""
    return (entry,) if isinstance(entry, str) else entry or ()


def copying_axes(spec: PartitionSpec) -> Axes:
    """Along these, devices hold the same part of an array."""
    used = {axis for entry in spec for axis in axes_of(entry)}
    return tuple(axis for axis in MESH_AXES if axis not in used)


def shards(axes: Axes) -> int:
    """How many devices lie along `axes` inside the step's `shard_map`. Outside it, a model runs alone."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in axes if axis in mesh.manual_axes)
