"""Which source each row of a stage comes from."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3jax.config import Data, Stage
from k3jax.corpus.manifest import SHELF_LENGTHS
from k3jax.corpus.parts import Corpus
from k3jax.data.lines import Line
from k3jax.errors import UserError

MIN_TOKENS, MIN_HELD_OUT_TOKENS, MIN_CUT_TOKENS = 100, 256, 4096
MIN_SHELF_WINDOWS = 2


class Shelf(NamedTuple):
    """A source's documents of some lengths. It has its own epochs."""

    source: str
    min_length: int
    line: Line


class SourceText(NamedTuple):
    shelves: list[Shelf]  # one, unless a stage upsamples long documents
    held_out: list[Line]  # of each corpus

    @property
    def tokens(self) -> int:
        return sum(shelf.line.tokens for shelf in self.shelves)


def shelve(name: str, corpora: Sequence[Corpus], stages: Sequence[Stage]) -> SourceText:
    """A shelf must fill a few of the longest rows, or else it stays with the shorter documents."""
    held_out, *by_length = (Line(corpora, extents) for extents in _extents(corpora))
    if (tokens := sum(line.tokens for line in (held_out, *by_length))) < MIN_TOKENS:
        raise UserError(f"the source {name} holds only {tokens} tokens; it needs at least {MIN_TOKENS}")
    held = [Line(corpora, held_out.extents[held_out.extents[:, 0] == number]) for number in range(len(corpora))]
    share = round(corpora[0].manifest.held_out * tokens)
    if held_out.tokens > 0.9 * tokens:
        held, by_length[0] = [], Line.join([held_out, by_length[0]])
    if sum(line.tokens for line in held) <= min(share // 4, MIN_HELD_OUT_TOKENS):  # too few documents to split by hash
        index, line = max(enumerate(by_length), key=lambda found: found[1].tokens)
        cut = min(max(share, min(tokens // 20, MIN_CUT_TOKENS)), line.tokens // 2)
        held, by_length[index] = [*held, line.part(0, cut)], line.part(cut, line.tokens)

    wanted = {stage.long_documents.min_tokens for stage in stages if stage.long_documents.factor != 1}
    enough, shelves, stop = MIN_SHELF_WINDOWS * max(stage.seq_len for stage in stages), list[Shelf](), len(by_length)
    for index, least in reversed(list(enumerate(SHELF_LENGTHS))):
        shorter, these = (sum(line.tokens for line in lines) for lines in (by_length[:index], by_length[index:stop]))
        if these and (not shorter or (least in wanted and min(these, shorter) >= enough)):
            line = Line.join(by_length[index:stop])
            shelves, stop = [Shelf(name, least if shorter else 0, line), *shelves], index
    return SourceText(shelves, [line for line in held if line.tokens])


def _extents(corpora: Sequence[Corpus]) -> np.ndarray:
    """Of each shelf of all their parts, as `Line` takes them."""
    tables = []
    for number, corpus in enumerate(corpora):
        sizes = corpus.manifest.part_tokens.T
        stops = sizes.cumsum(axis=0)
        tables.append(np.stack(np.broadcast_arrays(number, np.arange(sizes.shape[1]), stops - sizes, stops), axis=-1))
    return np.concatenate(tables, axis=1)


def source_weights(data: Data, texts: dict[str, SourceText], stage: Stage) -> dict[str, float]:
    given = {source.name: source.stage_weights.get(stage.name, source.weight) for source in data.sources}
    weights = {name: text.tokens if (weight := given.get(name)) is None else weight for name, text in texts.items()}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def shelf_weights(data: Data, texts: dict[str, SourceText], stage: Stage) -> list[float]:
    """Upsampling moves weight within a source, and leaves the source's own as it is."""
    weights, long = [], stage.long_documents
    for name, weight in source_weights(data, texts, stage).items():
        sizes = [s.line.tokens * (long.factor if s.min_length >= long.min_tokens else 1) for s in texts[name].shelves]
        weights += [weight * size / sum(sizes) for size in sizes]
    return weights


class Dealer:
    """Deals rows to shelves as evenly as their weights allow, by halving the shelves again and again."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._totals = [0, *itertools.accumulate(round(weight * 2**52) for weight in weights)]

    def shelf_of(self, row: int) -> int:
        first, stop = 0, len(self._totals) - 1
        while (middle := (first + stop) // 2) > first:
            before, with_it = (self._first_half(first, middle, stop, rows) for rows in (row, row + 1))
            first, stop, row = (first, middle, before) if with_it > before else (middle, stop, row - before)
        return first

    def count(self, shelf: int, rows: int) -> int:
        """How many of the first `rows` rows it gets."""
        first, stop = 0, len(self._totals) - 1
        while rows and (middle := (first + stop) // 2) > first:
            half = self._first_half(first, middle, stop, rows)
            first, stop, rows = (first, middle, half) if shelf < middle else (middle, stop, rows - half)
        return rows

    def _first_half(self, first: int, middle: int, stop: int, rows: int) -> int:
        part, whole = (self._totals[end] - self._totals[first] for end in (middle, stop))
        return (2 * rows * part + whole) // (2 * whole)
