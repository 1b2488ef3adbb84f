"""Lines: documents laid end to end, which can be read at any position. Rows are packed from their spans."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from k3jax.corpus.parts import Corpus
from k3jax.data.rows import PADDING, Item, Row, empty_row
from k3jax.tokenizers import Tokenizer


class Extent(NamedTuple):
    corpus: Corpus
    part: int
    start: int
    stop: int


class Line:
    def __init__(self, corpora: Sequence[Corpus], extents: Int[np.ndarray, "N 4"]) -> None:
        """Each extent is a corpus's number, a part, a start and a stop."""
        self.corpora, self.extents = corpora, extents[extents[:, 3] > extents[:, 2]]
        self._starts = np.append(0, np.cumsum(self.extents[:, 3] - self.extents[:, 2]))
        self.tokens = int(self._starts[-1])

    @classmethod
    def join(cls, lines: Sequence["Line"]) -> "Line":
        return cls(lines[0].corpora, np.concatenate([line.extents for line in lines]))

    @classmethod
    def of(cls, corpus: Corpus) -> "Line":
        """All its documents."""
        sizes = corpus.manifest.part_tokens.sum(axis=1)
        return cls([corpus], np.stack(np.broadcast_arrays(0, np.arange(len(sizes)), 0, sizes), axis=1))

    def part(self, start: int, stop: int) -> "Line":
        starts = self.extents[:, 2:3]
        ends = np.clip(starts + [start, stop] - self._starts[:-1, None], starts, self.extents[:, 3:])  # noqa: RUF005
        return Line(self.corpora, np.hstack([self.extents[:, :2], ends]))

    def cut(self, start: int, stop: int) -> Iterator[Extent]:
        """Those of that stretch, as far as the line goes."""
        index, stop = int(self._starts.searchsorted(start, "right")) - 1, min(stop, self.tokens)
        while start < stop:
            corpus, part, first, _ = self.extents[index].tolist()
            shift, end = first - int(self._starts[index]), min(stop, int(self._starts[index + 1]))
            yield Extent(self.corpora[corpus], part, start + shift, end + shift)
            start, index = end, index + 1

    def read(self, start: int, stop: int) -> Int[np.ndarray, " T"]:
        return np.concatenate([corpus.tokens(*place) for corpus, *place in self.cut(start, stop)])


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
        tokens = line.read(start, stop + 1)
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
