"""A corpus's parts, each one range of hashes: how they are written, and read at any position."""

import functools
import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from k3jax.corpus.arrays import Array, Table, write_array, write_table
from k3jax.corpus.interleaved import Attached, load_picture
from k3jax.corpus.manifest import HELD_OUT, SHELF_LENGTHS, SHELVES, Manifest, Totals
from k3jax.corpus.recipe import Recipe
from k3jax.corpus.runs import Run
from k3jax.data.images import MERGE
from k3jax.data.rows import Item
from k3jax.files import read_ranges
from k3jax.storage import Folder

PARTS = "parts"
OPEN_ARRAYS = 8192


def part_name(recipe: str, part: int) -> str:
    return f"{PARTS}/{recipe}/{part:06}"


def write_part(folder: Folder, name: str, run: Run, recipe: Recipe, dtype: str) -> Totals:
    order, prefixes = run.order()
    lengths = run.documents["length"].to_numpy()[order]
    # By the hash's low half, so that each part has its share.
    is_held_out = (prefixes & np.uint64(2**32 - 1)) < recipe.held_out * 2**32
    shelves = np.where(is_held_out, HELD_OUT, np.searchsorted(SHELF_LENGTHS, lengths, side="right"))
    by_shelf = np.argsort(shelves, kind="stable")
    documents, stops = run.documents.take(order[by_shelf]), np.cumsum(lengths[by_shelf])
    starts = stops - lengths[by_shelf]
    pictures: list[Attached] = []
    if recipe.in_place:
        places = _joined(documents["extra"], "int64").reshape(-1, 2)
        write_table(folder, f"{name}/places", np.column_stack([starts, stops, places]))
    else:
        write_array(folder, f"{name}/tokens", _joined(documents["tokens"], dtype))
        pictures = _write_pictures(folder, name, documents["extra"], starts)
    bits, counts = np.unique(np.frexp(lengths)[1], return_counts=True)
    return Totals(
        documents=np.bincount(shelves, minlength=SHELVES).tolist(),
        tokens=[int(lengths[shelves == shelf].sum()) for shelf in range(SHELVES)],
        lengths=dict(zip(bits.tolist(), counts.tolist(), strict=True)),
        digest=int(prefixes.sum()),
        pictures=len(pictures),
        most_patches=max((math.prod(picture.grid) for picture in pictures), default=0),
        most_frames=max((picture.grid[0] for picture in pictures), default=0),
        dropped=run.dropped,
    )


class Corpus:
    def __init__(self, folder: Folder, manifest: Manifest, end_of_document: int) -> None:
        self.folder, self.manifest, self._end_of_document = folder, manifest, end_of_document
        self._open = functools.lru_cache(OPEN_ARRAYS)(self._open_anew)

    def tokens(self, part: int, start: int, stop: int) -> np.ndarray:
        if not (files := self.manifest.megatron_files):
            return self._open(Array, part, "tokens").read(start, stop)
        tokens, stretches, ranges = np.full(stop - start, self._end_of_document, np.int32), [], []
        for first, last, file, offset in self._open(Table, part, "places").overlapping(start, stop):
            path, dtype, _ = files[file]
            begin, end, width = max(first, start), min(last - 1, stop), np.dtype(dtype).itemsize
            stretches.append((tokens[begin - start : end - start], dtype))
            ranges.append((path, offset + (begin - first) * width, offset + (end - first) * width))
        for (stretch, dtype), content in zip(stretches, read_ranges(ranges), strict=True):
            stretch[:] = np.frombuffer(content, dtype)
        return tokens

    def items(self, part: int, start: int, stop: int) -> list[Item]:
        """The pictures with a placeholder in that stretch, placed from its start."""
        found = []
        for first, _, begin, end in self._open(Table, part, "pictures").overlapping(start, stop):
            frames = self._open(Array, part, "picture_bytes").read(begin, end).tobytes()
            found.append(Item(first - start, load_picture(frames, self.manifest.max_patches)))
        return found

    def _open_anew(self, kind: Callable[[Folder, str], Any], part: int, name: str) -> Any:
        return kind(self.folder, f"{part_name(self.manifest.recipe, part)}/{name}")


def _joined(column: pa.ChunkedArray, dtype: str) -> np.ndarray:
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return np.frombuffer(values.buffers()[2] or b"", np.uint8)[: values.total_values_length].view(dtype)


def _write_pictures(folder: Folder, name: str, extras: pa.ChunkedArray, starts: np.ndarray) -> list[Attached]:
    if not len(_joined(extras, "uint8")):
        return []
    pictures = [
        picture._replace(start=start + picture.start)
        for start, extra in zip(starts.tolist(), extras.to_pylist(), strict=True)
        if extra
        for picture in msgspec.msgpack.decode(extra, type=list[Attached])
    ]
    ends = np.cumsum([len(picture.frames) for picture in pictures])
    rows = [
        (picture.start, picture.start + math.prod(picture.grid[1:]) // MERGE**2, end - len(picture.frames), end)
        for picture, end in zip(pictures, ends, strict=True)
    ]
    write_table(folder, f"{name}/pictures", np.array(rows, np.int64))
    write_array(folder, f"{name}/picture_bytes", np.frombuffer(b"".join(p.frames for p in pictures), np.uint8))
    return pictures
