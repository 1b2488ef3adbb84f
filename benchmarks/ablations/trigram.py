"""The loss of a table of trigram counts on the text of a run's `val_loss`: what the quickstart has to beat."""

import numpy as np

from k3jax.data.lines import Span, pack
from k3jax.data.pipeline import Pipeline
from k3jax.data.rows import Row

DISCOUNT = 0.75


def trigram_loss(pipeline: Pipeline) -> float:
    """In nats a token. It is fitted on all the training text, with interpolated Kneser-Ney smoothing."""
    size = pipeline.tokenizer.vocab_size
    lines = [shelf.line for shelf in pipeline.shelves if shelf.line.tokens]
    seen = np.concatenate([_trigrams(pack([Span(x, 0, x.tokens)], x.tokens, pipeline.tokenizer), size) for x in lines])
    scored = _trigrams(pipeline.scored.row(0, pipeline.scored.tokens), size)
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


def _trigrams(row: Row, size: int) -> np.ndarray:
    """Each target with the two tokens before it, as one number."""
    tokens = row.tokens.astype(np.int64)
    return ((np.roll(tokens, 1) * size + tokens) * size + row.targets)[row.weights > 0]


def _count(values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered.searchsorted(asked, "right") - ordered.searchsorted(asked, "left")
