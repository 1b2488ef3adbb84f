"""The evidence rows of one stage."""

import numpy as np

from k3jax.config import PatchBudget, Stage
from k3jax.data.rows import Row
from k3jax.evidence import recall
from k3jax.tokenizers import Tokenizer

TRAINING, EVALUATION = 2, 4  # keep their random streams apart


class Course:
    """Raises UserError if the stage's settings cannot be met. A row is a pure function of its text and number."""

    def __init__(self, stage: Stage, tokenizer: Tokenizer, seed: int) -> None:
        recall.check_stage(stage)
        self._stage, self._seed = stage, [seed, *stage.name.encode()]
        self.patches = PatchBudget()  # of the pictures that it adds to a row

    def training_row(self, text: Row, number: int) -> Row:
        return recall.training_row(text, self._stage.evidence, np.random.default_rng([TRAINING, number, *self._seed]))

    def evaluation_row(self, text: Row, number: int) -> Row:
        rng = np.random.default_rng([EVALUATION, number, *self._seed])
        return recall.evaluation_row(text, self._stage.evidence, rng)

    def evaluation_rows(self, questions: int) -> int:
        return -(-questions // recall.evaluation_questions(self._stage.evidence))
