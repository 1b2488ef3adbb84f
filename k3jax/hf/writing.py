"""Writes a folder in the released layout, a tensor at a time. It passes for a model only once it is whole."""

import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from k3jax.hf import mxfp4
from k3jax.hf.config import CONFIG_FILE, Settings
from k3jax.hf.destination import check_room, claim
from k3jax.hf.layout import FLOAT32_ENDINGS, PADDED_ENDING, Placement, placements
from k3jax.hf.reading import bands, check_groups, stored_as
from k3jax.hf.shards import DTYPES, INDEX_FILE, Spec, make_header, make_index
from k3jax.large_files import LargeFiles
from k3jax.model.blueprint import Blueprint

TENSORS_IN_MEMORY = 3  # of the largest size, for all threads together


class Tensor(NamedTuple):
    name: str
    places: list[Placement]  # of our weights in it
    specs: dict[str, Spec]  # what stands for it in the files

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.specs.values())


Fill = Callable[[Tensor, np.ndarray], None]  # puts a tensor's values into a matrix


def plan_tensors(blueprint: Blueprint, as_mxfp4: bool) -> list[Tensor]:
    """Layer by layer. With MXFP4 they are as in the release, whose `A_log` is padded to the width of a head."""
    if as_mxfp4:
        check_groups(blueprint.config)
    tensors: dict[str, Tensor] = {}
    for place in placements(blueprint):
        name, shape = place.released, place.form.released
        if as_mxfp4 and name.endswith(PADDED_ENDING):
            shape = max(shape, (blueprint.config.kda_head_width,))
        spec = Spec("F32" if name.endswith(FLOAT32_ENDINGS) else "BF16", shape)
        tensors.setdefault(name, Tensor(name, [], stored_as(name, spec, as_mxfp4))).places.append(place)
    return sorted(tensors.values(), key=lambda tensor: re.sub(r"\d+", lambda number: number[0].zfill(9), tensor.name))


def plan_shards(tensors: Sequence[Tensor], shard_bytes: float) -> dict[str, list[Tensor]]:
    """In a shard, wider types come first, so that every tensor is aligned."""
    shards: list[list[Tensor]] = []
    room = -1.0
    for tensor in tensors:
        if tensor.size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= tensor.size
    return {
        f"model-{number:05}-of-{len(shards):06}.safetensors": sorted(shard, key=lambda tensor: -_dtype(tensor).itemsize)
        for number, shard in enumerate(shards, start=1)
    }


def write_folder(
    folder: LargeFiles, shards: Mapping[str, list[Tensor]], fill: Fill, settings: Settings, files: Mapping[str, bytes]
) -> None:
    """With `files` beside the weights. A failure removes what was written."""
    specs = {file: dict(pair for tensor in shard for pair in tensor.specs.items()) for file, shard in shards.items()}
    size = sum(tensor.size for shard in shards.values() for tensor in shard)
    check_room(folder, size)
    files = {**files, INDEX_FILE: make_index(specs), CONFIG_FILE: f"{json.dumps(settings, indent=2)}\n".encode()}
    with claim(folder, [*reversed(files), *shards]), tqdm(total=size, unit="B", unit_scale=True, disable=None) as bar:
        stopped = threading.Event()

        def contents(file: str) -> Iterator[bytes | memoryview]:
            yield make_header(specs[file])
            for tensor in itertools.takewhile(lambda _: not stopped.is_set(), shards[file]):
                yield from (array.reshape(-1).view(np.uint8).data for array in _make(tensor, fill))
                bar.update(tensor.size)

        with ThreadPoolExecutor(_count_threads(shards.values())) as pool:
            try:
                for writing in as_completed(pool.submit(folder.write_stream, file, contents(file)) for file in shards):
                    writing.result()
            finally:
                stopped.set()
                pool.shutdown(cancel_futures=True)
        for file, content in files.items():  # the config comes last: no program takes a folder without it for a model
            folder.write(file, content)


def _make(tensor: Tensor, fill: Fill) -> list[np.ndarray]:
    form, (spec, *scales) = tensor.places[0].form, tensor.specs.values()
    if not scales:
        matrix = np.zeros(spec.shape, _dtype(tensor)).reshape(-1, form.columns)
        fill(tensor, matrix)
        return [matrix]
    fill(tensor, matrix := np.zeros(form.released, np.float32))  # so that values are rounded only once
    encoded = [mxfp4.encode(matrix[band.start : band.stop]) for band in bands(form, range(form.height))]
    return [np.concatenate(parts) for parts in zip(*encoded, strict=True)]


def _dtype(tensor: Tensor) -> np.dtype:
    return DTYPES[next(iter(tensor.specs.values())).dtype]


def _count_threads(shards: Iterable[list[Tensor]]) -> int:
    """A thread writes a shard, and holds one of its tensors."""
    largest = sorted((max(tensor.size for tensor in shard) for shard in shards), reverse=True)
    fitting = sum(total <= TENSORS_IN_MEMORY * largest[0] for total in itertools.accumulate(largest))
    return min(fitting, os.cpu_count() or 1)
