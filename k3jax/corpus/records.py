"""The records of text, JSON Lines and Parquet files. A record that is wrong is named with its place."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet

from k3jax.corpus.manifest import Dropped
from k3jax.corpus.recipe import IMAGE_FIELDS, Piece, Recipe, compression
from k3jax.errors import UserError
from k3jax.files import open_file
from k3jax.storage import brief

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_BYTES = 2**27  # some 30 times a document of a million tokens
TOO_LARGE = f"is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one document"
NOT_UTF8 = "is not UTF-8 text; save it as UTF-8"
HEAD_BYTES, BUFFER_BYTES, MAX_PARQUET_ROWS = 1024, 2**20, 256

_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # for files made with `zstd --long`
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "": lambda file: file,
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), lambda file: zstd.open(file, options=_ANY_WINDOW)),
}
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException)
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\b\x1b"))
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Record(NamedTuple):
    number: int  # of its line or row, counted from its piece's start
    text: Any
    images: Any = None


def is_junk(content: bytes) -> bool:
    """Over a twentieth of its start is control characters and U+FFFD."""
    head = content[:HEAD_BYTES]
    odd = len(head) - len(head.translate(None, _CONTROLS)) + (0 if head.isascii() else head.count("\ufffd".encode()))
    return odd > max(1, len(head) / 20)


class Reader:
    """Of one piece of a file. `advance` is told of the bytes that have been read."""

    def __init__(self, piece: Piece, recipe: Recipe, dropped: Dropped, advance: Callable[[int], None]) -> None:
        self.path, self._piece, self._recipe, self._dropped = piece.file.path, piece, recipe, dropped
        self._image_fields = recipe.image_fields
        self._advance, self._advanced = advance, 0
        self._format, self._number = piece.format, 0
        self._before: int | None = None  # lines or rows before this piece

    def records(self) -> Iterator[Record]:
        try:
            with open_file(self.path, self._piece.file.size) as self._file:
                if self._format == "parquet":
                    yield from self._parquet()
                elif (kind := compression(self.path)) and not self._piece.file.size:
                    raise EOFError("it is empty")
                else:
                    stream = _DECOMPRESSORS[kind](self._file)
                    yield from {"text": self._text, "json": self._json, "jsonl": self._json_lines}[self._format](stream)
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, FileNotFoundError | PermissionError):
                self.refuse(0, f"cannot be read ({error.strerror})")
            elif isinstance(error, _DAMAGE) or (type(error) is OSError and not error.errno):
                self.refuse(self._number and self._number + 1, f"is cut short or damaged ({brief(error)})")
            else:
                raise
        self._advance(self._piece.size - self._advanced)

    def place(self, number: int) -> str:
        if not number:
            return self.path
        if self._before is None:  # counted only now, as few pieces have anything to report
            with open_file(self.path, self._piece.file.size) as file:
                start = self._seek_first_line(file)
                file.seek(0)
                sizes = (min(BUFFER_BYTES, start - at) for at in range(0, start, BUFFER_BYTES))
                self._before = sum(file.read(size).count(b"\n") for size in sizes)
        return f"{self.path}, {'row' if self._format == 'parquet' else 'line'} {self._before + number}"

    def drop(self, number: int, reason: str, detail: str = "") -> None:
        self._dropped.note(reason, self.place(number) + detail if self._dropped.wants_example(reason) else "")

    def refuse(self, number: int, problem: str) -> None:
        if not self._recipe.drop_bad_records:
            raise UserError(f"{self.place(number)} {problem}")
        self.drop(number, "bad", f" {problem}")

    def _text(self, stream: BinaryIO) -> Iterator[Record]:
        head = stream.read(HEAD_BYTES)
        is_wide = head.startswith(_WIDE_MARKS) or (self.path.lower().endswith(".txt") and head.count(0) > len(head) / 4)
        if head.startswith(b"MMIDIDX"):
            return self.refuse(0, "is a Megatron index without its .bin file")
        if is_junk(head) and not is_wide:
            return self.drop(0, "binary")
        if len(content := head + _read_up_to(stream, MAX_RECORD_BYTES)) > MAX_RECORD_BYTES:
            advice = "split it, or save its documents as JSON Lines"
            return self.drop(0, "binary") if b"\0" in head else self.refuse(0, f"{TOO_LARGE}; {advice}")
        if is_wide:
            return self.refuse(1, NOT_UTF8)
        try:
            yield Record(0, io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            self.drop(0, "binary") if b"\0" in content else self.refuse(line, NOT_UTF8)

    def _json(self, stream: BinaryIO) -> Iterator[Record]:
        """A .json file holds lines of records, one record, or is a source file like any other."""
        head, field = stream.read(BUFFER_BYTES), self._recipe.text_field
        stream.seek(0)
        text = head.decode("utf-8-sig", "replace").lstrip()
        lines = [_leading_object(line) for line in text.split("\n", 2)[:2]]
        is_one_long_line = (
            len(head) == BUFFER_BYTES and "\n" not in text and text.startswith("{") and f'"{field}":' in text
        )
        if any(field in line for line in lines) or (len(lines) == 2 and all(lines)) or is_one_long_line:
            yield from self._json_lines(stream)
        elif text.startswith("[") and field in _leading_object(text[1:].lstrip()):
            self.refuse(0, "is one JSON array; save it with one object a line, or set the format to text")
        elif isinstance(_leading_object(text).get(field), str) and len(head) < BUFFER_BYTES:
            yield from self._unusual_line(head)
        else:
            yield from self._text(stream)

    def _json_lines(self, stream: BinaryIO) -> Iterator[Record]:
        wanted = (self._recipe.text_field, *self._image_fields)
        names = dict(zip(("text", *IMAGE_FIELDS), wanted, strict=False))
        fields: list[Any] = [("text", Any), *((name, Any, None) for name in list(names)[1:])]
        try:
            line_type = msgspec.defstruct(
                "Line", fields, namespace=dict.fromkeys(IMAGE_FIELDS[len(wanted) - 1 :]), rename=names
            )
        except ValueError as error:
            raise UserError(f"the fields {', '.join(wanted)} cannot be read ({error})") from None
        decode = msgspec.json.Decoder(line_type).decode
        is_last = self._piece.piece + 1 == self._piece.pieces
        position, stop = self._seek_first_line(stream), self._piece.share(self._piece.file.size).stop
        while (is_last or position < stop) and (line := stream.readline(MAX_RECORD_BYTES + 1)):
            self._number, position = self._number + 1, position + len(line)
            if not self._number % 256:
                self._report(self._file.tell() - self._piece.share(self._piece.file.size).start)
            if len(line) > MAX_RECORD_BYTES:
                self.refuse(self._number, TOO_LARGE)
                position += 0 if line.endswith(b"\n") else _skip_line(stream)
                continue
            try:
                found: Any = decode(line)
                yield Record(self._number, found.text, found.images or found.image)
            except (ValueError, msgspec.DecodeError, RecursionError):
                yield from self._unusual_line(line)

    def _unusual_line(self, line: bytes) -> Iterator[Record]:
        """Python's own parser also takes the NaN that it writes, and says better what is wrong."""
        if line.startswith(_WIDE_MARKS) or b"\0" in line[:2]:
            return self.refuse(self._number, NOT_UTF8)
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                return None
            found = json.loads(text)
        except UnicodeDecodeError:
            return self.refuse(self._number, NOT_UTF8)
        except (ValueError, RecursionError) as error:
            detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
            return self.refuse(self._number, f"is not one JSON object ({detail})")
        if not isinstance(found, dict):
            return self.refuse(self._number, f"is not one JSON object, but a {type(found).__name__}")
        if self._has_text_field(self._number, list(found)):
            images = next(filter(None, map(found.get, self._image_fields)), None)
            yield Record(self._number, found[self._recipe.text_field], images)

    def _seek_first_line(self, stream: BinaryIO) -> int:
        """A line belongs to the piece in which it starts."""
        if not (start := self._piece.share(self._piece.file.size).start):
            return 0
        return stream.seek(start - 1) + _skip_line(stream)

    def _parquet(self) -> Iterator[Record]:
        file = pyarrow.parquet.ParquetFile(self._file, buffer_size=BUFFER_BYTES, pre_buffer=False)
        if not self._has_text_field(0, names := file.schema_arrow.names):
            return
        columns = [self._recipe.text_field, *[name for name in self._image_fields if name in names][:1]]
        groups = self._piece.share(file.num_row_groups)
        self._before = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        for done, group in enumerate(groups, start=1):
            sizes = file.metadata.row_group(group)
            rows = min(max(1, BUFFER_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)), MAX_PARQUET_ROWS)
            for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                texts, *images = map(batch.column, columns)
                if texts.type in (pa.string(), pa.large_string()):  # as bytes, so that a bad one can be named
                    texts = texts.cast(pa.large_binary())
                for fields in zip(texts.to_pylist(), *(column.to_pylist() for column in images), strict=True):
                    self._number += 1
                    yield Record(self._number, *fields)
            self._report(self._piece.size * done // len(groups))

    def _has_text_field(self, number: int, fields: list[str]) -> bool:
        if not (present := self._recipe.text_field in fields):
            others = ", ".join(map(repr, fields[:30])) or "none"
            self.refuse(number, f"has no field {self._recipe.text_field!r}, but {others}; name the text_field")
        return present

    def _report(self, done: int) -> None:
        done = min(done, self._piece.size)
        self._advance(done - self._advanced)
        self._advanced = done


def _leading_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text)[0] if text.startswith("{") else {}
    return {}


def _read_up_to(stream: BinaryIO, limit: int) -> bytes:
    """`read(limit)` would allocate all of it for each small file."""
    blocks = []
    while limit > 0 and (block := stream.read(BUFFER_BYTES // 16)):
        blocks.append(block)
        limit -= len(block)
    return b"".join(blocks)


def _skip_line(stream: BinaryIO) -> int:
    skipped = 0
    while (part := stream.readline(BUFFER_BYTES)) and not part.endswith(b"\n"):
        skipped += len(part)
    return skipped + len(part)
