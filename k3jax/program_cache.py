"""The compiled programs of `evaluate` and `generate`, in the user's cache, where they serve all models of one shape."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax

from k3jax.data.sources import user_cache
from k3jax.storage import Folder
from k3jax.training.compile_cache import cache_compilations
from k3jax.training.workdir import CACHE

MAX_BYTES = 2**30


@contextlib.contextmanager
def keep_programs() -> Iterator[None]:
    """Not on several hosts, which would need a cache that they share, nor where it cannot be written."""
    folder = Folder(user_cache())
    with contextlib.suppress(OSError):
        os.makedirs(folder / CACHE, exist_ok=True)
    if jax.process_count() > 1 or not os.access(folder / CACHE, os.W_OK):
        yield
        return
    trim(Path(folder / CACHE), MAX_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # the many small ones add up
    with cache_compilations(folder):
        yield


def trim(folder: Path, room: int) -> None:
    """Keeps the files that were read last, as far as they fit."""
    with contextlib.suppress(FileNotFoundError):  # another command is trimming it
        for file in sorted(folder.iterdir(), key=lambda file: -file.stat().st_atime):
            if (room := room - file.stat().st_size) < 0:
                file.unlink()
