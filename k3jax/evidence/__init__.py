"""Tasks that can be solved only from evidence scattered over the whole window. These names are all that one needs."""

from k3jax.evidence.draw import Draw
from k3jax.evidence.puzzle import Drawing, Excerpt, Puzzle, Question

__all__ = ["Draw", "Drawing", "Excerpt", "Puzzle", "Question"]
