"""Draws the puzzles of one task: for training or for evaluation, never for both, and only those that fit."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator

import numpy as np

from k3jax.config import PatchBudget, Stage, Task
from k3jax.config.evidence import Code
from k3jax.data.rows import PADDING, Row, empty_row
from k3jax.errors import UserError, suggest
from k3jax.evidence import picture_tasks, text_tasks
from k3jax.evidence.background import Background
from k3jax.evidence.draw import Draw, Symbols, check_range
from k3jax.evidence.held_out import fingerprint, is_held_out
from k3jax.evidence.puzzle import Puzzle
from k3jax.evidence.scatter import Sample, scatter, script, shuffle
from k3jax.evidence.spelling import Spelled, spell_pieces
from k3jax.tokenizers import Tokenizer

WITH_PICTURES: dict[str, Callable[..., Puzzle]] = {
    "picture_recall": picture_tasks.picture_recall,
    "picture_chain": picture_tasks.picture_chain,
    "picture_count": picture_tasks.picture_count,
    "motion": picture_tasks.motion,
}
BUILT_IN: dict[str, Callable[..., Puzzle]] = {
    "recall": text_tasks.recall,
    "chain": text_tasks.chain,
    "latest": text_tasks.latest,
    "count": text_tasks.count,
    "order": text_tasks.order,
    "parts": text_tasks.parts,
    **WITH_PICTURES,
}
TRIALS, ATTEMPTS = 16, 1000
PUZZLES_A_TEXT = 128  # with so many, only 4 texts in 100 million have none that is held out
TOO_FEW = "it has too few different puzzles to hold some out; give it more facts or symbols"
MAX_FACTS, MAX_TRIAL_TOKENS = 1024, 2**20


class TooShortError(UserError):
    def __init__(self, setting: str, task: str, facts: int, window: int, length: int) -> None:
        self.task, self.window, self.length = task, window, length
        self.need = f"{facts} facts need a window of {window}, not {length}"
        super().__init__(f"{setting}: {self.need}; lower its facts, or set its weight to 0")


class Setter:
    """Trial puzzles show what the task needs, and raise UserError now for whatever would fail in a run."""

    def __init__(self, task: Task, stage: Stage, tokenizer: Tokenizer) -> None:
        self.task, self._tokenizer, self._setting = task, tokenizer, f"stages.{stage.name}.evidence.tasks.{task.name}"
        self._facts, self._symbols = task.facts or stage.evidence.facts, Symbols.of(tokenizer, stage.evidence.symbols)
        self._only_evaluated = not stage.evidence.share  # and so with fewer questions in a row
        rng = np.random.default_rng(0)
        text = _trial_text(rng, min(stage.seq_len, MAX_TRIAL_TOKENS))
        with self._explained():
            check_range("facts", self._facts, 1, MAX_FACTS)
            self._function = _find_function(task)
            trials = [self._try(rng, variant) for variant in _variants(text)]
            self._check_variety(rng, text)
        tokens, questions, patches = zip(*trials, strict=True)
        self._window, self.evaluation_questions, self.patches = max(tokens) + 1, min(questions), widest(*patches)

    def try_window(self, length: int) -> None:
        """Builds one whole row."""
        if length < self._window:
            raise TooShortError(self._setting, self.task.name, self._facts, self._window, length)
        rng, row = np.random.default_rng(0), empty_row(min(length, max(MAX_TRIAL_TOKENS, self._window)))
        row.tokens[:], row.segment_ids[:] = _trial_text(rng, len(row.tokens)), PADDING + 1
        self.sample(row, rng, held_out=self._only_evaluated)

    def sample(self, text: Row, rng: np.random.Generator, held_out: bool) -> Sample:
        background, fault = Background(text, self._tokenizer.media), TOO_FEW
        with self._explained():
            for _ in range(ATTEMPTS):
                if is_held_out(puzzle := self._draw(rng, background.text), background.text) != held_out:
                    continue
                puzzle = shuffle(puzzle, rng)
                spelled = self._spell(puzzle, background.text, held_out)
                if len(spelled.tokens) < len(text.tokens) and widest(spelled.patches, self.patches) == self.patches:
                    return scatter(self.task.name, puzzle, spelled, background)
                fault = f"none of {ATTEMPTS} puzzles fits a row of {len(text.tokens)} tokens"
            raise UserError(fault)

    def _check_variety(self, rng: np.random.Generator, text: np.ndarray) -> None:
        """Both sides need puzzles. If the text changes their hashes, only a great many make sure of that."""
        one, other = (fingerprint(self._draw(np.random.default_rng(0), on), on) for on in (text, (text + 1) % 256))
        seen, sides = set(), set()
        for _ in range(ATTEMPTS):
            seen.add(fingerprint(puzzle := self._draw(rng, text), text))
            sides.add(is_held_out(puzzle, text))
            if len(sides) == 2 and (one == other or len(seen) >= PUZZLES_A_TEXT):
                return
        raise UserError(TOO_FEW)

    def _try(self, rng: np.random.Generator, text: np.ndarray) -> tuple[int, int, PatchBudget]:
        spelled = self._spell(puzzle := self._draw(rng, text), text, held_out=self._only_evaluated)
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


def _trial_text(rng: np.random.Generator, length: int) -> np.ndarray:
    return rng.integers(256, size=length, dtype=np.int32)


def _variants(text: np.ndarray) -> list[np.ndarray]:
    """Repetitive, empty, short and whole: pictures can leave a row with text of any length."""
    cut = [text[:0], *(text[: 2**power] for power in range(len(text).bit_length()))]
    return [np.zeros_like(text), *cut, *[text] * max(TRIALS - 1 - len(cut), 1)]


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
