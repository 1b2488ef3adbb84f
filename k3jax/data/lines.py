"""Lines: documents laid end to end, which can be read at any position. Rows are packed from their spans."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from k3jax.corpus.parts import Corpus
from k3jax.data.rows import PADDING, Item, Row, empty_row
from k3jax.tokenizers import Tokenizer


class Extent(NamedTuple):
    corpus: Corpus
    part: int
    start: int
    stop: int


class Line:
    def __init__(self, extents: Iterable[Extent]) -> None:
        self.extents = [extent for extent in extents if extent.stop > extent.start]
        self._starts = [0, *itertools.accumulate(extent.stop - extent.start for extent in self.extents)]
        self.tokens = self._starts[-1]

    def cut(self, start: int, stop: int) -> Iterator[Extent]:
        """Those of that stretch, as far as the line goes."""
        index, stop = bisect.bisect_right(self._starts, start) - 1, min(stop, self.tokens)
        while start < stop:
            extent, end = self.extents[index], min(stop, self._starts[index + 1])
            shift = extent.start - self._starts[index]
            yield Extent(extent.corpus, extent.part, start + shift, end + shift)
            start, index = end, index + 1


class Span(NamedTuple):
    line: Line
    start: int
    stop: int


def pack(spans: Sequence[Span], length: int, tokenizer: Tokenizer) -> Row:
    """A segment for each piece of a document, then padding. A target is the next token of the same document."""
    row, at, segment = empty_row(length), 0, PADDING + 1
    items: list[Item] = []
    for line, start, stop in spans:
        end = at + stop - start
        tokens = np.concatenate([corpus.tokens(*place) for corpus, *place in line.cut(start, stop + 1)])
        row.tokens[at:end], last_target = tokens[: end - at], at + len(tokens) - 1
        ends = np.flatnonzero(row.tokens[at:end] == tokenizer.end_of_document)
        sizes = np.diff(np.concatenate([[0], ends + 1, [end - at]]))
        row.segment_ids[at:end] = np.repeat(np.arange(segment, segment + len(sizes), dtype=np.int32), sizes)
        row.targets[at:last_target], row.weights[at:last_target] = tokens[1:], tokens[1:] != tokenizer.media.pad
        row.targets[at + ends], row.weights[at + ends] = 0, 0
        for extent in line.cut(start, stop):
            size = extent.stop - extent.start
            if extent.corpus.manifest.totals.pictures and (row.tokens[at : at + size] == tokenizer.media.pad).any():
                for first, picture in extent.corpus.items(*extent[1:]):
                    # The budget has room for two cut pictures, at the row's edges. Other cuts are rare.
                    if (first < 0 < at) or (first + picture.tokens > size and at + size < length):
                        first, picture = max(first, 0), picture.strip(max(-first, 0), size - first)
                    items.append(Item(at + first, picture))
            at += size
        segment = int(row.segment_ids[end - 1]) + 1
    return row._replace(items=tuple(items))
