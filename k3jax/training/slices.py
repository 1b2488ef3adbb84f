"""Reads one layer or expert of a checkpoint's stacked weights, without the rest.

Orbax keeps each device's shard as one Zarr chunk, which spans all layers. We save chunks uncompressed, so that a layer
is a range of bytes in each. Smaller chunks would do too, but would multiply the keys that every save has to merge.
"""

import collections
import contextlib
import itertools
import json
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from k3jax.errors import StorageError
from k3jax.hf.layout import Region
from k3jax.large_files import Database
from k3jax.model.blueprint import check_shapes
from k3jax.storage import Folder, brief
from k3jax.training.checkpoints import DamagedError, is_outage, read_checksums
from k3jax.training.workdir import CHECKPOINTS

WORD = np.dtype("<f4")
PIECE_BYTES = 2**23  # that one thread asks for at a time


class Slices:
    """Each value may be read once. An array's checksum is checked when its last value is."""

    def __init__(self, workdir: Folder, step: int, abstract: Mapping[str, Any]) -> None:
        folder = f"{CHECKPOINTS}{step}"
        self._path, self._shapes = workdir / folder, {name: array.shape for name, array in abstract.items()}
        self._expected = read_checksums(workdir, folder).get("model", {})
        self._sums: dict[str, int] = collections.Counter()
        self._unread = {name: math.prod(shape) for name, shape in self._shapes.items()}
        self._lock = threading.Lock()
        self._database = Database(f"{self._path}/model")
        self._chunks, stored = {}, {}
        for name in self._expected or abstract:
            stored[name], self._chunks[name] = self._read_shapes(name)
        check_shapes(stored, self._shapes, f"the checkpoint {self._path}")

    def read(self, name: str, where: tuple[int, ...]) -> Iterator[tuple[Region, np.ndarray]]:
        """The pieces that make up `array[where]`."""
        chunk, stacked = self._chunks[name], len(where)
        inner, row_bytes = chunk[stacked:], math.prod(chunk[stacked + 1 :]) * WORD.itemsize
        outer = [index // size for index, size in zip(where, chunk, strict=False)]
        start = sum(index % chunk[axis] * math.prod(chunk[axis + 1 :]) for axis, index in enumerate(where))
        step = min(max(PIECE_BYTES // row_bytes, 1), inner[0])

        def pieces() -> Iterator[tuple[Region, tuple[str, int, int]]]:
            for cell in np.ndindex(*np.floor_divide(self._shapes[name][stacked:], inner)):
                key = "/".join(map(str, [name, "c", *outer, *cell]))
                rows, *rest = (slice(at * size, (at + 1) * size) for at, size in zip(cell, inner, strict=True))
                for first in range(0, inner[0], step):
                    count = min(step, inner[0] - first)
                    region = (slice(rows.start + first, rows.start + first + count), *rest)
                    offset = start * WORD.itemsize + first * row_bytes
                    yield region, (key, offset, offset + count * row_bytes)

        remaining = pieces()
        while batch := list(itertools.islice(remaining, max(PIECE_BYTES // (step * row_bytes), 1))):
            readings = [self._database.start_read(*span) for _, span in batch]
            for (region, (_, begin, end)), reading in zip(batch, readings, strict=True):
                with self._noticing_damage():
                    content = self._database.wait(reading, timeout=None).value
                if len(content) != end - begin:
                    raise self._damaged(f"a part of {name} is missing")
                values = np.frombuffer(content, WORD).reshape(-1, *inner[1:])
                self._count(name, values)
                yield region, values

    def _count(self, name: str, values: np.ndarray) -> None:
        total = int(values.view(np.uint32).sum(dtype=np.uint32))
        with self._lock:
            self._sums[name] += total
            self._unread[name] -= values.size
            if not self._unread[name] and self._sums[name] % 2**32 != self._expected.get(name):
                raise self._damaged(f"{name} has other values than were saved")

    def _read_shapes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The array's, and its chunks'."""
        with self._noticing_damage():
            content = self._database.read(f"{name}/zarr.json")
        try:
            metadata = json.loads(content or b"")
            return tuple(metadata["shape"]), tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        except (KeyError, ValueError):
            raise self._damaged(f"the metadata of {name} is missing or cannot be parsed") from None

    @contextlib.contextmanager
    def _noticing_damage(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if (cause := error.__context__) and not is_outage(cause):
                raise self._damaged(brief(cause)) from None
            raise

    def _damaged(self, how: str) -> DamagedError:
        return DamagedError(f"{self._path} is damaged ({how})")
