"""The loss of a table of trigram counts on a run's held-out text: what the quickstart has to beat."""

import numpy as np

from k3jax.data.lines import Line, Span, pack
from k3jax.data.pipeline import Pipeline

DISCOUNT = 0.75


def trigram_loss(pipeline: Pipeline) -> float:
    """In nats a token. It is fitted on all the training text, with interpolated Kneser-Ney smoothing."""
    size = pipeline.tokenizer.vocab_size
    seen = _trigrams(pipeline, [shelf.line for shelf in pipeline.shelves])
    scored = _trigrams(pipeline, [line for text in pipeline.texts.values() for line in text.held_out])
    # Below the top order, an n-gram counts once for each token that it has followed.
    bigrams = np.unique(seen) % size**2
    unigrams = np.unique(bigrams) % size
    chances = np.full(len(scored), 1 / size)
    for order, grams in enumerate((unigrams, bigrams, seen), start=1):
        asked = scored % size**order
        total, kinds = (_count(x // size, asked // size) for x in (grams, np.unique(grams)))
        kept = np.maximum(_count(grams, asked) - DISCOUNT, 0) + DISCOUNT * kinds * chances
        chances = np.where(total > 0, kept / np.maximum(total, 1), chances)
    return float(-np.log(chances).mean())


def _trigrams(pipeline: Pipeline, lines: list[Line]) -> np.ndarray:
    """Each target with the two tokens before it, as one number."""
    rows = [pack([Span(line, 0, line.tokens)], line.tokens, pipeline.tokenizer) for line in lines if line.tokens]
    tokens, targets, weights = (np.concatenate(field) for field in zip(*(row[:3] for row in rows), strict=True))
    size = np.int64(pipeline.tokenizer.vocab_size)
    return ((np.roll(tokens, 1) * size + tokens) * size + targets)[weights > 0]


def _count(values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered.searchsorted(asked, "right") - ordered.searchsorted(asked, "left")
