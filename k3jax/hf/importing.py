"""From released tensors straight into sharded arrays. A host reads, and holds, only its own part."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import NamedSharding, PartitionSpec

from k3jax.hf.layout import Form, Placement, Region, Shape
from k3jax.hf.reading import Release, bands
from k3jax.model.blueprint import Arrays
from k3jax.parallel.hosts import on_all_hosts
from k3jax.parallel.mesh import Axes, axes_of

ALIGNMENT = 64  # a CPU device takes such a buffer as its own, without a copy


def import_arrays(release: Release, abstract: Mapping[str, ShapeDtypeStruct]) -> Arrays:
    """All hosts call it, and all fail if one does."""
    arrays = {}
    with ThreadPoolExecutor() as pool:
        for name, group in itertools.groupby(release.placements, lambda place: place.ours):
            if name in abstract:
                arrays[name] = _import(release, list(group), abstract[name], pool).block_until_ready()
    return arrays


def _import(release: Release, places: list[Placement], like: ShapeDtypeStruct, pool: ThreadPoolExecutor) -> Array:
    form = places[0].form
    if not (axes := _columns_across_hosts(form, like)):
        return on_all_hosts(lambda: _read_shards(release, places, form, like, pool))

    # Columns lie all over a file. So hosts read rows, and their devices trade those for columns.
    stacked, mesh, spec = len(places[0].where), like.sharding.mesh, _spec(like)
    height = form.height + -form.height % math.prod(mesh.shape[axis] for axis in axes)
    matrix, by_rows = (height, form.columns), PartitionSpec(*spec[:stacked], axes, None)
    staged = ShapeDtypeStruct((*like.shape[:stacked], *matrix), like.dtype, sharding=NamedSharding(mesh, by_rows))
    rows = on_all_hosts(lambda: _read_shards(release, places, Form(matrix, form.released, 1), staged, pool))
    return _trade(form, axes, staged.sharding, like.sharding)(rows)


@functools.cache
def _trade(form: Form, axes: Axes, before: NamedSharding, after: NamedSharding) -> jax.stages.Wrapped:
    def trade(rows: Array) -> Array:
        return form.arrange(lax.all_to_all(rows, axes, rows.ndim - 1, rows.ndim - 2, tiled=True))

    traded = jax.shard_map(trade, mesh=after.mesh, in_specs=before.spec, out_specs=after.spec)
    return jax.jit(traded, out_shardings=after)


def _columns_across_hosts(form: Form, like: ShapeDtypeStruct) -> Axes:
    """The mesh axes that split the columns, if no host has them all and the rows are not split as well."""
    if form.column_axis is None or like.sharding.is_fully_addressable:
        return ()
    axis = like.ndim - len(form.ours) + form.column_axis
    starts: dict[int, set[int | None]] = {}
    for device, region in like.sharding.devices_indices_map(like.shape).items():
        starts.setdefault(device.process_index, set()).add(region[axis].start)
    shard = like.sharding.shard_shape(like.shape)
    splits_rows = math.prod(shard[-len(form.ours) :]) // shard[axis] < form.rows.size
    hosts_have_all = all(len(own) * shard[axis] == form.columns for own in starts.values())
    return () if splits_rows or hosts_have_all else axes_of(_spec(like)[axis])


def _read_shards(
    release: Release, places: Sequence[Placement], form: Form, like: ShapeDtypeStruct, pool: ThreadPoolExecutor
) -> Array:
    """Reads each needed band of rows once, for all of this host's devices. Rows past the last stay zero."""
    regions = {
        device: tuple(range(size)[part] for size, part in zip(like.shape, region, strict=True))
        for device, region in like.sharding.addressable_devices_indices_map(like.shape).items()
    }
    shards = {region: _zeros(tuple(map(len, region)), like.dtype) for region in set(regions.values())}
    stacked = like.ndim - len(form.ours)
    located = {region: form.locate(_slices(region[stacked:])) for region in shards}

    def fill(place: Placement, band: range, holders: list[tuple[range, ...]]) -> None:
        values = release.read(place.released, band, form.columns)
        for region in holders:
            rows, columns = located[region]
            within = tuple(index - span.start for index, span in zip(place.where, region, strict=False))
            wanted = (band.start <= rows) & (rows < band.stop)
            form.by_rows(shards[region][within])[wanted] = values[rows[wanted] - band.start, columns]

    spans = {region: range(rows.min(), min(rows.max() + 1, form.height)) for region, (rows, _) in located.items()}
    tasks = []
    for place in places:
        holders = [region for region in shards if all(map(range.__contains__, region, place.where))]
        for span in {spans[region] for region in holders}:
            sharing = [region for region in holders if spans[region] == span]
            tasks += [(place, band, sharing) for band in bands(form, span)]
    list(pool.map(lambda task: fill(*task), tasks))
    on_devices = [jax.device_put(shards[region], device, may_alias=True) for device, region in regions.items()]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, on_devices, dtype=like.dtype)


def _spec(like: ShapeDtypeStruct) -> tuple[str | Axes | None, ...]:
    return (*like.sharding.spec, *[None] * (like.ndim - len(like.sharding.spec)))


def _slices(spans: Sequence[range]) -> Region:
    return tuple(slice(span.start, span.stop) for span in spans)


def _zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
