"""What a step reads: rows laid end to end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3jax.data.patches import Patches
from k3jax.data.rows import PADDING, Row


class Batch(NamedTuple):
    """Arrays of one shape: [T] for joined rows, and [micro-batches, groups of devices, tokens] for a step."""

    tokens: Any
    targets: Any
    weights: Any  # of each target in the loss
    segment_ids: Any
    patches: Patches | None = None  # with quads in place of tokens, each context shard's after the one before


def join(rows: Sequence[Row]) -> Batch:
    """Lays rows end to end as one, without their pictures. No segment spans two of them, so they stay separate."""
    length = len(rows[0].tokens)
    tokens, targets, weights, segment_ids = map(np.concatenate, zip(*(row[:4] for row in rows), strict=True))
    offsets = np.repeat(np.arange(len(rows), dtype=np.int32) * length, length)
    return Batch(tokens, targets, weights, np.where(segment_ids == PADDING, PADDING, segment_ids + offsets))
