"""Runs rows through the model. A host builds only those that its devices read, and all hosts get every summary."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from k3jax.data.batch import Batch
from k3jax.data.layout import BatchLayout
from k3jax.data.pipeline import batches
from k3jax.data.rows import Row
from k3jax.model.probes import Activity
from k3jax.parallel.hosts import merged_from_all_hosts

Summary = TypeVar("Summary")


class Scores(NamedTuple):
    """Shaped like a batch's targets."""

    losses: Any
    correct: Any  # whether the target is the likeliest token


@dataclass(frozen=True)
class Scorer:
    layout: BatchLayout
    score: Callable[[Batch], tuple[Scores, Activity]]  # of this host's part, and of the whole batch

    def rows(
        self, count: int, make: Callable[[int], tuple[Row, Callable[[Scores], Summary]]]
    ) -> tuple[list[Summary], Activity]:
        """`make` gives a numbered row, and the function that sums up its scores."""
        layout, waiting, summaries, total = self.layout, {}, {}, None

        def make_row(number: int) -> Row:
            row, waiting[number] = make(number)
            return row

        for index, batch in enumerate(batches(make_row, range(count), layout.capacity, layout)):
            scores, activity = self.score(batch)
            by_row = (field.reshape(-1, layout.seq_len) for field in scores)
            for place, *own in zip(layout.own_places, *by_row, strict=True):
                if (number := index * layout.capacity + place) < count:
                    summaries[number] = waiting.pop(number)(Scores(*own))
            add = functools.partial(np.add, dtype=np.float64)
            total = activity if total is None else jax.tree.map(add, total, activity)
        assert total is not None
        summaries = merged_from_all_hosts(summaries)
        return [summaries[number] for number in range(count)], total
