"""A corpus's arrays: Zarr 3 through TensorStore, in small checksummed chunks that lie in few files."""

from typing import Any

import numpy as np
import tensorstore as ts

from k3jax.errors import DAMAGE_STATUSES, UserError
from k3jax.storage import CONTEXT, Folder, brief

CHUNK_BYTES, CHUNKS_IN_A_FILE, CACHE_BYTES = 2**16, 1024, 2**25
ROWS_A_MARK = 256

_READING = ts.Context(CONTEXT | {"cache_pool": {"total_bytes_limit": CACHE_BYTES}})


def write_array(folder: Folder, name: str, values: np.ndarray) -> None:
    rows, columns = CHUNK_BYTES // (values.itemsize * int(np.prod(values.shape[1:]))), list(values.shape[1:])
    file_rows = rows * min(max(1, -(-len(values) // rows)), CHUNKS_IN_A_FILE)
    inner = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
    metadata = {
        "shape": list(values.shape),
        "data_type": values.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [file_rows, *columns]}},
        "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [rows, *columns], "codecs": inner}}],
    }
    spec = {
        "driver": "zarr3",
        "kvstore": folder.spec(name),
        "metadata": metadata,
        "store_data_equal_to_fill_value": True,
    }
    array = folder.wait(ts.open(spec, create=True, open=True, context=ts.Context(CONTEXT)))
    folder.wait(array.write(values, can_reference_source_data_indefinitely=True), timeout=None)


def write_table(folder: Folder, name: str, rows: np.ndarray) -> None:
    """Rows that begin with the start and the stop of a stretch of tokens, in order."""
    write_array(folder, name, rows)
    write_array(folder, f"{name}_marks", np.ascontiguousarray(rows[::ROWS_A_MARK, 0]))


class Array:
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        # By default, a missing file would read as zeros.
        options = {"fill_missing_data_reads": False, "recheck_cached_data": False}
        spec = {"driver": "zarr3", "kvstore": folder.spec(name), **options}
        self._array = self._wait(ts.open(spec, read=True, context=_READING))
        self._length = self._array.shape[0]

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._wait(self._array[start : self._length if stop is None else min(stop, self._length)].read())

    def _wait(self, future: Any) -> Any:
        try:
            return self._folder.wait(future)
        except OSError as error:
            cause = future.exception() if future.done() else None
            if not str(cause).startswith(DAMAGE_STATUSES):
                raise
            raise UserError(
                f"{self._folder / self._name} is damaged ({brief(cause or error)}); prepare it again"
            ) from None


class Table:
    """What `write_table` wrote."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._rows, self._marks = Array(folder, name), Array(folder, f"{name}_marks").read()

    def overlapping(self, start: int, stop: int) -> list[list[int]]:
        first, last = np.searchsorted(self._marks, [start + 1, stop]).tolist()
        rows = self._rows.read(max(first - 1, 0) * ROWS_A_MARK, last * ROWS_A_MARK)
        return rows[(rows[:, 0] < stop) & (rows[:, 1] > start)].tolist()
