"""Rows: what the model reads, what it should predict, and how much each prediction counts."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from k3jax.data.images import Picture

PADDING = 0  # the segment id of padding, which is never known by its tokens


class Item(NamedTuple):
    """A picture whose features replace `picture.tokens` placeholders from `start` on. The row's edges may cut it."""

    start: int
    picture: Picture


class Row(NamedTuple):
    tokens: Int[np.ndarray, " T"]
    targets: Int[np.ndarray, " T"]
    weights: Float[np.ndarray, " T"]  # of each target in the loss; a placeholder is never one
    segment_ids: Int[np.ndarray, " T"]  # at most T
    items: tuple[Item, ...] = ()  # in order


def empty_row(length: int) -> Row:
    tokens, targets = np.zeros((2, length), np.int32)
    return Row(tokens, targets, np.zeros(length, np.float32), np.full(length, PADDING, np.int32))
