"""Tokenised documents, and their split into training and held-out text."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from k3jax.errors import UserError

MAX_HELD_OUT_TOKENS = 2**24
MIN_TOKENS = 100
END_OF_DOCUMENT = 256


class Documents:
    """Documents of bytes, each followed by an end token."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = texts
        self.lengths = np.array([len(text) + 1 for text in texts], np.int64)
        self.tokens = int(self.lengths.sum())

    def read(self, document: int, start: int, stop: int) -> np.ndarray:
        """A slice of one document's tokens."""
        text = self._texts[document]
        tokens = np.frombuffer(text[start:stop], np.uint8).astype(np.int32)
        return np.append(tokens, np.int32(END_OF_DOCUMENT)) if start <= len(text) < stop else tokens


@dataclass(frozen=True)
class Corpus:
    training: Documents
    held_out: Documents
    duplicates: int  # documents dropped, so that none is on both sides of the split
    fingerprint: str


def make_corpus(texts: Iterable[bytes], held_out: float) -> Corpus:
    """Orders documents by a hash of their content, so names and file order do not matter.

    In that order, each document that still fits the quota is held out. If whole ones fill less than
    half of it, as in a corpus of one file, the end of another is cut off to fill it.
    """
    hashed = [(hashlib.sha256(text).digest(), text) for text in texts if text]
    unique = dict(sorted(hashed))
    size = sum(map(len, unique.values()))
    if size < MIN_TOKENS:
        raise UserError(f"--data holds only {size} bytes of text; name at least {MIN_TOKENS}")

    room = quota = min(max(1, int(held_out * size)), MAX_HELD_OUT_TOKENS)
    kept, held = [], []
    for text in unique.values():
        if len(text) <= room:
            held.append(text)
            room -= len(text)
        else:
            kept.append(text)
    if room > quota / 2:
        held.append(kept[0][-room:])
        kept[0] = kept[0][:-room]
    return Corpus(
        training=Documents(kept),
        held_out=Documents(held),
        duplicates=len(hashed) - len(unique),
        fingerprint=hashlib.sha256(b"".join(unique)).hexdigest()[:16],
    )
