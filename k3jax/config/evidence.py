"""The settings of scattered-evidence rows."""

from dataclasses import dataclass

from k3jax.config.values import BelowOne, Count, Fraction


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The scattered-evidence rows of a stage."""

    share: Fraction = 0.1  # of the rows
    facts: Count = 32  # in a row
    symbols: Count = 61  # distinct keys, and as many values
    answer_weight: BelowOne = 0.05  # the answers' part of such a row's loss
