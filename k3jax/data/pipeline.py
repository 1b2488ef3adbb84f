"""The Grain datasets of a run: training batches by step, and its held-out text."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction

import grain

from k3jax.config import Config, Stage
from k3jax.config.timeline import Phase, Timeline
from k3jax.corpus.parts import Corpus
from k3jax.data.batch import Batch
from k3jax.data.held_out import HeldOut
from k3jax.data.layout import BatchLayout
from k3jax.data.lines import Span, pack
from k3jax.data.mixture import Dealer, shelf_weights, shelve
from k3jax.data.order import Order
from k3jax.data.rows import Row
from k3jax.evidence.course import Course
from k3jax.tokenizers import Tokenizer

BATCHES_AHEAD, THREADS_FOR_WAITING = 2, 16


class Pipeline:
    """Each row is one window of one shelf. An evidence row then has its task written into that text."""

    def __init__(
        self, config: Config, sources: Mapping[str, Sequence[Corpus]], tokenizer: Tokenizer, courses: Sequence[Course]
    ) -> None:
        self._config, self.tokenizer, phases = config, tokenizer, Timeline(config).phases
        self.sources = sources
        self.courses = dict(zip(config.stages, courses, strict=True))
        self.texts = {name: shelve(name, sources[name], config.stages) for name in sorted(sources)}
        self.shelves = [shelf for text in self.texts.values() for shelf in text.shelves]
        self.held_out = HeldOut(config, self.texts, tokenizer)
        self.scored = self.held_out.windows(config.evaluation.text_tokens)  # the same at every stage
        self._dealers = {phase: Dealer(shelf_weights(config.data, self.texts, phase.stage)) for phase in phases}
        self._starts, self._orders = [], []
        for number, shelf in enumerate(self.shelves):
            starts = itertools.accumulate((self.tokens_drawn(number, phase) for phase in phases), initial=0)
            self._starts.append(dict(zip(phases, starts, strict=False)))
            windows = [(start, phase.stage.seq_len) for phase, start in self._starts[-1].items()]
            self._orders.append(
                Order(shelf.line.tokens, [config.seed, shelf.min_length, *shelf.source.encode()], windows)
            )
        # Buckets keep a thread waiting, and images are decoded outside Python's lock.
        waits = any(
            not c.folder.local or c.manifest.megatron_files or c.manifest.totals.pictures
            for corpora in sources.values()
            for c in corpora
        )
        self._threads = THREADS_FOR_WAITING if waits else 1

    def training_batches(self, phase: Phase, steps: range, layout: BatchLayout) -> Iterable[Batch]:
        first = (steps.start - phase.steps_before - 1) * phase.rows
        rows = range(first, first + len(steps) * phase.rows)
        return batches(functools.partial(self.training_row, phase), rows, phase.rows, layout, self._threads)

    def training_row(self, phase: Phase, row: int) -> Row:
        """`row` counts from the phase's start. Evidence rows are spread evenly among the others."""
        if (text := self.background(phase, row)) is None:
            return self._text_row(phase, row, is_evidence=False)
        return self.courses[phase.stage].training_row(text, row)

    def background(self, phase: Phase, row: int) -> Row | None:
        """The text that an evidence row is set in. None for another row."""
        is_evidence = _evidence_rows(phase.stage, row + 1) > _evidence_rows(phase.stage, row)
        return self._text_row(phase, row, is_evidence) if is_evidence else None

    def tokens_drawn(self, shelf: int, phase: Phase, rows: int | None = None) -> int:
        """By the phase's first `rows` rows, or by all."""
        rows = phase.steps * phase.rows if rows is None else rows
        evidence = _evidence_rows(phase.stage, rows)
        return (
            sum(self._dealers[phase].count(shelf, count) for count in (evidence, rows - evidence)) * phase.stage.seq_len
        )

    def evaluation_tokens(self, stage: Stage) -> int:
        questions = self.courses[stage].evaluation_rows(self._config.evaluation.questions)
        return (self.scored.rows(stage.seq_len) + questions) * stage.seq_len

    def _text_row(self, phase: Phase, row: int, is_evidence: bool) -> Row:
        # The two kinds of row are dealt apart, or their periods could fall in step.
        evidence, length = _evidence_rows(phase.stage, row), phase.stage.seq_len
        shelf = self._dealers[phase].shelf_of(evidence if is_evidence else row - evidence)
        spans = self._orders[shelf].read(self._starts[shelf][phase] + self.tokens_drawn(shelf, phase, row), length)
        return pack([Span(self.shelves[shelf].line, *span) for span in spans], length, self.tokenizer)


def batches(
    make_row: Callable[[int], Row], rows: range, size: int, layout: BatchLayout, threads: int = 1
) -> Iterable[Batch]:
    """A batch of pictures is large. So the threads share its rows, and start more batches only if those are few."""
    at_once, firsts = -(-threads // len(layout.own_places)), grain.MapDataset.range(0, len(rows), size)
    gathered = firsts.map(lambda first: layout.gather(make_row, rows[first : first + size], -(-threads // at_once)))
    return gathered.to_iter_dataset(grain.ReadOptions(at_once, prefetch_buffer_size=max(at_once, BATCHES_AHEAD)))


def _evidence_rows(stage: Stage, rows: int) -> int:
    """How many of a stage's first `rows` rows are evidence rows. The very first is one."""
    share = _exactly(stage.evidence.share)
    return -(-rows * share.numerator // share.denominator)


@functools.cache
def _exactly(share: float) -> Fraction:
    return Fraction(str(share))
