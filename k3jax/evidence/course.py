"""The evidence rows of one stage."""

import numpy as np

from k3jax.config import Stage
from k3jax.data.held_out import HeldOut
from k3jax.data.rows import Row
from k3jax.errors import UserError
from k3jax.evidence.draw import Symbols, check_range
from k3jax.evidence.scatter import Sample
from k3jax.evidence.setter import Setter, widest
from k3jax.tokenizers import Tokenizer

TRAINING, EVALUATION, MIXTURE = 2, 4, 6  # keep their random streams apart


class Course:
    """Raises UserError if the stage's settings cannot be met. A row is a pure function of its text and number."""

    def __init__(self, stage: Stage, tokenizer: Tokenizer, seed: int) -> None:
        evidence, setting = stage.evidence, f"stages.{stage.name}.evidence"
        check_range(f"{setting}.symbols", evidence.symbols, 2, len(Symbols.of(tokenizer).values))
        setters = (Setter(task, stage, tokenizer) for task in evidence.tasks if task.weight)
        self._setters = {setter.task.name: setter for setter in setters if evidence.pictures or not setter.patches.row}
        if not self._setters:
            raise UserError(f"{setting} leaves no task to evaluate; to train without evidence rows, set its share to 0")
        for setter in self._setters.values():
            setter.try_window(stage.seq_len)
        self._seed, self._answer_weight = [seed, *stage.name.encode()], evidence.answer_weight
        self._placeholder = tokenizer.media.pad
        self._weights = np.cumsum([setter.task.weight for setter in self._setters.values()])
        self.tasks = tuple(self._setters)
        self.picture_tasks = tuple(name for name, setter in self._setters.items() if setter.patches.row)
        self.patches = widest(*(setter.patches for setter in self._setters.values()))  # of those that it adds to a row

    def training_task(self, number: int) -> str:
        return self.tasks[np.searchsorted(self._weights, self._rng(MIXTURE, number).uniform(0, self._weights[-1]))]

    def training_sample(self, text: Row, number: int) -> Sample:
        """It counts as much as `text` would. The answers get their share of that, and the text the rest."""
        sample = self._setters[self.training_task(number)].sample(text, self._rng(TRAINING, number), held_out=False)
        weights, answers = sample.row.weights, [question.position for question in sample.questions]
        length = max(int(np.count_nonzero(text.tokens != self._placeholder)), len(answers))
        weights *= (1 - self._answer_weight) * length / max(weights.sum(), 1)
        weights[answers] = self._answer_weight * length / len(answers)
        return sample

    def training_row(self, text: Row, number: int) -> Row:
        return self.training_sample(text, number).row

    def evaluation_task(self, number: int) -> str:
        return self.tasks[number % len(self.tasks)]

    def evaluation_sample(self, text: Row, number: int) -> Sample:
        """Only the answers have weight. The tasks take turns, and `text` may have any length that they fit.

        Neither the seed, the stage's name nor the other tasks have a say, so that runs can be compared.
        """
        task = self.evaluation_task(number)
        rng = np.random.default_rng([EVALUATION, number // len(self.tasks), *task.encode()])
        sample = self._setters[task].sample(text, rng, held_out=True)
        sample.row.weights[:] = 0
        sample.row.weights[[question.position for question in sample.questions]] = 1
        return sample

    def held_out_sample(self, held_out: HeldOut, number: int, length: int) -> Sample:
        return self.evaluation_sample(held_out.background(number // len(self.tasks), length), number)

    def evaluation_numbers(self, task: str, questions: int) -> range:
        """Of enough rows for this task's equal part of that many questions."""
        turn = len(self.tasks)
        rows = -(-questions // (turn * self._setters[task].evaluation_questions))
        return range(self.tasks.index(task), rows * turn, turn)

    def evaluation_rows(self, questions: int) -> int:
        """That the model reads. It reads those with the task's pictures again, blanked."""
        return sum(len(self.evaluation_numbers(task, questions)) for task in (*self.tasks, *self.picture_tasks))

    def _rng(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([stream, number, *self._seed])
