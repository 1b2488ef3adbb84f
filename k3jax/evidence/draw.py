"""What a task draws from: its random stream, its symbols, and the row's text."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from k3jax.errors import UserError
from k3jax.tokenizers import Tokenizer

TENTHS = 10


@dataclass(frozen=True)
class Symbols:
    """Reserved tokens, which no text can spell."""

    ask: int  # opens the questions
    keys: range
    values: range

    @classmethod
    def of(cls, tokenizer: Tokenizer, count: int | None = None) -> "Symbols":
        return cls(tokenizer.reserved[0], tokenizer.reserved[1::2][:count], tokenizer.reserved[2::2][:count])

    def number(self, symbol: int) -> int:
        """Its index among the keys, or among the values."""
        return (symbol - self.keys.start) // 2

    def name(self, symbol: int) -> str:
        return f"{'K' if symbol in self.keys else 'V'}{self.number(symbol)}"


@dataclass(frozen=True)
class Draw:
    rng: np.random.Generator  # a task must use no other
    facts: int  # how many things to ask about
    symbols: Symbols
    text: Int[np.ndarray, " T"]  # the background without its pictures, so perhaps empty

    def keys(self, count: int) -> list[int]:
        """All different."""
        return self.rng.permutation(self._enough(self.symbols.keys, count))[:count].tolist()

    def values(self, count: int) -> list[int]:
        """All different."""
        return self.rng.permutation(self._enough(self.symbols.values, count))[:count].tolist()

    def names(self, count: int) -> list[tuple[int, ...]]:
        """All different, however many: each is a run of keys, as short as that allows."""
        keys, length = np.array(self.symbols.keys), 1
        while len(keys) ** length < count:
            length += 1
        digits = np.unravel_index(self.rng.choice(len(keys) ** length, count, replace=False), [len(keys)] * length)
        return list(map(tuple, keys[np.transpose(digits)].tolist()))

    def numeral(self, number: int) -> int:
        """The value that stands for `number` in every row."""
        return self._enough(self.symbols.values, number + 1)[number]

    def places(self, count: int) -> list[float]:
        """For a task in which order matters."""
        return spread(self.rng, count)

    @staticmethod
    def _enough(symbols: range, count: int) -> range:
        if count > len(symbols):
            raise UserError(f"it needs {count} symbols, and the stage has {len(symbols)}")
        return symbols


def spread(rng: np.random.Generator, count: int) -> list[float]:
    """Each is uniform from 0 to 1, and ten or more leave no tenth empty."""
    places = rng.random(count)
    if count >= 2 * TENTHS:  # each tenth has one of so many equal parts within it
        places = (rng.permutation(count) + places) / count
    elif count >= TENTHS:
        chosen = rng.permutation(count)[:TENTHS]
        places[chosen] = (np.arange(TENTHS) + places[chosen]) / TENTHS
    return places.tolist()


def check_range(setting: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise UserError(f"{setting} should be from {least} to {most} (got {value})")
