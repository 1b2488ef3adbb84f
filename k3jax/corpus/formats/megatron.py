"""The documents of a Megatron .bin file, by its .idx file."""

import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from k3jax.corpus.formats.reader import MAX_RECORD_BYTES, TOO_LARGE
from k3jax.corpus.inputs import Input
from k3jax.corpus.recipe import Piece
from k3jax.errors import UserError
from k3jax.files import open_file
from k3jax.tokenizers import Tokenizer

HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, sequences, and documents + 1
MAGIC, VERSION = b"MMIDIDX\0\0", 1
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
DOCUMENTS_AT_ONCE = 4096


class Index(NamedTuple):
    dtype: str
    sequences: int
    documents: int


def read_header(index: Input) -> Index:
    with open_file(index.path, index.size) as file:
        magic, version, code, sequences, bounds = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\0"))
    if magic != MAGIC or version != VERSION or code not in TYPES:
        raise UserError(f"{index.path} is no Megatron index of version {VERSION} with integer tokens")
    if not bounds or index.size < HEADER.size + 12 * sequences + 8 * bounds:
        raise UserError(f"{index.path} is cut short: it should list {sequences:,} sequences")
    if sequences and bounds == 1:
        raise UserError(f"{index.path} lists {sequences:,} sequences, but ends no document")
    return Index(TYPES[code], sequences, bounds - 1)


def read_documents(
    piece: Piece, tokenizer: Tokenizer, advance: Callable[[int], None]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each one's byte offset and tokens."""
    assert piece.idx
    path, index = piece.file.path, read_header(piece.idx)
    own, width = piece.share(index.documents), np.dtype(index.dtype).itemsize
    is_ours = np.zeros(tokenizer.vocab_size, bool)
    is_ours[[*tokenizer.media, *tokenizer.reserved]] = True
    with open_file(piece.idx.path, piece.idx.size) as listing, open_file(path, piece.file.size) as file:
        for first in own[::DOCUMENTS_AT_ONCE]:
            offsets = _offsets(listing, piece, index, range(first, min(first + DOCUMENTS_AT_ONCE, own.stop)))
            file.seek(offsets[0])
            for number, (offset, size) in enumerate(zip(offsets, np.diff(offsets).tolist(), strict=False), first + 1):
                if size > MAX_RECORD_BYTES:
                    raise UserError(f"{path}, document {number} {TOO_LARGE}")
                tokens = np.frombuffer(file.read(size), index.dtype, size // width)
                if size and (
                    tokens.min() < 0
                    or (top := tokens.max()) >= len(is_ours)
                    or (top >= tokenizer.media.begin and is_ours[tokens].any())
                ):
                    raise UserError(
                        f"{path}, document {number} has ids from {tokens.min()} to {tokens.max()}, which the tokenizer "
                        f"{tokenizer.name} cannot give; name the tokenizer that made it"
                    )
                yield offset, tokens
    advance(piece.size)


def _offsets(listing: BinaryIO, piece: Piece, index: Index, documents: range) -> list[int]:
    """Where in the .bin file these documents start, and where the last one ends. Each is a run of sequences."""

    def read(table: int, dtype: str, first: int, count: int) -> np.ndarray:
        listing.seek(HEADER.size + table * index.sequences + first * np.dtype(dtype).itemsize)
        return np.frombuffer(listing.read(count * np.dtype(dtype).itemsize), dtype).astype(np.int64)

    bounds = read(12, "<i8", documents.start, len(documents) + 1)
    first, count = int(bounds[0]), int(bounds[-1] - bounds[0])
    has_all = (documents.start > 0 or first == 0) and (
        documents.stop < index.documents or bounds[-1] == index.sequences
    )
    if has_all and first >= 0 and (np.diff(bounds) >= 0).all() and first + count <= index.sequences:
        sizes, pointers = read(0, "<i4", first, count) * np.dtype(index.dtype).itemsize, read(4, "<i8", first, count)
        starts = np.cumsum([pointers[0] if count else 0, *sizes])
        is_last = documents.stop == index.documents and count > 0
        fits = starts[-1] == piece.file.size if is_last else starts[-1] <= piece.file.size
        if fits and starts[0] >= 0 and (sizes >= 0).all() and (starts[:-1] == pointers).all():
            return starts[bounds - first].tolist()
    raise UserError(f"{piece.file.path} and its index do not agree, so one of them is cut short or damaged")
