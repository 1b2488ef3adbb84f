"""Tokenised documents as an Arrow table: hashed, and free of junk."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from k3jax.corpus.formats import megatron
from k3jax.corpus.formats.json_lines import JsonLinesReader, JsonReader
from k3jax.corpus.formats.parquet import ParquetReader
from k3jax.corpus.formats.reader import MAX_RECORD_BYTES, NOT_UTF8, TOO_LARGE, Reader, Record
from k3jax.corpus.formats.text import TextReader, is_junk
from k3jax.corpus.interleaved import BadRecord, encode_interleaved, take_turns
from k3jax.corpus.manifest import Dropped
from k3jax.corpus.recipe import Piece, Recipe
from k3jax.tokenizers import Tokenizer

BLOCK_BYTES, DOCUMENT_BYTES = 2**19, 256  # a block stays in the processor's cache; each document has its overhead
READERS: dict[str, type[Reader]] = {
    "text": TextReader,
    "json": JsonReader,
    "jsonl": JsonLinesReader,
    "parquet": ParquetReader,
}
SCHEMA = pa.schema(
    {
        "hash": pa.binary(16),
        "length": pa.int64(),  # with the end token
        "tokens": pa.large_binary(),  # empty if they stay in a Megatron file
        "extra": pa.large_binary(),  # its pictures in MessagePack, or else its place in that file
    }
)


def token_type(tokenizer: Tokenizer) -> str:
    return "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"


def hash_prefixes(table: pa.Table) -> np.ndarray:
    """The first 64 bits of each hash."""
    hashes = table["hash"].combine_chunks()
    return np.frombuffer(hashes.buffers()[1] or b"", ">u8")[2 * hashes.offset :: 2][: len(hashes)].astype(np.uint64)


class Block:
    """A few documents, whose texts are tokenised together."""

    def __init__(self) -> None:
        self.size = 0
        self._texts: list[str] = []
        self._hashes: list[bytes] = []
        self._others: list[tuple[bytes, np.ndarray, bytes]] = []

    def add_text(self, text: str, content: bytes) -> None:
        self._texts.append(text)
        self._hashes.append(xxh3_128_digest(content))
        self.size += len(content) + DOCUMENT_BYTES

    def add_tokens(self, tokens: np.ndarray, pictures: bytes = b"", place: bytes = b"") -> None:
        self._others.append((xxh3_128_digest(tokens.astype("<u4").tobytes() + pictures), tokens, pictures or place))
        self.size += 4 * len(tokens) + len(pictures) + DOCUMENT_BYTES

    def encode(self, tokenizer: Tokenizer, in_place: bool) -> pa.Table:
        hashes, others, extras = zip(*self._others, strict=True) if self._others else ((), (), ())
        documents = [*tokenizer.encode_batch(self._texts), *others]
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + 1
        dtype = np.dtype(token_type(tokenizer))
        pieces = [np.array([tokenizer.end_of_document], dtype)] * (2 * len(documents))
        pieces[::2] = documents
        tokens = b"" if in_place else np.concatenate(pieces, dtype=dtype, casting="unsafe")
        offsets = np.append(0, np.cumsum(lengths * (0 if in_place else dtype.itemsize)))
        columns = [
            pa.Array.from_buffers(
                pa.binary(16), len(lengths), [None, pa.py_buffer(b"".join([*self._hashes, *hashes]))]
            ),
            lengths,
            pa.Array.from_buffers(pa.large_binary(), len(lengths), [None, *map(pa.py_buffer, (offsets, tokens))]),
            [b""] * len(self._texts) + list(extras),
        ]
        return pa.table(columns, schema=SCHEMA)


class Scanner:
    """Reads pieces of files into blocks, and counts what it drops."""

    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, file_numbers: Mapping[str, int], advance: Callable[[int], None]
    ) -> None:
        self._recipe, self._tokenizer, self._file_numbers, self._advance = recipe, tokenizer, file_numbers, advance
        self.dropped, self._block = Dropped(), Block()

    def blocks(self, pieces: Sequence[Piece]) -> Iterator[Block]:
        limit = min(BLOCK_BYTES, self._recipe.run_bytes)
        for piece in pieces:
            for _ in self._add_megatron(piece) if piece.format == "megatron" else self._add_records(piece):
                if self._block.size >= limit:
                    yield self._block
                    self._block = Block()
        if self._block.size:
            yield self._block

    def _add_megatron(self, piece: Piece) -> Iterator[None]:
        for offset, stored in megatron.read_documents(piece, self._tokenizer, self._advance):
            tokens = stored[:-1] if len(stored) and stored[-1] == self._tokenizer.end_of_document else stored
            if not len(tokens):
                self.dropped.note("empty")
            elif self._recipe.in_place:
                self._block.add_tokens(tokens, place=np.array([self._file_numbers[piece.file.path], offset]).tobytes())
            else:
                self._block.add_tokens(tokens)
            yield

    def _add_records(self, piece: Piece) -> Iterator[None]:
        reader = READERS[piece.format](piece, self._recipe, self.dropped, self._advance)
        for record in reader.records():
            try:
                if reason := self._add(record, reader.path):
                    reader.drop(record.number, reason)
            except UnicodeError:
                reader.refuse(record.number, NOT_UTF8)
            except BadRecord as error:
                reader.refuse(record.number, str(error))
            yield

    def _add(self, record: Record, path: str) -> str | None:
        """Or gives the reason to drop it."""
        content: Any = record.text
        text = content.decode() if isinstance(content, bytes) else content
        if not isinstance(text, str | list | None):
            raise BadRecord(
                f"has a value of type {type(text).__name__} in {self._recipe.text_field!r}; name another text_field"
            )
        if record.images or isinstance(text, list):
            turns = take_turns(text, record.images)
            if any(isinstance(turn, list) for turn in turns):
                tokens, attached = encode_interleaved(
                    turns, os.path.dirname(path), self._tokenizer, self._recipe.max_patches
                )
                self._block.add_tokens(tokens, pictures=msgspec.msgpack.encode(attached))
                return None
            text = content = "".join(map(str, turns))
        if not text or text.isspace():
            return "null" if text is None else "empty"
        if len(content := text.encode() if text is content else content) > MAX_RECORD_BYTES:
            raise BadRecord(TOO_LARGE)
        if is_junk(content):
            return "binary"
        self._block.add_text(text, content)
        return None
