"""What a task returns: pieces of evidence, and questions about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from PIL import Image

from k3jax.errors import UserError


@dataclass(frozen=True)
class Drawing:
    """An image, or a clip of two to four frames."""

    frames: Sequence[Image.Image]
    shows: str  # what matters about it. The model never reads this; it tells puzzles apart where their pixels vary

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", tuple(self.frames))


@dataclass(frozen=True)
class Excerpt:
    """`Draw.text[start:stop]`, which moves here. It is still trained on, unless the background has pictures."""

    start: int
    stop: int


Piece = Sequence[int | str | Drawing | Excerpt]  # an int is a token, and a str is text


def _as_tuple(piece: Piece) -> Piece:
    """Text alone stays in one piece, and an iterator can be read again."""
    return (piece,) if isinstance(piece, str) else tuple(piece)


@dataclass(frozen=True)
class Question:
    prompt: Piece
    answer: int  # one token
    needs: Sequence[int]  # the pieces that it follows from, by their indices; none if it asks about an absence
    chance: float | None = None  # by default, that of the commonest answer among the questions not yet asked

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", _as_tuple(self.prompt))
        object.__setattr__(self, "needs", tuple(self.needs))
        if not isinstance(self.answer, Integral):
            raise UserError(f"an answer should be one token, such as a value (got {self.answer!r})")
        if self.chance is not None and not (isinstance(self.chance, Real) and 0 <= self.chance <= 1):
            raise UserError(f"a question's chance should be a number from 0 to 1 (got {self.chance!r})")


@dataclass(frozen=True)
class Puzzle:
    pieces: Sequence[Piece]
    questions: Sequence[Question]  # they are shuffled
    instruction: str = ""  # comes before them
    places: Sequence[float] | None = None  # where order matters: each piece's, from 0 to 1. Otherwise they are drawn
    any_order: bool = False  # it has places, but no answer depends on them

    def __post_init__(self) -> None:
        object.__setattr__(self, "pieces", tuple(map(_as_tuple, self.pieces)))
        object.__setattr__(self, "questions", tuple(self.questions))
        object.__setattr__(self, "places", None if self.places is None else tuple(self.places))
        indices = range(len(self.pieces))
        if not self.questions:
            raise UserError("a puzzle needs a question")
        for question in self.questions:
            if not all(index in indices for index in question.needs):
                raise UserError(f"a question needs pieces {question.needs}, and there are only {len(indices)}")
        if self.places is not None and not (len(self.places) == len(indices) and all(0 <= p <= 1 for p in self.places)):
            raise UserError(f"each of the {len(indices)} pieces needs a place from 0 to 1")
