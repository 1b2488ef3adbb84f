"""Which puzzles are kept for evaluation. A hash of the evidence decides, so none can be on both sides."""

import numpy as np
import xxhash

from k3jax.evidence.puzzle import Drawing, Excerpt, Puzzle

ONE_IN = 8


def is_held_out(puzzle: Puzzle, text: np.ndarray) -> bool:
    return fingerprint(puzzle, text) % ONE_IN == 0


def fingerprint(puzzle: Puzzle, text: np.ndarray) -> int:
    """No seed, stage, question, jitter of a picture or meaningless order has a say."""
    pieces = [repr([_meaning(element, text) for element in piece]) for piece in puzzle.pieces]
    if puzzle.places is None or puzzle.any_order:
        pieces.sort()
    else:
        pieces = [pieces[index] for index in np.argsort(puzzle.places, stable=True)]
    return xxhash.xxh3_64_intdigest("".join(pieces).encode())


def _meaning(element: int | str | Drawing | Excerpt, text: np.ndarray) -> int | str:
    if isinstance(element, Excerpt):
        return xxhash.xxh3_64_hexdigest(text[element.start : element.stop].astype("<i4"))
    if isinstance(element, Drawing):
        return element.shows
    return element if isinstance(element, str) else int(element)
