"""The order in which a line's tokens are read: endless, shuffled, and known at any position in constant time.

Each epoch turns the line by a random offset, and cuts it into *lanes*, which it takes in a random order, a *group*
at a time. A *round* reads the next window of every lane of the group, so neighbouring rows come from far apart even
when documents are long. What is too short for a window comes last. A new stage starts a new round with its own
window, wherever each lane stands. So every token comes exactly once an epoch, across stages too, and nothing depends
on when the run will end.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from grain.experimental import index_shuffle

MIN_LANES, MAX_GROUP_LANES = 8, 2048
LONGEST_WINDOWS_A_LANE = 2


class _Leg(NamedTuple):
    """A stretch of the stream that begins a new round."""

    start: int
    stop: int
    window: int
    unread: np.ndarray  # of each lane of the group


class Order:
    def __init__(self, tokens: int, seed: Sequence[int], windows: Sequence[tuple[int, int]]) -> None:
        """`windows` gives each stage's first position in the stream, from 0 on, and its window length."""
        self._tokens, self._seed, self._windows = tokens, seed, dict(windows)
        self._lane_tokens = min(LONGEST_WINDOWS_A_LANE * max(size for _, size in windows), -(-tokens // MIN_LANES))
        self._lanes = -(-tokens // self._lane_tokens)  # the last is shorter, and stays last
        self._group_lanes = -(-self._lanes // -(-self._lanes // MAX_GROUP_LANES))
        self._legs = functools.lru_cache(maxsize=4)(self._plan_legs)
        self._shuffle = functools.lru_cache(maxsize=4)(self._draw)

    def read(self, position: int, count: int) -> list[tuple[int, int]]:
        """The starts and stops in the line that make up `count` tokens from `position` on."""
        spans: list[tuple[int, int]] = []
        end = position + count
        while position < end:
            epoch, within = divmod(position, self._tokens)
            group = within // (self._group_lanes * self._lane_tokens)
            leg = next(leg for leg in self._legs(epoch, group) if position < leg.stop)
            unread, lane, available = _take(leg.unread, leg.window, position - leg.start)
            start = (self._lane_end(epoch, group * self._group_lanes + lane) - int(unread[lane])) % self._tokens
            stop = start + min(available, min(end, leg.stop) - position, self._tokens - start)
            position += stop - start
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        return spans

    def _lane_end(self, epoch: int, turn: int) -> int:
        offset, seed = self._shuffle(epoch)
        if turn == self._lanes - 1:
            return offset
        # It is no permutation if `max_index` is a large power of 4. So that is odd, and a lane too many is passed by.
        shuffle = functools.partial(index_shuffle, max_index=(self._lanes - 2) | 1, seed=seed, rounds=4)
        if (lane := shuffle(turn)) == self._lanes - 1:
            lane = shuffle(lane)
        return offset + (lane + 1) * self._lane_tokens

    def _draw(self, epoch: int) -> list[int]:
        return np.random.default_rng([epoch, *self._seed]).integers([self._tokens, 2**32]).tolist()

    def _plan_legs(self, epoch: int, group: int) -> list[_Leg]:
        lanes = np.arange(group * self._group_lanes, min((group + 1) * self._group_lanes, self._lanes))
        unread = np.minimum(self._tokens - lanes * self._lane_tokens, self._lane_tokens)
        start = epoch * self._tokens + int(lanes[0]) * self._lane_tokens
        legs, end = [], start + int(unread.sum())
        while start < end:
            stage_start = max(first for first in self._windows if first <= start)
            window = self._windows[stage_start]
            # A group may begin inside a row. Finishing that row first lines later windows up with rows.
            row_end = start + (stage_start - start) % window
            stop = min(stop for stop in (*self._windows, row_end, end) if stop > start)
            legs.append(_Leg(start, stop, window, unread))
            start, unread = stop, _take(unread, window, stop - start)[0] if stop < end else unread
        return legs


def _take(unread: np.ndarray, window: int, count: int) -> tuple[np.ndarray, int, int]:
    """After `count` tokens: each lane's unread tokens, the lane whose turn it is, and the rest of that turn."""
    whole = unread - unread % window
    reaches = range(0, int(whole.max()) + 1, window)
    reach = reaches[bisect.bisect_right(reaches, count, key=lambda reach: np.minimum(whole, reach).sum()) - 1]
    in_rounds = np.minimum(whole, reach)
    turns = unread - whole if reach == reaches[-1] else np.minimum(whole - in_rounds, window)
    ahead = np.cumsum(turns) - (count - in_rounds.sum())  # how far each turn's end lies ahead
    lane = int(np.argmax(ahead > 0))
    return unread - in_rounds - np.clip(turns - ahead, 0, turns), lane, int(ahead[lane])
