"""How a corpus is to be made, and the units of work that its inputs fall into."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import pyarrow.parquet

from k3jax.config.data import HELD_OUT_SHARE, MAX_PATCHES
from k3jax.corpus.inputs import Input, megatron_pair
from k3jax.files import open_file

Format = Literal["text", "jsonl", "json", "parquet", "megatron"]
COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"}
IMAGE_FIELDS = ("images", "image")
USUAL_COMPRESSION, USUAL_IMAGE_WEIGHT = 3, 256  # bytes to work on, for each byte of a file
MAX_UNIT_FILES, FEW_FILES = 10_000, 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    text_field: str = "text"
    image_field: str | None = None  # by default "images" or "image"; "" reads none
    format: Format | None = None  # by default from each file's name
    held_out: float = HELD_OUT_SHARE
    max_patches: int = MAX_PATCHES
    drop_bad_records: bool = False
    in_place: bool = False  # leave the tokens in their Megatron files
    # These bound a worker's memory, and change nothing that a run reads.
    run_bytes: int = 2**26  # of input, sorted at once
    fan_bits: int = 6  # at most 2^fan_bits runs are merged at once

    @property
    def image_fields(self) -> list[str]:
        names = IMAGE_FIELDS if self.image_field is None else [self.image_field]
        return [name for name in names if name not in ("", self.text_field)]


class Piece(NamedTuple):
    """One of `pieces` shares of a file's records."""

    file: Input
    format: Format
    idx: Input | None = None  # of a Megatron file
    piece: int = 0
    pieces: int = 1

    def share(self, count: int) -> range:
        return range(count * self.piece // self.pieces, count * (self.piece + 1) // self.pieces)

    @property
    def size(self) -> int:
        return len(self.share(self.file.size))


def compression(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    return suffix if suffix in COMPRESSIONS else ""


def identify(files: Sequence[Input], named_format: Format | None = None) -> Iterator[Piece]:
    """Each file whole, and a Megatron pair as one."""
    by_path = {file.path: file for file in files}
    for file in files:
        suffix = os.path.splitext(file.path.lower().removesuffix(compression(file.path)))[1]
        tokens, index = map(by_path.get, megatron_pair(file.path))
        if named_format or not (tokens and index and file in (tokens, index)):
            yield Piece(file, named_format or FORMATS.get(suffix, "text"))
        elif file is tokens:
            yield Piece(file, "megatron", index)


def plan_units(files: Sequence[Piece], recipe: Recipe) -> list[list[Piece]]:
    """Small files together, and large ones in pieces where their format allows."""
    units: list[list[Piece]] = []
    with_images: dict[str, bool] = {}  # by folder, as its first file of JSON Lines tells
    room = 0
    for whole in files:
        compressed, folder = compression(whole.file.path), os.path.dirname(whole.file.path)
        size = whole.file.size * (USUAL_COMPRESSION if compressed or whole.format in ("parquet", "megatron") else 1)
        if whole.format == "jsonl" and not compressed and size:
            if folder not in with_images:
                with_images[folder] = _names_images(whole.file, recipe)
            size *= USUAL_IMAGE_WEIGHT if with_images[folder] else 1
        pieces = 1 if compressed or whole.format in ("text", "json") else max(1, -(-size // recipe.run_bytes))
        if whole.format == "parquet" and pieces > 1 and len(files) <= FEW_FILES:  # or some cores would get nothing
            pieces = min(pieces, _row_groups(whole.file))
        for piece in range(pieces):
            if not units or size // pieces > room or len(units[-1]) == MAX_UNIT_FILES:
                units.append([])
                room = recipe.run_bytes
            units[-1].append(whole._replace(piece=piece, pieces=pieces))
            room -= size // pieces
    return units


def _row_groups(file: Input) -> int:
    """Its reader will say what is wrong with it."""
    with contextlib.suppress(pyarrow.ArrowException, PermissionError), open_file(file.path, file.size) as stream:
        return max(1, pyarrow.parquet.read_metadata(stream).num_row_groups)
    return 1


def _names_images(file: Input, recipe: Recipe) -> bool:
    """A guess from its start, for the size of units alone."""
    with contextlib.suppress(FileNotFoundError, PermissionError), open_file(file.path, file.size) as stream:
        head = stream.read(2**16).decode(errors="ignore")
        return any(re.search(rf'"{re.escape(name)}"\s*:[\s\[,nul]*"', head) for name in recipe.image_fields)
    return False
