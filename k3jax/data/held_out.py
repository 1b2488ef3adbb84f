"""Samples of the held-out text. No seed or stage has a say, so all runs on the same data are scored on the same."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Int

from k3jax.config import Config
from k3jax.data.lines import Line, Span, pack
from k3jax.data.mixture import SourceText, source_weights
from k3jax.data.rows import Row
from k3jax.tokenizers import Tokenizer

POOL_TOKENS = 2**26  # from which whole rows are drawn
WINDOWS, MIN_WINDOW = 32, 1024  # of each corpus: more reach more documents, and longer ones give more context
SEARCH_TOKENS, SEARCH_THREADS = 2**16, 16
GOLDEN = 0x9E3779B97F4A7C15  # of 2**64. However many of its multiples are taken, they lie evenly


class TextSample:
    """Spans of held-out lines, laid end to end."""

    def __init__(self, spans: Sequence[Span], sources: Mapping[Line, str], tokenizer: Tokenizer) -> None:
        self._spans, self._sources, self.tokenizer = spans, sources, tokenizer
        self._starts = [0, *itertools.accumulate(span.stop - span.start for span in spans)]
        self.tokens = self._starts[-1]

    def rows(self, length: int) -> int:
        return -(-self.tokens // length)

    def row(self, number: int, length: int) -> Row:
        """Each token is in one row, so the last may be padded."""
        return pack(self.spans(number * length, min((number + 1) * length, self.tokens)), length, self.tokenizer)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Past its end, the sample starts again."""
        spans = []
        while start < stop:
            index = bisect.bisect_right(self._starts, at := start % self.tokens) - 1
            line, first, _ = self._spans[index]
            first, count = first + at - self._starts[index], min(stop - start, self._starts[index + 1] - at)
            spans.append(Span(line, first, first + count))
            start += count
        return spans

    def source_at(self, position: int) -> str:
        return self._sources[self._spans[bisect.bisect_right(self._starts, position) - 1].line]

    @functools.cached_property
    def documents(self) -> Int[np.ndarray, " N"]:
        """Where each begins. One that reaches from a span into the next counts once."""

        def starts_in(index: int) -> np.ndarray:
            span, before = self._spans[index], self._spans[index - 1]
            gap = Span(span.line, before.stop, span.start)
            is_new = not index or before.line is not span.line or any(map(len, self._after_ends(gap)))
            return self._starts[index] + np.concatenate([np.zeros(int(is_new), int), *self._after_ends(span)])

        with ThreadPoolExecutor(SEARCH_THREADS) as pool:  # buckets keep a thread waiting
            return np.unique(np.concatenate(list(pool.map(starts_in, range(len(self._spans))))))

    def _after_ends(self, span: Span) -> Iterator[np.ndarray]:
        """The places in it that follow a document's end, a block at a time."""
        for start in range(span.start, span.stop, SEARCH_TOKENS):
            tokens = span.line.read(start, min(start + SEARCH_TOKENS, span.stop))
            yield start - span.start + 1 + np.flatnonzero(tokens == self.tokenizer.end_of_document)


class HeldOut:
    """Each source has its share of the whole run, as far as its held-out text goes."""

    def __init__(self, config: Config, texts: dict[str, SourceText], tokenizer: Tokenizer) -> None:
        self._tokenizer, self._shares = tokenizer, dict[Line, float]()
        self._sources = {line: name for name, text in texts.items() for line in text.held_out}
        weights = [(stage.share, source_weights(config.data, texts, stage)) for stage in config.stages]
        for name, text in texts.items():
            share = sum(part * weight[name] for part, weight in weights) / sum(part for part, _ in weights)
            held = sum(line.tokens for line in text.held_out)
            self._shares |= {line: share * (line.tokens / held) for line in text.held_out}
        self._pool = self._sample(self._prefixes(POOL_TOKENS))

    def windows(self, tokens: int) -> TextSample:
        """Spread evenly over each corpus, so that long documents do not leave only a few."""
        spans = []
        for line, _, quota in self._prefixes(tokens):
            count = 1 if quota == line.tokens else min(max(quota // MIN_WINDOW, 1), WINDOWS)
            for window in range(count):
                skipped = (line.tokens - quota) * window // count
                spans.append(Span(line, skipped + quota * window // count, skipped + quota * (window + 1) // count))
        return self._sample(spans)

    def whole_rows(self, tokens: int, length: int) -> TextSample:
        """Each is one stretch of text, however long."""
        pool = self._sample(self._prefixes(max(tokens, POOL_TOKENS)))
        rows = min(-(-tokens // length), pool.rows(length))
        starts = (pool.rows(length) * row // rows * length for row in range(rows))
        return self._sample([span for start in starts for span in pool.spans(start, min(start + length, pool.tokens))])

    def background(self, number: int, length: int) -> Row:
        """Full of text, which repeats if it must."""
        start = (number * GOLDEN % 2**64) * self._pool.tokens >> 64
        return pack(self._pool.spans(start, start + length), length, self._tokenizer)

    def _prefixes(self, tokens: int) -> list[Span]:
        """Lines are in the order of hashes, so these are a fair sample."""
        shares = self._shares.items()
        return [Span(line, 0, min(line.tokens, max(round(tokens * share), 1))) for line, share in shares if share]

    def _sample(self, spans: Sequence[Span]) -> TextSample:
        return TextSample(spans, self._sources, self._tokenizer)
