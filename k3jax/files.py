"""Single files by their whole path, on a disk or in a bucket."""

import functools
import io
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO

from k3jax.errors import UserError
from k3jax.storage import GCS, Folder

READ_AHEAD_BYTES = 2**22


def open_file(path: str, size: int) -> BinaryIO:
    if path.startswith(GCS):
        return io.BufferedReader(_Object(path, size), READ_AHEAD_BYTES)
    return open(path, "rb", buffering=min(max(size, io.DEFAULT_BUFFER_SIZE), 2**18))


def read_file(path: str, limit: int) -> bytes | None:
    """None if there is none. From a disk, at most `limit` bytes."""
    if path.startswith(GCS):
        folder, name = locate(GCS + posixpath.normpath(path.removeprefix(GCS)))
        return folder.read(name)
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return file.read(min(limit, os.path.getsize(path)))


def read_ranges(ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
    """Concurrently. Each is a path, a start and a stop, and must exist."""
    places = [(*locate(path), start, stop) for path, start, stop in ranges]
    for folder, name, reading in [(folder, name, folder.start_read(name, *ends)) for folder, name, *ends in places]:
        yield folder.finish_read(name, reading)


def file_sizes(paths: Collection[str]) -> dict[str, int]:
    """Of those that exist. In a bucket, it takes one listing for each folder."""
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    for bucket, prefix in {locate(path.rpartition("/")[0] + "/") for path in paths if path.startswith(GCS)}:
        sizes |= {bucket / name: size for name, (size, _) in bucket.objects(prefix).items()}
    return {path: sizes[path] for path in paths if path in sizes}


def locate(path: str) -> tuple[Folder, str]:
    """A folder that holds the file, and its name there."""
    if path.startswith(GCS):  # an object's name may hold what a Folder's cannot
        bucket, _, name = path.removeprefix(GCS).partition("/")
        return _folder(GCS + bucket), name
    return _folder(os.path.dirname(path)), os.path.basename(path)


def locate_file(path: str | os.PathLike[str], advice: str) -> tuple[Folder, str]:
    """As `locate`, for a path as a user gives it. A folder is refused."""
    whole = Folder(path)
    folder, name = locate(str(whole))
    if not name or os.fspath(path).endswith("/") or (whole.local and whole.local.is_dir()):
        raise UserError(f"{path} is a folder{advice}")
    return folder, name


_folder = functools.lru_cache(maxsize=1024)(Folder)


class _Object(io.RawIOBase):
    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not (count := max(0, min(len(buffer), self._size - self._position))):
            return 0
        (buffer[:count],) = read_ranges([(self._path, self._position, self._position + count)])
        self._position += count
        return count
