"""A file that is one document."""

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO

from k3jax.corpus.formats.reader import BUFFER_BYTES, MAX_RECORD_BYTES, NOT_UTF8, TOO_LARGE, Reader, Record

HEAD_BYTES = 1024
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\b\x1b"))
WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def is_junk(content: bytes) -> bool:
    """Over a twentieth of its start is control characters and U+FFFD."""
    head = content[:HEAD_BYTES]
    odd = len(head) - len(head.translate(None, _CONTROLS)) + (0 if head.isascii() else head.count("\ufffd".encode()))
    return odd > max(1, len(head) / 20)


class TextReader(Reader):
    def _read(self, stream: BinaryIO) -> Iterator[Record]:
        head = stream.read(HEAD_BYTES)
        is_wide = head.startswith(WIDE_MARKS) or (self.path.lower().endswith(".txt") and head.count(0) > len(head) / 4)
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


def _read_up_to(stream: BinaryIO, limit: int) -> bytes:
    """`read(limit)` would allocate all of it for each small file."""
    blocks = []
    while limit > 0 and (block := stream.read(BUFFER_BYTES // 16)):
        blocks.append(block)
        limit -= len(block)
    return b"".join(blocks)
