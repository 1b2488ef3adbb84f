"""What a step reads: rows laid end to end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3jax.data.rows import PADDING, Row


class Batch(NamedTuple):
    """Arrays of one shape: [T] for joined rows, and [micro-batches, groups of devices, tokens] for a step."""

    tokens: Any
    targets: Any
    weights: Any  # of each target in the loss
    segment_ids: Any


def join(rows: Sequence[Row]) -> Batch:
    """Lays rows end to end as one. No segment spans two of them, so they stay as separate as before."""
    length = len(rows[0].tokens)
    joined = Batch(*(np.concatenate([getattr(row, field) for row in rows]) for field in Batch._fields))
    offsets = np.repeat(np.arange(len(rows), dtype=np.int32) * length, length)
    return joined._replace(segment_ids=np.where(joined.segment_ids == PADDING, PADDING, joined.segment_ids + offsets))
