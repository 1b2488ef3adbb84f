"""The Grain datasets of a run: training batches by step, and held-out batches by stage."""

import enum
from collections.abc import Callable, Iterable
from fractions import Fraction

import grain

from k3jax.config import Config, Stage
from k3jax.config.timeline import Phase, Timeline
from k3jax.data.batch import Batch
from k3jax.data.corpus import Corpus
from k3jax.data.layout import BatchLayout
from k3jax.data.rows import Row
from k3jax.data.stream import TokenStream, pack
from k3jax.evidence.course import Course
from k3jax.tokenizers import Bytes


class _Seed(enum.IntEnum):
    """Keeps the run's random streams apart."""

    TEXT = 0
    BACKGROUND = 1
    TASK = 2
    HELD_OUT_TEXT = 3
    HELD_OUT_TASK = 4


class Pipeline:
    """Text rows and the backgrounds of evidence rows are two sources, each with its own epochs."""

    def __init__(self, config: Config, timeline: Timeline, corpus: Corpus) -> None:
        self._config, self.tokenizer = config, Bytes()
        self.courses = {stage: Course(stage, self.tokenizer, config.seed) for stage in config.stages}
        self._starts: dict[Phase, tuple[int, int]] = {}
        text = background = 0
        for phase in timeline.phases:
            self._starts[phase] = text, background
            evidence_tokens = _evidence_rows(phase.stage, phase.steps * phase.rows) * phase.stage.seq_len
            text, background = text + phase.tokens - evidence_tokens, background + evidence_tokens
        self._text, self._background = (
            TokenStream(
                corpus.training, (config.seed, seed), [(at[seed], p.stage.seq_len) for p, at in self._starts.items()]
            )
            for seed in (_Seed.TEXT, _Seed.BACKGROUND)
        )
        longest = max(stage.seq_len for stage in config.stages)
        self._held_out = TokenStream(corpus.held_out, (config.seed, _Seed.HELD_OUT_TEXT), [(0, longest)])
        self._held_out_tokens = min(config.evaluation.text_tokens, corpus.held_out.tokens)

    def training_batches(self, phase: Phase, steps: range, layout: BatchLayout) -> Iterable[Batch]:
        first = (steps.start - phase.steps_before - 1) * phase.rows
        rows = range(first, first + len(steps) * phase.rows)
        return batches(lambda row: self.training_row(phase, row), rows, phase.rows, layout)

    def training_row(self, phase: Phase, row: int) -> Row:
        """`row` counts from the phase's start. Evidence rows are spread evenly among the others."""
        stage, (text_start, background_start) = phase.stage, self._starts[phase]
        earlier = _evidence_rows(stage, row)
        if _evidence_rows(stage, row + 1) == earlier:
            return _text_row(self._text, text_start + (row - earlier) * stage.seq_len, stage.seq_len)
        text = _text_row(self._background, background_start + earlier * stage.seq_len, stage.seq_len)
        return self.courses[stage].training_row(text, row)

    def held_out_text(self, stage: Stage, layout: BatchLayout) -> Iterable[Batch]:
        """The same tokens at every stage, each once, so the last row may be padded."""
        stream, length, total = self._held_out, stage.seq_len, self._held_out_tokens

        def make_row(row: int) -> Row:
            return pack(stream.documents, stream.read(row * length, min(length, total - row * length)), length)

        return batches(make_row, range(-(-total // length)), layout.capacity, layout)

    def held_out_questions(self, stage: Stage, layout: BatchLayout) -> Iterable[Batch]:
        def make_row(row: int) -> Row:
            return self.courses[stage].evaluation_row(self.held_out_row(row, stage.seq_len), row)

        return batches(make_row, range(self._question_rows(stage)), layout.capacity, layout)

    def held_out_row(self, row: int, length: int) -> Row:
        """Full of held-out text, which repeats if it must."""
        return _text_row(self._held_out, row * length, length)

    def evaluation_tokens(self, stage: Stage) -> int:
        return (-(-self._held_out_tokens // stage.seq_len) + self._question_rows(stage)) * stage.seq_len

    def _question_rows(self, stage: Stage) -> int:
        return self.courses[stage].evaluation_rows(self._config.evaluation.questions)


def _evidence_rows(stage: Stage, rows: int) -> int:
    """How many of a stage's first `rows` rows are evidence rows. The very first is one."""
    return -(-rows * Fraction(str(stage.evidence.share)) // 1)


def _text_row(stream: TokenStream, position: int, length: int) -> Row:
    return pack(stream.documents, stream.read(position, length), length)


def batches(make_row: Callable[[int], Row], rows: range, size: int, layout: BatchLayout) -> Iterable[Batch]:
    firsts = grain.MapDataset.range(0, len(rows), size)
    batches = firsts.map(lambda first: layout.gather(make_row, rows[first : first + size]))
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4))
