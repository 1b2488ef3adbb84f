"""The pictures among a device's tokens, packed end to end in arrays of a fixed size."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from k3jax.config import PatchBudget
from k3jax.data.images import MAX_FRAMES, MERGE, PATCH, Picture
from k3jax.data.rows import Item

QUAD = MERGE**2  # the patches that one frame gives to one token
PATCH_VALUES = 3 * PATCH**2


class Capacity(NamedTuple):
    """In patches."""

    total: int
    item: int

    @classmethod
    def of(cls, budget: PatchBudget, seq_len: int, rows: int, shards: int) -> "Capacity":
        """The most that any of `shards` equal parts of `rows` joined rows can touch."""
        tokens, item = rows * seq_len // shards, min(budget.item or budget.row, budget.row)
        touched = min(rows, (seq_len - math.gcd(tokens, seq_len) + tokens - 1) // seq_len + 1)
        # Its piece of a row has at most two cut items, and the others lie within its tokens.
        by_tokens = QUAD * (budget.frames or MAX_FRAMES) * tokens + 2 * item * touched
        return cls(min(budget.row * touched, by_tokens), item)


class Piece(NamedTuple):
    """A picture whose first token lies at `start`. Only its features for the tokens of `shown` are used."""

    picture: Picture
    start: int
    shown: range

    @property
    def quads(self) -> int:
        return self.picture.grid[0] * self.picture.tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches:
    """Quads, in the order (item, row, column, frame), and then padding, which is all zeros."""

    pixels: Any  # uint8 [..., quads, 4 * 588]
    grids: Any  # [..., quads, 3]: the item's frames, and its rows and columns of tokens
    numbers: Any  # [..., quads]: of the quad within its item
    positions: Any  # [..., quads]: of the token that takes its features, or -1
    largest: int = dataclasses.field(metadata={"static": True})  # no item has more quads

    @classmethod
    def empty(cls, capacity: Capacity, *leading: int) -> "Patches":
        shape = (*leading, capacity.total // QUAD)
        grids, numbers, positions = (np.zeros((*shape, *more), np.int32) for more in ((3,), (), ()))
        return cls(np.zeros((*shape, QUAD * PATCH_VALUES), np.uint8), grids, numbers, positions, capacity.item // QUAD)

    def fill(self, pieces: Iterable[Piece], *index: int) -> None:
        """Writes the pieces into the empty arrays at `index`."""
        first, room = 0, self.numbers.shape[-1]
        for piece in pieces:
            if piece.quads > self.largest or first + piece.quads > room:
                raise ValueError(
                    f"a picture of {piece.quads * QUAD} patches, after {first * QUAD} others, is past the capacity "
                    f"of {self.largest * QUAD} for one and {room * QUAD} for all"
                )
            frames, rows, columns = piece.picture.grid
            where, grid = (*index, slice(first, first + piece.quads)), (frames, rows // MERGE, columns // MERGE)
            by_quad = piece.picture.patches.reshape(*grid[:2], MERGE, grid[2], MERGE, -1).transpose(1, 3, 0, 2, 4, 5)
            self.pixels[where].reshape(by_quad.shape)[...] = by_quad
            numbers = np.arange(piece.quads)
            positions = piece.start + numbers // frames
            used = (numbers % frames == 0) & (piece.shown.start <= positions) & (positions < piece.shown.stop)
            self.grids[where], self.numbers[where], self.positions[where] = grid, numbers, np.where(used, positions, -1)
            first += piece.quads


def cut(items: Sequence[Sequence[Item]], length: int, tokens: range) -> Iterator[Piece]:
    """What these `tokens` of joined rows of `length` show of each row's items. Positions count from the first."""
    for row in range(tokens.start // length, -(-tokens.stop // length)):
        offset = row * length - tokens.start
        for start, picture in items[row]:
            shown = range(
                max(offset + max(start, 0), 0), min(offset + min(start + picture.tokens, length), len(tokens))
            )
            if shown:
                yield Piece(picture, offset + start, shown)


def pack(items: Sequence[Sequence[Item]], length: int) -> Patches | None:
    """Each row's items, for `Model.embed` of [B, length] tokens. Sizes are powers of two, so that few are compiled."""
    if not (pieces := list(cut(items, length, range(len(items) * length)))):
        return None
    sizes = [piece.quads * QUAD for piece in pieces]
    patches = Patches.empty(Capacity(*(1 << (size - 1).bit_length() for size in (sum(sizes), max(sizes)))))
    patches.fill(pieces)
    return patches
