"""One text while it grows, on the host."""

import struct
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import xxhash

from k3jax.generation.prompts import Encoded
from k3jax.generation.state import Text
from k3jax.tokenizers import Tokenizer

LOOK_BACK = 16  # the tokens before that can change how the next is spelt, such as the first bytes of a character


class Rollout:
    def __init__(self, text: Text, tokenizer: Tokenizer | None, stop: Collection[int]) -> None:
        self._before, self._stop, self._digest, self.ended = text, stop, text.digest, text.ended
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.pieces: list[str] = []
        self._decode = tokenizer.decoder() if tokenizer else lambda _: ""
        for token in text.tokens[-LOOK_BACK:].tolist():
            self._decode(token)

    @property
    def length(self) -> int:
        return len(self._before.tokens) + len(self.tokens)

    @property
    def key(self) -> bytes:
        """The next sample's randomness: from the seed and the text so far, and nothing else."""
        return xxhash.xxh64_digest(struct.pack("<4Q", self._before.seed, self._before.copy, self._digest, self.length))

    @property
    def text(self) -> Text:
        tokens = np.concatenate([self._before.tokens, np.array(self.tokens, np.int32)])
        return replace(self._before, tokens=tokens, ended=self.ended, digest=self._digest)

    def add(self, token: int, log_prob: float) -> str:
        """The characters that the token completes. An unfinished one waits, even for a later call."""
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self._digest, self.ended = zlib.crc32(np.int32(token).tobytes(), self._digest), token in self._stop
        self.pieces.append(self._decode(token) + (self._decode(None) if self.ended else ""))
        return self.pieces[-1]


def with_prompt(text: Text, prompt: Encoded, seed: int | None) -> Text:
    tokens, ended = np.concatenate([text.tokens, prompt.tokens]), text.ended and not len(prompt.tokens)
    return Text(tokens, ended, prompt.digest(text.digest), text.seed if seed is None else int(seed), text.copy)


def tell_apart(texts: Sequence[Text]) -> list[Text]:
    """Gives each text that would sample exactly like an earlier one a copy number that no equal text has."""
    keys = [(text.seed, text.digest, len(text.tokens)) for text in texts]
    highest = dict(sorted((key, text.copy) for key, text in zip(keys, texts, strict=True)))
    seen, distinct = set(), list(texts)
    for row, (key, text) in enumerate(zip(keys, texts, strict=True)):
        if (key, text.copy) in seen:
            highest[key] += 1
            distinct[row] = replace(text, copy=highest[key])
        seen.add((key, text.copy))
    return distinct
