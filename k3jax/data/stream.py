"""An endless, shuffled stream of tokens that can be read at any position.

Each epoch lays the documents end to end in a new order, and cuts that line into equal lanes. A *round*
takes the next window from every lane, so neighbouring rows come from far apart even when documents are
long. A new stage starts a new round with its own window, wherever each lane stands. So every token
comes exactly once an epoch, across stages too, and nothing depends on when the run will end.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from k3jax.data.corpus import Documents
from k3jax.data.rows import PADDING, Row, empty_row

MIN_LANES, MAX_LANES = 8, 512

Piece = tuple[int, int, int]  # a document, and the start and stop of a slice of it


class TokenStream:
    def __init__(self, documents: Documents, seed: Sequence[int], windows: Sequence[tuple[int, int]]) -> None:
        """`windows` gives each stage's first position in the stream, from 0 on, and its window length."""
        self.documents = documents
        self._seed, self._windows = seed, dict(windows)
        self._order = functools.lru_cache(maxsize=4)(self._shuffle)
        self._legs = functools.lru_cache(maxsize=4)(self._plan_legs)
        # A lane's end cuts a document, so a small corpus gets fewer lanes, with room for long windows.
        lanes = min(max(documents.tokens // (2 * max(window for _, window in windows)), MIN_LANES), MAX_LANES)
        turn_order = np.random.default_rng(seed).permutation(lanes)
        self._lane_ends = (turn_order + 1) * documents.tokens // lanes
        self._lane_sizes = self._lane_ends - turn_order * documents.tokens // lanes

    def read(self, position: int, count: int) -> list[Piece]:
        """The slices of documents that make up `count` tokens from `position` on."""
        pieces: list[Piece] = []
        end = position + count
        while position < end:
            epoch = position // self.documents.tokens
            leg_start, leg_stop, window, unread = next(leg for leg in self._legs(epoch) if position < leg[1])
            unread, lane, available = _take(unread, window, position - leg_start)
            offset, length = int(self._lane_ends[lane] - unread[lane]), min(available, min(end, leg_stop) - position)
            for document, start, stop in self._slices(epoch, offset, offset + length):
                if pieces and pieces[-1][0] == document and pieces[-1][2] == start:
                    start = pieces.pop()[1]
                pieces.append((document, start, stop))
            position += length
        return pieces

    def _plan_legs(self, epoch: int) -> list[tuple[int, int, int, np.ndarray]]:
        """The stretches of an epoch that each begin a new round: start, stop, window, and each lane's unread tokens."""
        start, end = epoch * self.documents.tokens, (epoch + 1) * self.documents.tokens
        legs, unread = [], self._lane_sizes
        while start < end:
            stage_start = max(first for first in self._windows if first <= start)
            window = self._windows[stage_start]
            # An epoch may begin inside a row. Finishing that row first lines later windows up with rows.
            row_end = start + (stage_start - start) % window
            stop = min(stop for stop in (*self._windows, row_end, end) if stop > start)
            legs.append((start, stop, window, unread))
            start, unread = stop, _take(unread, window, stop - start)[0] if stop < end else unread
        return legs

    def _slices(self, epoch: int, start: int, stop: int) -> Iterator[Piece]:
        order, starts = self._order(epoch)
        index = bisect.bisect_right(starts, start) - 1
        while start < stop:
            end = min(stop, starts[index + 1])
            yield order[index], start - starts[index], end - starts[index]
            start, index = end, index + 1

    def _shuffle(self, epoch: int) -> tuple[list[int], list[int]]:
        order = np.random.default_rng([*self._seed, epoch]).permutation(len(self.documents.lengths))
        return order.tolist(), [0, *np.cumsum(self.documents.lengths[order]).tolist()]


def _take(unread: np.ndarray, window: int, count: int) -> tuple[np.ndarray, int, int]:
    """After `count` tokens in rounds: each lane's unread tokens, the lane whose turn it is, and its turn's rest."""
    reaches = range(0, int(unread.max()), window)
    reach = reaches[bisect.bisect_right(reaches, count, key=lambda reach: np.minimum(unread, reach).sum()) - 1]
    in_whole_rounds = np.minimum(unread, reach)
    turns = np.minimum(unread - in_whole_rounds, window)
    ahead = np.cumsum(turns) - (count - in_whole_rounds.sum())  # how far each turn's end lies ahead
    lane = int(np.argmax(ahead > 0))
    return unread - in_whole_rounds - np.clip(turns - ahead, 0, turns), lane, int(ahead[lane])


def pack(documents: Documents, pieces: Sequence[Piece], length: int) -> Row:
    """One segment a piece, then padding. A target is the next token of the same document, if it has one."""
    row, start = empty_row(length), 0
    for segment, (document, first, stop) in enumerate(pieces, start=PADDING + 1):
        tokens = documents.read(document, first, stop + 1)
        end, last_target = start + stop - first, start + len(tokens) - 1
        row.tokens[start:end], row.segment_ids[start:end] = tokens[: stop - first], segment
        row.targets[start:last_target], row.weights[start:last_target] = tokens[1:], 1
        start = end
    return row
