"""How far texts are continued, and how their tokens are chosen. No JAX."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real

from k3jax.errors import UserError

MIN_DEFAULT_CAPACITY, MAX_CAPACITY = 2**12, 2**22


@dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int = 256  # new ones for each text; 0 only reads the prompts
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None  # by default a continued text's own, or else 0
    stop: Collection[int] | None = None  # ids that end a text; by default the tokenizer's end of a document
    capacity: int | None = None  # the most tokens of a text, with its prompt; by default a continued state's own

    def __post_init__(self) -> None:
        check_whole("max_tokens", self.max_tokens, 0, MAX_CAPACITY)
        for name, least, most in (("top_k", 1, 2**31 - 1), ("seed", 0, 2**64 - 1), ("capacity", 1, MAX_CAPACITY)):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), least, most)
        if not (_is_real(self.temperature) and 0 <= self.temperature < math.inf):
            raise UserError(f"temperature should be a finite number of 0 or more (got {self.temperature!r})")
        if not (_is_real(self.top_p) and 0 < self.top_p <= 1):
            raise UserError(f"top_p should be above 0 and at most 1 (got {self.top_p!r})")
        if self.stop is not None and not (isinstance(self.stop, Collection) and all(map(is_whole, self.stop))):
            raise UserError(f"stop should be a list of token ids (got {self.stop!r})")

    def choose_capacity(self, needed: int, continued: int | None) -> int:
        """For a new state, a power of two, so that calls share their compiled programs."""
        roomy = min(max(1 << (needed - 1).bit_length(), MIN_DEFAULT_CAPACITY), MAX_CAPACITY)
        if needed > (capacity := self.capacity or continued or roomy):
            advice = "give a larger capacity, or" if needed <= MAX_CAPACITY else "shorten it, or give"
            raise UserError(
                f"a text would reach {needed:,} tokens, past the capacity of {capacity:,}; {advice} a lower max_tokens"
            )
        return int(capacity)


def check_whole(name: str, value: object, least: int, most: int) -> None:
    if not (isinstance(value, Integral) and is_whole(value) and least <= int(value) <= most):
        raise UserError(f"{name} should be a whole number from {least} to {most:,} (got {value!r})")


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
