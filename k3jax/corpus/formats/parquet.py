"""Parquet files, a few rows at a time."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet

from k3jax.corpus.formats.reader import BUFFER_BYTES, Reader, Record

MAX_ROWS = 256


class ParquetReader(Reader):
    unit = "row"

    def _read(self, stream: BinaryIO) -> Iterator[Record]:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        if not self._has_text_field(0, names := file.schema_arrow.names):
            return
        columns = [self._recipe.text_field, *(name for name in self._recipe.image_fields if name in names)]
        groups = self._piece.share(file.num_row_groups)
        self._before = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        for done, group in enumerate(groups, start=1):
            sizes = file.metadata.row_group(group)
            rows = min(max(1, BUFFER_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)), MAX_ROWS)
            for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                texts, *images = map(batch.column, columns)
                if texts.type in (pa.string(), pa.large_string()):  # as bytes, so that a bad one can be named
                    texts = texts.cast(pa.large_binary())
                for text, *pictures in zip(texts.to_pylist(), *(column.to_pylist() for column in images), strict=True):
                    self._number += 1
                    yield Record(self._number, text, next(filter(None, pictures), None))
            self._report(self._piece.size * done // len(groups))
