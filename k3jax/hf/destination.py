"""The folder that a conversion writes to: new, large enough, and marked until it is whole. No JAX."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import humanize

from k3jax.errors import StorageError, UserError
from k3jax.hf.config import UNFINISHED_FILE
from k3jax.storage import Folder


def check_free(folder: Folder) -> None:
    if folder.local and not (existing := _nearest_existing(folder.local)).is_dir():
        raise UserError(f"{existing} is a file; choose another destination")
    if folder.read(UNFINISHED_FILE) is not None:
        raise UserError(f"{folder} holds a conversion that is still running or was killed; delete it, or name another")
    if any(folder.local.glob("*") if folder.local else folder.names()):
        raise UserError(f"{folder} is not empty, and nothing is overwritten; choose another destination")


def check_room(folder: Folder, size: int) -> None:
    if folder.local:
        free = shutil.disk_usage(_nearest_existing(folder.local)).free
        if free < size:
            raise UserError(f"{folder} needs {humanize.naturalsize(size)}, and {humanize.naturalsize(free)} are free")


@contextlib.contextmanager
def claim(folder: Folder, files: Sequence[str]) -> Iterator[None]:
    """Keeps other conversions out, and marks the folder as unfinished in case this process is killed."""
    absent = folder.read_versioned(UNFINISHED_FILE).version
    check_free(folder)
    if not folder.replace(UNFINISHED_FILE, absent, b"A conversion is writing to this folder, or was killed.\n"):
        raise UserError(f"another conversion is writing to {folder}")
    try:
        yield
    except BaseException:
        with contextlib.suppress(StorageError, UserError):  # then the mark stays
            for file in (*files, UNFINISHED_FILE):
                folder.write(file, None)
        raise
    folder.write(UNFINISHED_FILE, None)


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
