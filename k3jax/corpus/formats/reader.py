"""What the readers of records share: opening archives, and naming the place of what is wrong."""

import abc
import bz2
import functools
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from k3jax.corpus.manifest import Dropped
from k3jax.corpus.recipe import Piece, Recipe, compression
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
BUFFER_BYTES = 2**20

_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # for files made with `zstd --long`
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "": lambda file: file,
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), lambda file: zstd.open(file, options=_ANY_WINDOW)),
}
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException)


class Record(NamedTuple):
    number: int  # of its line or row, counted from its piece's start
    text: Any
    images: Any = None


class Reader(abc.ABC):
    """Of one piece of a file. `advance` is told of the bytes that have been read."""

    unit = "line"

    def __init__(self, piece: Piece, recipe: Recipe, dropped: Dropped, advance: Callable[[int], None]) -> None:
        self.path, self._piece, self._recipe, self._dropped = piece.file.path, piece, recipe, dropped
        self._advance, self._advanced, self._number = advance, 0, 0

    def records(self) -> Iterator[Record]:
        try:
            with open_file(self.path, self._piece.file.size) as self._file:
                if (kind := compression(self.path)) and not self._piece.file.size:
                    raise EOFError("it is empty")
                yield from self._read(_DECOMPRESSORS[kind](self._file))
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, FileNotFoundError | PermissionError):
                self.refuse(0, f"cannot be read ({error.strerror})")
            elif isinstance(error, _DAMAGE) or (type(error) is OSError and not error.errno):
                self.refuse(self._number and self._number + 1, f"is cut short or damaged ({brief(error)})")
            else:
                raise
        self._advance(self._piece.size - self._advanced)

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {self._before + number}" if number else self.path

    def drop(self, number: int, reason: str, detail: str = "") -> None:
        self._dropped.note(reason, self.place(number) + detail if self._dropped.wants_example(reason) else "")

    def refuse(self, number: int, problem: str) -> None:
        if not self._recipe.drop_bad_records:
            raise UserError(f"{self.place(number)} {problem}")
        self.drop(number, "bad", f" {problem}")

    @abc.abstractmethod
    def _read(self, stream: BinaryIO) -> Iterator[Record]: ...

    @functools.cached_property
    def _before(self) -> int:
        """The lines or rows before this piece. They are counted only on demand: few pieces have anything to report."""
        return 0

    def _has_text_field(self, number: int, fields: list[str]) -> bool:
        if not (present := self._recipe.text_field in fields):
            others = ", ".join(map(repr, fields[:30])) or "none"
            self.refuse(number, f"has no field {self._recipe.text_field!r}, but {others}; name the text_field")
        return present

    def _report(self, done: int) -> None:
        done = min(done, self._piece.size)
        self._advance(done - self._advanced)
        self._advanced = done
