"""The row that a puzzle is set in."""

import numpy as np
from jaxtyping import Bool, Int

from k3jax.data.rows import Row
from k3jax.tokenizers import Media


class Background:
    def __init__(self, row: Row, media: Media) -> None:
        self.row = row
        is_text = ~_in_pictures(row, media)
        self.text_positions = np.flatnonzero(is_text)
        self.text = row.tokens[is_text]
        self.has_pictures = not is_text.all()
        self.has_gap_before = is_text | (row.tokens == media.begin)
        same_document = row.segment_ids[:-1] == row.segment_ids[1:]
        self._weights = np.append(np.float32(0), row.weights[:-1] * same_document)  # of each token as a target

    def weights(self, positions: Int[np.ndarray, " T"]) -> np.ndarray:
        """Of these tokens as targets, in this order: only one that still follows its own predecessor counts."""
        return self._weights[positions] * np.append(False, positions[1:] == positions[:-1] + 1)[: len(positions)]


def _in_pictures(row: Row, media: Media) -> Bool[np.ndarray, " T"]:
    """From `begin` to `end`, or to the edge of the segment that cuts them off."""
    is_marker = np.logical_or.reduce([row.tokens == marker for marker in media])
    if not len(markers := np.flatnonzero(is_marker)):
        return is_marker
    # What is not a marker is the caption, which lies after `begin` and before `content`.
    passed = np.cumsum(is_marker)
    opened, closed = (
        np.pad(np.where(row.tokens[markers] == marker, row.segment_ids[markers], -1), 1, constant_values=-1)
        for marker in (media.begin, media.content)
    )
    return is_marker | (opened[passed] == row.segment_ids) | (closed[passed + 1] == row.segment_ids)
