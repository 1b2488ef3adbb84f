"""Sets a puzzle in its background: the pieces at their places, and the questions at the end.

    text PIECE text PIECE text ... ASK instruction prompt answer prompt answer

The background's end makes room. If that cuts a picture, what is left of it comes after the questions.
"""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from k3jax.data.rows import PADDING, Item, Row, empty_row
from k3jax.evidence.background import Background
from k3jax.evidence.draw import spread
from k3jax.evidence.puzzle import Piece, Puzzle, Question
from k3jax.evidence.spelling import NEW, Spelled


class Asked(NamedTuple):
    """A question in a row."""

    prompt: range  # its positions
    answer: int
    chance: float  # the score of the best strategy that ignores the prompt
    needs: tuple[range, ...]  # the positions of the pieces that it follows from
    depth: float  # of the earliest of those, from 0 at the row's start to 1 at its end; 0 for an absence

    @property
    def position(self) -> int:
        """Whose target is the answer."""
        return self.prompt.stop - 1


class Sample(NamedTuple):
    """An evidence row, and where everything is in it."""

    task: str
    row: Row
    pieces: tuple[range, ...]  # in order
    questions: tuple[Asked, ...]
    drawings: dict[int, str]  # what the task's pictures show, by their `Item.start`


def shuffle(puzzle: Puzzle, rng: np.random.Generator) -> Puzzle:
    """With places, its pieces in their order, and its questions in a random one."""
    places = spread(rng, len(puzzle.pieces)) if puzzle.places is None else puzzle.places
    order = np.argsort(places, stable=True).tolist()
    ranks = np.argsort(order).tolist()
    questions = (puzzle.questions[index] for index in rng.permutation(len(puzzle.questions)).tolist())
    return Puzzle(
        [puzzle.pieces[index] for index in order],
        [replace(question, needs=[ranks[index] for index in question.needs]) for question in questions],
        puzzle.instruction,
        sorted(places),
    )


def script(puzzle: Puzzle, ask: int, questions: int) -> list[Piece]:
    """All that a row gains: the pieces, the opening of the questions, and the first of those, each with its answer."""
    opening: Piece = (ask, puzzle.instruction) if puzzle.instruction else (ask,)
    return [*puzzle.pieces, opening, *((*asked.prompt, asked.answer) for asked in puzzle.questions[:questions])]


def scatter(task: str, puzzle: Puzzle, spelled: Spelled, background: Background) -> Sample:
    """`puzzle` comes from `shuffle`, and `spelled` is its `script`. Only the text's own targets have weight."""
    length, pieces, sizes = len(background.row.tokens), len(puzzle.pieces), np.diff(spelled.bounds)
    is_moved = spelled.origins != NEW
    origins = np.full_like(spelled.origins, NEW)
    origins[is_moved] = background.text_positions[spelled.origins[is_moved]]
    kept, gaps = _make_room(background, origins[is_moved], length - len(origins))

    # Each piece goes to the last gap at or before its place.
    wanted = np.multiply(puzzle.places or (), gaps[-1] + 1)
    chosen = gaps[np.maximum(np.searchsorted(gaps, wanted, side="right") - 1, 0)]
    chosen = np.append(chosen, np.full(len(sizes) - pieces, gaps[-1]))
    new = np.repeat(chosen, sizes) + np.arange(len(origins))
    old = np.delete(np.arange(len(kept) + len(new)), new)

    row, weights = empty_row(length), np.zeros(length, np.float32)
    row.tokens[old], row.tokens[new] = background.row.tokens[kept], spelled.tokens
    weights[old] = background.weights(kept)
    if not background.has_pictures:  # or moved text might describe a picture that it has left behind
        weights[new] = background.weights(origins)
    weights[chosen + spelled.bounds[:-1]] = 0  # nothing foretells a piece
    row.targets[:-1], row.weights[:-1] = row.tokens[1:], weights[1:]
    row.segment_ids[: len(old) + len(new)] = PADDING + 1

    drawn = [(Item(int(new[item.start]), item.picture), shows) for item, shows in spelled.items]
    items = [*_follow(background.row.items, kept, old), *(item for item, _ in drawn)]
    spans = list(map(range, (chosen + spelled.bounds[:-1]).tolist(), (chosen + spelled.bounds[1:]).tolist()))
    return Sample(
        task,
        row._replace(items=tuple(sorted(items, key=lambda item: item.start))),
        tuple(spans[:pieces]),
        _locate(puzzle.questions, spans[pieces + 1 :], spans, length),
        {item.start: shows for item, shows in drawn},
    )


def _make_room(background: Background, moved: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the background that stay, and the indices among them where a piece may go."""
    staying = np.delete(np.arange(len(background.row.tokens)), moved)
    gaps = np.flatnonzero(background.has_gap_before[staying[: room + 1]])
    # A single picture may fill all the room. Then padding takes its place.
    return (staying[:room], gaps) if len(gaps) else (staying[:0], np.zeros(1, int))


def _follow(items: Sequence[Item], kept: np.ndarray, positions: np.ndarray) -> list[Item]:
    """Those that stay, where they are now. One may start before the row does."""
    firsts = np.searchsorted(kept, [item.start for item in items]).tolist()
    return [
        Item(item.start + int(positions[first] - kept[first]), item.picture)
        for item, first in zip(items, firsts, strict=True)
        if first < len(kept)
    ]


def _locate(questions: Sequence[Question], spans: list[range], pieces: list[range], length: int) -> tuple[Asked, ...]:
    to_come, located = collections.Counter(question.answer for question in questions), []
    for question, span in zip(questions, spans, strict=False):
        needs = tuple(pieces[index] for index in question.needs)
        chance = max(to_come.values()) / to_come.total() if question.chance is None else question.chance
        depth = min((piece.start for piece in needs), default=0) / length
        located.append(Asked(span[:-1], question.answer, chance, needs, depth))
        to_come[question.answer] -= 1
    return tuple(located)
