"""The loss on held-out text, by source and by position."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from k3jax.data.held_out import TextSample
from k3jax.data.rows import Row
from k3jax.evaluation.intervals import mean
from k3jax.evaluation.results import PositionLoss, TextLoss
from k3jax.evaluation.scorer import Scorer, Scores
from k3jax.evidence.background import Background
from k3jax.model.probes import Activity

POWERS = 32  # of two, for the length of a target's context
# Keys in order, and for each its targets, their nats, their bytes, and the nats of those that have bytes.
Tally = tuple[Int[np.ndarray, " N"], Float[np.ndarray, "4 N"]]


def loss_by_source(scorer: Scorer, sample: TextSample) -> tuple[list[TextLoss], Activity]:
    """All sources together come first."""
    (keys, sums), activity = _tally(scorer, sample)
    documents, sums = _add_up(keys // POWERS, sums)
    sources = np.array([sample.source_at(start) for start in sample.documents[documents]])

    def describe(source: str | None, sums: np.ndarray) -> TextLoss:
        tokens, nats, sizes, text_nats = sums
        bits = mean(text_nats / np.log(2), sizes) if sizes.any() else None
        counts = int(tokens.sum()), int(sizes.sum()), len(tokens)
        return TextLoss(scorer.layout.seq_len, source, mean(nats, tokens), bits, *counts)

    each = [describe(source, sums[:, sources == source]) for source in np.unique(sources).tolist()]
    return [describe(None, sums), *each] if each else [], activity


def loss_by_position(scorer: Scorer, sample: TextSample) -> list[PositionLoss]:
    """In ranges that double."""
    (keys, sums), _ = _tally(scorer, sample)
    length, found = scorer.layout.seq_len, []
    for power in np.unique(keys % POWERS).tolist():
        tokens, nats = sums[:2, keys % POWERS == power]
        ends = 2**power // 2 + 1, min(2**power, length)
        found.append(PositionLoss(length, *ends, mean(nats, tokens), int(tokens.sum()), len(tokens)))
    return found


def _tally(scorer: Scorer, sample: TextSample) -> tuple[Tally, Activity]:
    """By document, and within it by the power of two."""
    length, documents = scorer.layout.seq_len, sample.documents

    def summarize(number: int, row: Row, scores: Scores) -> Tally:
        at, sizes = np.flatnonzero(row.weights), np.zeros(length, int)
        # A picture's caption is spelt in tokens of text, but no document holds it.
        text = Background(row._replace(tokens=row.targets), sample.tokenizer.media)
        sizes[text.text_positions] = sample.tokenizer.count_bytes(text.text)
        starts = np.flatnonzero(np.diff(row.segment_ids, prepend=-1))
        powers = np.frexp(at - starts[starts.searchsorted(at, "right") - 1])[1]
        keys = (documents.searchsorted(number * length + at, "right") - 1) * POWERS + powers
        nats = scores.losses[at]
        return _add_up(keys, np.stack([np.ones(len(at)), nats, sizes[at], nats * (sizes[at] > 0)]))

    def make(number: int) -> tuple[Row, Callable[[Scores], Tally]]:
        row = sample.row(number, length)
        return row, functools.partial(summarize, number, row)

    tallies, activity = scorer.rows(sample.rows(length), make)
    return _add_up(*map(np.hstack, zip(*tallies, strict=True))), activity


def _add_up(keys: np.ndarray, values: np.ndarray) -> Tally:
    unique, places = np.unique(keys, return_inverse=True)
    return unique, np.stack([np.bincount(places, column) for column in values])
