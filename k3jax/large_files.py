"""Files that are too large to hold: read by ranges, and written as streams."""

import os
from collections.abc import Iterable, Iterator

import tensorstore as ts

from k3jax.errors import StorageError, UserError
from k3jax.storage import CONTEXT, REQUEST_SECONDS, Folder

UPLOAD_BYTES = 2**25  # of one request
INDEX_CACHE_BYTES = 2**28


class LargeFiles(Folder):
    def sizes(self) -> dict[str, int]:
        """Of the files directly in this folder. Links count, as a Hugging Face cache consists of them."""
        if self.local:
            return {path.name: path.stat().st_size for path in self.local.glob("*") if path.is_file()}
        return {name: size for name, (size, _) in self.objects("").items() if "/" not in name}

    def read_ranges(self, ranges: Iterable[tuple[str, int, int | None]]) -> Iterator[bytes | None]:
        """Concurrently, each given as (name, start, length). A length of None reaches the end."""
        readings = [
            self._store.read(name, byte_range=slice(start, None if length is None else start + length))
            for name, start, length in ranges
        ]
        for reading in readings:
            result = self.wait(reading, timeout=None)
            yield result.value if result.state == "value" else None

    def write_stream(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        """The file is durable once this returns. Unlike `write`, a failure can leave some of it."""
        try:
            (self._write_to_disk if self.local else self._upload)(self / name, parts)
        except (UserError, StorageError):
            raise
        except Exception as error:
            raise self._explain(error, missing=False, denied=False) from error

    @staticmethod
    def _write_to_disk(path: str, parts: Iterable[bytes | memoryview]) -> None:
        with open(path, "xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())

    @staticmethod
    def _upload(url: str, parts: Iterable[bytes | memoryview]) -> None:
        import gcsfs

        client = gcsfs.GCSFileSystem(requests_timeout=4 * REQUEST_SECONDS, use_listings_cache=False)
        with client.open(url, "wb", block_size=UPLOAD_BYTES) as file:
            for part in parts:
                for start in range(0, len(part), UPLOAD_BYTES):  # it copies what it is given
                    file.write(part[start : start + UPLOAD_BYTES])
                del part  # before the next is made


class Database(LargeFiles):
    """The files inside the OCDBT database in this folder, which is how Orbax keeps an item's chunks."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        context = ts.Context(CONTEXT | {"cache_pool": {"total_bytes_limit": INDEX_CACHE_BYTES}})
        spec = {"driver": "ocdbt", "base": self._store.spec().to_json()}
        self._store = self.wait(ts.KvStore.open(spec, context=context))
