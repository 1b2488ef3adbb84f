"""Files of JSON records."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from k3jax.corpus.formats.reader import BUFFER_BYTES, MAX_RECORD_BYTES, NOT_UTF8, TOO_LARGE, Reader, Record
from k3jax.corpus.formats.text import WIDE_MARKS, TextReader
from k3jax.corpus.recipe import IMAGE_FIELDS
from k3jax.errors import UserError
from k3jax.files import open_file
from k3jax.storage import brief


class JsonLinesReader(Reader):
    def _read(self, stream: BinaryIO) -> Iterator[Record]:
        wanted = (self._recipe.text_field, *self._recipe.image_fields)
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
        if line.startswith(WIDE_MARKS) or b"\0" in line[:2]:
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
            images = next(filter(None, map(found.get, self._recipe.image_fields)), None)
            yield Record(self._number, found[self._recipe.text_field], images)

    def _seek_first_line(self, stream: BinaryIO) -> int:
        """A line belongs to the piece in which it starts."""
        if not (start := self._piece.share(self._piece.file.size).start):
            return 0
        return stream.seek(start - 1) + _skip_line(stream)

    @functools.cached_property
    def _before(self) -> int:
        with open_file(self.path, self._piece.file.size) as file:
            start = self._seek_first_line(file)
            file.seek(0)
            return sum(file.read(min(BUFFER_BYTES, start - at)).count(b"\n") for at in range(0, start, BUFFER_BYTES))


class JsonReader(JsonLinesReader, TextReader):
    """A .json file holds lines of records, one record, or is a source file like any other."""

    def _read(self, stream: BinaryIO) -> Iterator[Record]:
        head, field = stream.read(BUFFER_BYTES), self._recipe.text_field
        stream.seek(0)
        text = head.decode("utf-8-sig", "replace").lstrip()
        lines = [_leading_object(line) for line in text.split("\n", 2)[:2]]
        is_one_long_line = (
            len(head) == BUFFER_BYTES and "\n" not in text and text.startswith("{") and f'"{field}":' in text
        )
        if any(field in line for line in lines) or (len(lines) == 2 and all(lines)) or is_one_long_line:
            yield from JsonLinesReader._read(self, stream)
        elif text.startswith("[") and field in _leading_object(text[1:].lstrip()):
            self.refuse(0, "is one JSON array; save it with one object a line, or set the format to text")
        elif isinstance(_leading_object(text).get(field), str) and len(head) < BUFFER_BYTES:
            yield from self._unusual_line(head)
        else:
            yield from TextReader._read(self, stream)


def _leading_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text)[0] if text.startswith("{") else {}
    return {}


def _skip_line(stream: BinaryIO) -> int:
    skipped = 0
    while (part := stream.readline(BUFFER_BYTES)) and not part.endswith(b"\n"):
        skipped += len(part)
    return skipped + len(part)
