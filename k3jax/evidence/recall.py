"""Key-value recall: facts lie anywhere in real text, and the end of the row asks for them.

    text K3 V9 text K7 V1 text ... ASK K7 V1 K3 V9

Keys and values are single reserved tokens, and all of a row's keys and values differ.
"""

import numpy as np

from k3jax.config import Evidence, Stage
from k3jax.data.rows import PADDING, Row
from k3jax.errors import UserError
from k3jax.tokenizers import Bytes

RESERVED = Bytes().reserved
ASK = RESERVED[0]
KEYS, VALUES = RESERVED[1::2], RESERVED[2::2]


def check_stage(stage: Stage) -> None:
    evidence, name = stage.evidence, f"stages.{stage.name}.evidence"
    if not evidence.facts <= evidence.symbols <= len(VALUES):
        raise UserError(f"{name}.symbols should be from {evidence.facts} to {len(VALUES)} (got {evidence.symbols})")
    needed = 4 * evidence.facts + 2
    if stage.seq_len < needed:
        raise UserError(f"{evidence.facts} facts need a window of {needed}, not {stage.seq_len}; lower {name}.facts")


def training_row(text: Row, evidence: Evidence, rng: np.random.Generator) -> Row:
    """Asks for every fact. The answers get their share of the row's loss, and the text the rest."""
    row, answers = _write_task(text, evidence, evidence.facts, rng)
    length = len(row.tokens)
    row.weights[:] *= (1 - evidence.answer_weight) * length / max(row.weights.sum(), 1)
    row.weights[answers] = evidence.answer_weight * length / len(answers)
    return row


def evaluation_row(text: Row, evidence: Evidence, rng: np.random.Generator) -> Row:
    """Only the answers have weight."""
    row, answers = _write_task(text, evidence, evaluation_questions(evidence), rng)
    row.weights[:] = 0
    row.weights[answers] = 1
    return row


def evaluation_questions(evidence: Evidence) -> int:
    """Half of the facts: the last of them could be answered by elimination."""
    return -(-evidence.facts // 2)


def chance(evidence: Evidence) -> float:
    """The best score in evaluation without reading the question: guess among the values not yet given."""
    return float(np.mean(1 / (evidence.facts - np.arange(evaluation_questions(evidence)))))


def _write_task(text: Row, evidence: Evidence, questions: int, rng: np.random.Generator) -> tuple[Row, np.ndarray]:
    """One segment, with weight 1 on the text's own targets, and the positions whose targets are answers."""
    length = len(text.tokens)
    keys, values = (rng.permutation(pool[: evidence.symbols])[: evidence.facts] for pool in (KEYS, VALUES))
    facts = np.stack([keys, values], axis=1)
    quiz = np.append(ASK, rng.permutation(facts)[:questions])
    kept = length - facts.size - len(quiz)
    places = np.repeat(np.sort(rng.integers(kept + 1, size=evidence.facts)), 2)

    tokens = np.append(np.insert(text.tokens[:kept], places, facts.ravel()), quiz).astype(np.int32)
    # A text token counts as a target if it continues the piece before it. Facts cannot be predicted.
    follows = np.append(np.float32(0), (text.weights * (text.segment_ids == np.roll(text.segment_ids, -1)))[: kept - 1])
    predictable = np.append(np.insert(follows, places, 0), np.zeros(len(quiz))).astype(np.float32)
    row = Row(
        tokens, np.roll(tokens, -1), np.append(predictable[1:], np.float32(0)), np.full(length, PADDING + 1, np.int32)
    )
    return row, length - 2 * np.arange(1, questions + 1)
