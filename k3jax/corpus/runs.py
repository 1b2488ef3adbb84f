"""Runs: files of documents in the order of their hashes, which are merged a range of hashes at a time.

A *range* is all hashes with one prefix. A round merges groups of runs over one range into runs over its
subranges, so a worker never holds much more than one run, and equal documents meet in the end.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute

from k3jax.corpus.documents import SCHEMA, hash_prefixes
from k3jax.corpus.manifest import Dropped
from k3jax.files import read_ranges
from k3jax.storage import Folder

SUBRANGE_BITS = 6
HEADER_BYTES = 8 * (2**SUBRANGE_BITS + 2)


class Run(NamedTuple):
    documents: pa.Table  # in any order, with duplicates
    dropped: Dropped

    def order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows to keep, by hash, and their hashes' prefixes. It counts the others as dropped."""
        order = pyarrow.compute.sort_indices(self.documents, [("hash", "ascending")]).to_numpy()
        hashes = self.documents["hash"].combine_chunks().take(order)
        is_first = np.ones(len(order), bool)
        is_first[1:] = pyarrow.compute.not_equal(hashes[1:], hashes[:-1]).to_numpy(zero_copy_only=False)
        self.dropped.note("duplicate", count=int((~is_first).sum()))
        return order[is_first], hash_prefixes(self.documents)[order[is_first]]


def join(tables: Sequence[pa.Table], dropped: Dropped) -> Run:
    return Run(pa.concat_tables([SCHEMA.empty_table(), *tables]), dropped)


def write_run(folder: Folder, name: str, run: Run, prefix_bits: int) -> None:
    """The offsets of its sections, what was dropped, and an Arrow batch for each subrange."""
    order, prefixes = run.order()
    (documents,) = run.documents.combine_chunks().to_batches() or [pa.RecordBatch.from_pylist([], SCHEMA)]
    subranges = (prefixes << np.uint64(prefix_bits)) >> np.uint64(64 - SUBRANGE_BITS)
    bounds = np.searchsorted(subranges, np.arange(2**SUBRANGE_BITS + 1, dtype=np.uint64))
    counts = msgspec.json.encode(run.dropped)  # padded, as Arrow wants its batches aligned
    sections = [
        counts + b" " * (-len(counts) % 8),
        *(documents.take(order[a:b]).serialize() for a, b in itertools.pairwise(bounds)),
    ]
    offsets = np.cumsum([HEADER_BYTES, *map(len, sections)], dtype="<i8")
    folder.write(name, b"".join([offsets.tobytes(), *sections]))


def read_runs(paths: Sequence[str], subrange: int, bits: int) -> Run:
    """One of 2^bits subranges of each. The first takes along the counts of what was dropped."""
    count = 2 ** (SUBRANGE_BITS - bits)
    wanted = slice(1 + subrange * count if subrange else 0, 2 + (subrange + 1) * count)
    headers = [
        np.frombuffer(header, "<i8")[wanted] for header in read_ranges((path, 0, HEADER_BYTES) for path in paths)
    ]
    stretches = read_ranges((path, int(at[0]), int(at[-1])) for path, at in zip(paths, headers, strict=True))
    batches, dropped = [], Dropped()
    for offsets, content in zip(headers, map(pa.py_buffer, stretches), strict=True):
        sections = [content[start:stop] for start, stop in itertools.pairwise((offsets - offsets[0]).tolist())]
        batches += [pa.ipc.read_record_batch(section, SCHEMA) for section in sections[-count:]]
        if not subrange:
            dropped.add(msgspec.json.decode(sections[0], type=Dropped))
    return Run(pa.Table.from_batches(batches, SCHEMA), dropped)
