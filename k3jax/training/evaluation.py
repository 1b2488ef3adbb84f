"""What is measured at the end of a stage: the loss on held-out text, and the accuracy on each task."""

from collections.abc import Callable, Iterable

import numpy as np

from k3jax.config import Stage
from k3jax.data.batch import Batch
from k3jax.data.layout import BatchLayout
from k3jax.data.pipeline import Pipeline, batches
from k3jax.data.rows import Item, Row
from k3jax.parallel.hosts import merged_from_all_hosts
from k3jax.training.step import Scores


def evaluate_stage(
    pipeline: Pipeline, stage: Stage, questions: int, layout: BatchLayout, score: Callable[[Iterable[Batch]], Scores]
) -> dict[str, float]:
    course = pipeline.courses[stage]
    own_chances: dict[int, list[float]] = {}  # by row: a host builds only those that its devices read

    def make_row(number: int) -> Row:
        sample = course.evaluation_sample(pipeline.held_out_row(number, stage.seq_len), number)
        own_chances[number] = [question.chance for question in sample.questions]
        return sample.row

    def correct(numbers: range, change: Callable[[Row], Row] = lambda row: row) -> float:
        return score(batches(lambda number: change(make_row(number)), numbers, layout.capacity, layout)).correct

    text = score(pipeline.held_out_text(stage, layout))
    totals = np.zeros(3)
    by_task: dict[str, float] = {}
    for task in course.tasks:
        numbers = course.evaluation_numbers(task, questions)
        right, by_row = correct(numbers), merged_from_all_hosts(own_chances)
        chances = [chance for number in numbers for chance in by_row[number]]
        sums = right, sum(chances), len(chances)
        totals += sums
        by_task |= {f"{name}/{task}": value for name, value in _metrics(*sums).items()}
        if task in course.picture_tasks:
            by_task[f"evidence_blanked/{task}"] = correct(numbers, blank) / len(chances)
    return {"val_loss": text.loss / text.targets} | _metrics(*totals.tolist()) | by_task


def blank(row: Row) -> Row:
    """The same tokens, with every picture black."""
    black = (Item(start, picture._replace(patches=np.zeros_like(picture.patches))) for start, picture in row.items)
    return row._replace(items=tuple(black))


def _metrics(correct: float, by_chance: float, questions: float) -> dict[str, float]:
    return {
        "evidence_accuracy": correct / questions,
        "evidence_chance": by_chance / questions,
        "evidence_questions": round(questions),
    }
