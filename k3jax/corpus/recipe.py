"""How a corpus is to be made, and the units of work that its inputs fall into."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from k3jax.config.data import HELD_OUT_SHARE, MAX_PATCHES
from k3jax.corpus.inputs import Input

Format = Literal["text", "jsonl", "json", "parquet", "megatron"]
COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"}
USUAL_COMPRESSION, MAX_UNIT_FILES = 3, 10_000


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
    by_name = {(stem, suffix.lower()): file for file in files for stem, suffix in [os.path.splitext(file.path)]}
    for file in files:
        stem, suffix = os.path.splitext(file.path.lower().removesuffix(compression(file.path)))
        tokens, index = (by_name.get((file.path[: len(stem)], ending)) for ending in (".bin", ".idx"))
        if named_format or not (tokens and index and file in (tokens, index)):
            yield Piece(file, named_format or FORMATS.get(suffix, "text"))
        elif file is tokens:
            yield Piece(file, "megatron", index)


def plan_units(files: Sequence[Piece], run_bytes: int) -> list[list[Piece]]:
    """Small files together, and large ones in pieces where their format allows."""
    units: list[list[Piece]] = []
    room = 0
    for whole in files:
        compressed = compression(whole.file.path)
        size = whole.file.size * (USUAL_COMPRESSION if compressed or whole.format in ("parquet", "megatron") else 1)
        pieces = 1 if compressed or whole.format in ("text", "json") else max(1, -(-size // run_bytes))
        for piece in range(pieces):
            if not units or size // pieces > room or len(units[-1]) == MAX_UNIT_FILES:
                units.append([])
                room = run_bytes
            units[-1].append(whole._replace(piece=piece, pieces=pieces))
            room -= size // pieces
    return units
