"""Draws the puzzles of one task: for training or for evaluation, never for both, and only those that fit."""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator

import numpy as np

from k3jax.config import PatchBudget, Stage, Task
from k3jax.config.evidence import Code
from k3jax.data.rows import Row
from k3jax.errors import UserError, suggest
from k3jax.evidence import picture_tasks, text_tasks
from k3jax.evidence.background import Background
from k3jax.evidence.draw import Draw, Symbols, check_range
from k3jax.evidence.held_out import is_held_out
from k3jax.evidence.puzzle import Puzzle
from k3jax.evidence.scatter import Sample, scatter, script, shuffle
from k3jax.evidence.spelling import Spelled, spell_pieces
from k3jax.tokenizers import Tokenizer

BUILT_IN: dict[str, Callable[..., Puzzle]] = {
    "recall": text_tasks.recall,
    "chain": text_tasks.chain,
    "latest": text_tasks.latest,
    "count": text_tasks.count,
    "order": text_tasks.order,
    "parts": text_tasks.parts,
    "picture_recall": picture_tasks.picture_recall,
    "picture_chain": picture_tasks.picture_chain,
    "picture_count": picture_tasks.picture_count,
    "motion": picture_tasks.motion,
}
TRIALS, ATTEMPTS = 16, 1000
MAX_FACTS, MAX_TRIAL_TOKENS = 1024, 2**20


class Setter:
    """Trial puzzles show what the task needs, and raise UserError now for whatever would fail in a run."""

    def __init__(self, task: Task, stage: Stage, tokenizer: Tokenizer) -> None:
        self.task, self._tokenizer, self._setting = task, tokenizer, f"stages.{stage.name}.evidence.tasks.{task.name}"
        self._facts, self._symbols = task.facts or stage.evidence.facts, Symbols.of(tokenizer, stage.evidence.symbols)
        rng = np.random.default_rng(0)
        text = rng.integers(256, size=min(stage.seq_len, MAX_TRIAL_TOKENS), dtype=np.int32)
        with self._explained():
            check_range("facts", self._facts, 1, MAX_FACTS)
            self._function = _find_function(task)
            trials = [self._try(rng, trial) for trial in (np.zeros_like(text), text[:0], *[text] * (TRIALS - 2))]
            sides = itertools.groupby(is_held_out(self._draw(rng, text), text) for _ in range(ATTEMPTS))
            if len(list(itertools.islice(sides, 2))) < 2:
                raise UserError("it has too few different puzzles to hold some out; give it more facts or symbols")
        tokens, questions, patches = zip(*trials, strict=True)
        self._window, self.evaluation_questions, self.patches = max(tokens) + 1, min(questions), widest(*patches)

    def check_window(self, length: int) -> None:
        if length < self._window:
            raise UserError(
                f"{self._setting}: {self._facts} facts need a window of {self._window}, not {length}; "
                "lower its facts, or set its weight to 0"
            )

    def sample(self, text: Row, rng: np.random.Generator, held_out: bool) -> Sample:
        background = Background(text, self._tokenizer.media)
        with self._explained():
            for _ in range(ATTEMPTS):
                if is_held_out(puzzle := self._draw(rng, background.text), background.text) != held_out:
                    continue
                puzzle = shuffle(puzzle, rng)
                spelled = self._spell(puzzle, background.text, held_out)
                if len(spelled.tokens) < len(text.tokens) and widest(spelled.patches, self.patches) == self.patches:
                    return scatter(self.task.name, puzzle, spelled, background)
            raise UserError(f"none of {ATTEMPTS} puzzles fits a row of {len(text.tokens)} tokens")

    def _try(self, rng: np.random.Generator, text: np.ndarray) -> tuple[int, int, PatchBudget]:
        spelled = self._spell(puzzle := self._draw(rng, text), text, held_out=False)
        return len(spelled.tokens), _questions(puzzle, held_out=True), spelled.patches

    def _draw(self, rng: np.random.Generator, text: np.ndarray) -> Puzzle:
        puzzle = self._function(Draw(rng, self._facts, self._symbols, text), **self.task.difficulty)
        if not isinstance(puzzle, Puzzle):
            raise UserError(f"its function should return a Puzzle (got {type(puzzle).__name__})")
        return puzzle

    def _spell(self, puzzle: Puzzle, text: np.ndarray, held_out: bool) -> Spelled:
        return spell_pieces(script(puzzle, self._symbols.ask, _questions(puzzle, held_out)), text, self._tokenizer)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self._setting}: {error}") from None
        except Exception as error:
            if not isinstance(self.task.kind, Code):
                raise
            file = self.task.kind.function.__code__.co_filename
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            where = f"{file}, line {lines[-1]}" if lines else "in its puzzle"
            raise UserError(f"{self._setting}: {where}: {type(error).__name__}: {error}") from error


def widest(*budgets: PatchBudget) -> PatchBudget:
    return PatchBudget(**{name: max(getattr(budget, name) for budget in budgets) for name in vars(budgets[0])})


def _questions(puzzle: Puzzle, held_out: bool) -> int:
    """Evaluation asks half of them: the last could be answered by elimination."""
    return -(-len(puzzle.questions) // 2) if held_out else len(puzzle.questions)


def _find_function(task: Task) -> Callable[..., Puzzle]:
    kind = str(task.kind or task.name)
    if isinstance(task.kind, Code):
        function = task.kind.function
    elif "@" in kind:
        raise UserError(f"its function, {kind}, is in the run's config file; name that file with --config")
    elif kind in BUILT_IN:
        function = BUILT_IN[kind]
    else:
        raise UserError(f"there is no task of the kind {kind!r}; {suggest(kind, BUILT_IN)}")
    settings = list(inspect.signature(function).parameters)[1:]
    if unknown := [name for name in task.difficulty if name not in settings]:
        advice = suggest(unknown[0], settings) if settings else "it has none"
        raise UserError(f"its difficulty has no setting {unknown[0]!r}; {advice}")
    return function
