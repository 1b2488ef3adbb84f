"""Files that are too large to hold: their sizes, writing them as streams, and those inside a checkpoint."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import tensorstore as ts

from k3jax.storage import CONTEXT, TIMEOUT_SECONDS, Folder, gcs_client

UPLOAD_BYTES = 2**25  # of one request
INDEX_CACHE_BYTES = 2**28


class LargeFiles(Folder):
    def sizes(self) -> dict[str, int]:
        """Of the files directly in this folder. Links count, as a Hugging Face cache consists of them."""
        if self.local:
            return {path.name: path.stat().st_size for path in self.local.glob("*") if path.is_file()}
        return {name: size for name, (size, _) in self.objects("").items() if "/" not in name}

    def write_stream(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        """The file is durable once this returns. Unlike `write`, a failure can leave some of it."""
        with self._explained():
            file = self._create(name)
        try:
            for part in parts:
                with self._explained():
                    for start in range(0, len(part), UPLOAD_BYTES):  # gcsfs copies what it is given
                        file.write(part[start : start + UPLOAD_BYTES])
                del part  # before the next is made
            with self._explained():
                if self.local:
                    file.flush()
                    os.fsync(file.fileno())
                file.close()
        finally:
            with contextlib.suppress(Exception):  # the first failure is the one to tell
                file.close()

    def _create(self, name: str) -> BinaryIO:
        if self.local:
            return open(self / name, "xb")
        return gcs_client(TIMEOUT_SECONDS).open(self / name, "wb", block_size=UPLOAD_BYTES)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # gcsfs raises nothing narrower
            raise self._explain(error, missing=False, denied=False) from None


class Database(Folder):
    """The files inside the OCDBT database in this folder, which is how Orbax keeps an item's chunks."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        context = ts.Context(CONTEXT | {"cache_pool": {"total_bytes_limit": INDEX_CACHE_BYTES}})
        spec = {"driver": "ocdbt", "base": self._spec}
        self._store = self.wait(ts.KvStore.open(spec, context=context))
