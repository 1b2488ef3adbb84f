"""Safetensors files and their index. The library can neither read a part of a remote file nor write a stream."""

import functools
import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from k3jax.errors import UserError
from k3jax.hf.config import parse
from k3jax.large_files import LargeFiles

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F32": np.dtype("<f4"), "BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("<f2"), "U8": np.dtype("u1")}
LENGTH_BYTES, MAX_HEADER_BYTES = 8, 10**8  # a file is its header's length, that JSON header, and the values
_Whole = Annotated[int, msgspec.Meta(ge=0)]


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Stored(NamedTuple):
    spec: Spec
    file: str
    start: int


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Whole, ...]
    data_offsets: tuple[_Whole, _Whole]


def read_headers(folder: LargeFiles) -> dict[str, Stored]:
    """Where each tensor lies. Refuses a shard that is missing, or of another size than its header says."""
    sizes = folder.sizes()
    files = [SINGLE_FILE] if SINGLE_FILE in sizes else _indexed_files(folder)
    if missing := [file for file in files if file not in sizes]:
        more = f", as are {len(missing) - 1} more" if missing[1:] else ""
        raise UserError(f"{folder / missing[0]} is named in {INDEX_FILE} but missing{more}")
    tensors: dict[str, Stored] = {}
    with ThreadPoolExecutor() as pool:
        for header in pool.map(functools.partial(_read_header, folder), files, map(sizes.get, files)):
            if name := min(header.keys() & tensors.keys(), default=None):
                raise UserError(f"{name} is both in {folder / tensors[name].file} and in {header[name].file}")
            tensors |= header
    return tensors


def make_header(specs: Mapping[str, Spec]) -> bytes:
    """For values that follow it in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # Transformers asks for it
    start = 0
    for name, spec in specs.items():
        entries[name] = _Entry(spec.dtype, spec.shape, (start, start + spec.size))
        start += spec.size
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)  # aligns the values
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def make_index(files: Mapping[str, Mapping[str, Spec]]) -> bytes:
    total = sum(spec.size for specs in files.values() for spec in specs.values())
    places = {name: file for file, specs in files.items() for name in specs}
    return json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2).encode()


def _indexed_files(folder: LargeFiles) -> list[str]:
    if (content := folder.read(INDEX_FILE)) is None:
        raise UserError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; no other format of weights is read")
    places = parse(content, folder / INDEX_FILE).get("weight_map")
    if not isinstance(places, dict):
        raise UserError(f"{folder / INDEX_FILE} has no weight_map")
    return sorted(set(map(str, places.values())))


def _read_header(folder: LargeFiles, file: str, size: int) -> dict[str, Stored]:
    def damaged(how: str) -> UserError:
        return UserError(f"{folder / file} is damaged or incomplete ({how})")

    def read(start: int, length: int) -> bytes:
        if start + length > size or length > MAX_HEADER_BYTES:
            raise damaged(f"its {size} bytes hold no header")
        return folder.read_range(file, start, start + length)

    if (first := read(0, LENGTH_BYTES)) == b"version ":
        raise UserError(f"{folder / file} is only a Git LFS pointer; fetch the weights, as with `git lfs pull`")
    length = int.from_bytes(first, "little")
    try:
        raw = msgspec.json.decode(read(LENGTH_BYTES, length), type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(raw[name], type=_Entry) for name in raw if name != "__metadata__"}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(f"its header cannot be parsed: {error}") from None

    tensors, first_value, end = {}, LENGTH_BYTES + length, 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        if entry.dtype not in DTYPES:
            raise UserError(f"{name}: {folder / file} has it as {entry.dtype}; only {', '.join(DTYPES)} are read")
        tensors[name] = Stored(spec := Spec(entry.dtype, entry.shape), file, first_value + end)
        if entry.data_offsets != (end, end := end + spec.size):
            raise damaged(f"the offsets of {name} do not fit its shape")
    if first_value + end != size:
        raise damaged(f"it has {size} bytes, and its header describes {first_value + end}")
    return tensors
