"""The pictures among a device's tokens, packed end to end in arrays of a fixed size."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from k3jax.data.images import MERGE, PATCH
from k3jax.data.rows import Item

QUAD = MERGE**2  # the patches that one frame gives to one token
PATCH_VALUES = 3 * PATCH**2


class Capacity(NamedTuple):
    """In patches, as multiples of 4."""

    total: int
    item: int

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Capacity":
        """Enough for these. Powers of two, so that few sizes are ever compiled."""
        sizes = [item.picture.grid[0] * item.picture.tokens * QUAD for item in items]
        return cls(*(1 << (size - 1).bit_length() for size in (sum(sizes), max(sizes))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches:
    """Quads, in the order (item, row, column, frame), and then padding, which is all zeros."""

    pixels: Any  # uint8 [..., quads, 4 * 588]
    grids: Any  # [..., quads, 3]: the item's frames, and its rows and columns of tokens
    numbers: Any  # [..., quads]: of the quad within its item
    starts: Any  # [..., quads]: the position of the item's first token, which may lie outside the device's
    largest: int = dataclasses.field(metadata={"static": True})  # no item has more quads

    @classmethod
    def empty(cls, capacity: Capacity, *leading: int) -> "Patches":
        shape = (*leading, capacity.total // QUAD)
        grids, numbers, starts = (np.zeros((*shape, *more), np.int32) for more in ((3,), (), ()))
        return cls(np.zeros((*shape, QUAD * PATCH_VALUES), np.uint8), grids, numbers, starts, capacity.item // QUAD)

    def fill(self, items: Iterable[Item], *index: int) -> None:
        """Writes the items into the empty arrays at `index`."""
        first = 0
        for start, picture in items:
            frames, rows, columns = picture.grid
            grid, quads = (frames, rows // MERGE, columns // MERGE), frames * picture.tokens
            if quads > self.largest or first + quads > self.numbers.shape[-1]:
                raise ValueError(
                    f"a picture of {quads * QUAD} patches after {first * QUAD} others is past the budget of "
                    f"{self.largest * QUAD} an item and {self.numbers.shape[-1] * QUAD} in all"
                )
            where = (*index, slice(first, first + quads))
            by_quad = picture.patches.reshape(frames, grid[1], MERGE, grid[2], MERGE, -1).transpose(1, 3, 0, 2, 4, 5)
            self.pixels[where].reshape(by_quad.shape)[...] = by_quad
            self.grids[where], self.numbers[where], self.starts[where] = grid, np.arange(quads), start
            first += quads


def pack(items: Sequence[Sequence[Item]], length: int) -> Patches | None:
    """The items of each row of a [B, length] array, which must hold them whole, for `Model.embed`."""
    joined = [Item(row * length + start, picture) for row, own in enumerate(items) for start, picture in own]
    if not joined:
        return None
    patches = Patches.empty(Capacity.of(joined))
    patches.fill(joined)
    return patches
