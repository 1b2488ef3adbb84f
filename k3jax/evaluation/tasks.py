"""The accuracy on an evidence task, as a whole and by depth."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from k3jax.data.held_out import HeldOut
from k3jax.data.rows import Item, Row
from k3jax.evaluation.intervals import proportion
from k3jax.evaluation.results import DepthAccuracy, TaskAccuracy
from k3jax.evaluation.scorer import Scorer, Scores
from k3jax.evidence.course import Course
from k3jax.evidence.scatter import Asked

DEPTHS = 5


def task_accuracy(scorer: Scorer, held_out: HeldOut, course: Course, task: str, questions: int) -> TaskAccuracy:
    """On enough rows for this task's equal part of the course's `questions`."""
    length, numbers = scorer.layout.seq_len, course.evaluation_numbers(task, questions)

    def tally(change: Callable[[Row], Row]) -> Float[np.ndarray, "3 rows depths"]:
        def make(index: int) -> tuple[Row, Callable[[Scores], np.ndarray]]:
            sample = course.held_out_sample(held_out, numbers[index], length)
            return change(sample.row), functools.partial(_by_depth, sample.questions)

        return np.stack(scorer.rows(len(numbers), make)[0], axis=1)

    asked, right, chance = tally(lambda row: row)
    blanked = proportion(tally(blank)[1].sum(axis=1), asked.sum(axis=1)) if task in course.picture_tasks else None
    depths = [
        DepthAccuracy(
            start=depth / DEPTHS,
            stop=(depth + 1) / DEPTHS,
            accuracy=proportion(right[:, depth], asked[:, depth]),
            chance=float(chance[:, depth].sum() / count),
            questions=int(count),
        )
        for depth, count in enumerate(asked.sum(axis=0))
        if count
    ]
    accuracy, total = proportion(right.sum(axis=1), asked.sum(axis=1)), int(asked.sum())
    return TaskAccuracy(task, length, accuracy, float(chance.sum() / total), blanked, total, len(numbers), depths)


def blank(row: Row) -> Row:
    """The same tokens, with every picture black."""
    black = (Item(start, picture._replace(patches=np.zeros_like(picture.patches))) for start, picture in row.items)
    return row._replace(items=tuple(black))


def _by_depth(questions: Sequence[Asked], scores: Scores) -> Float[np.ndarray, "3 depths"]:
    """A row's questions, its right answers, and those that chance would give."""
    sums = np.zeros((3, DEPTHS))
    for question in questions:
        sums[:, int(question.depth * DEPTHS)] += 1, scores.correct[question.position], question.chance
    return sums
