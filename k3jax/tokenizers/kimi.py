"""K3's tiktoken file. It holds only ranks, so the rules for cutting text, and the special ids, are here."""

import base64
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tiktoken

from k3jax.errors import UserError
from k3jax.tokenizers.base import TIKTOKEN_FILE, Tokenizer, utf8_decoder

MAX_CHARACTERS, MAX_RUN = 400_000, 25_000
# Counted from the last rank. The chat format uses none of the ids that we reserve.
END_OF_DOCUMENT, FIRST_MEDIA, FIRST_RESERVED = 1, 18, 128

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PIECES = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_RUN = re.compile(r"\s+|\S+")


class Kimi(Tokenizer):
    def __init__(self, name: str, content: bytes) -> None:
        try:
            lines = (line.split() for line in content.decode("utf-8-sig").splitlines() if line.strip())
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError as error:
            raise UserError(
                f"{name} is no tiktoken file, whose lines are a token in base64 and its rank ({error}); "
                "for a SentencePiece model, name its tokenizer.json"
            ) from None
        self._size = size = len(ranks)
        if sorted(ranks.values()) != list(range(size)) or not all(bytes([byte]) in ranks for byte in range(256)):
            raise UserError(f"{name} is an incomplete tiktoken file: a rank or a single byte is missing")
        self.encoding = tiktoken.Encoding(name, pat_str=PIECES, mergeable_ranks=ranks, special_tokens={})
        fingerprint = hashlib.sha256(repr(sorted(ranks.items())).encode()).hexdigest()[:16]
        super().__init__(name, fingerprint, size + END_OF_DOCUMENT, size + FIRST_MEDIA, size + FIRST_RESERVED)
        self.vocab_size, self.files = size + 256, {TIKTOKEN_FILE: content}

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = self.encoding.encode_to_numpy
        return [encode(text) if len(text) <= MAX_RUN else np.concatenate([*map(encode, cut(text))]) for text in texts]

    def decoder(self) -> Callable[[int | None], str]:
        return utf8_decoder(self.encoding.decode_single_token_bytes, self._size)

    def _bytes_of(self, token: int) -> int:
        return len(self.encoding.decode_single_token_bytes(token)) if token < self._size else 0


def cut(text: str) -> Iterator[str]:
    """Every MAX_CHARACTERS, and after each MAX_RUN spaces or non-spaces in a row."""
    for first in range(0, len(text), MAX_CHARACTERS):
        part = text[first : first + MAX_CHARACTERS]
        # A longer run fills one of these windows. Looking only there is quick, and most texts end here.
        windows = range(0, len(part), MAX_RUN // 2)
        runs = _RUN.finditer(part) if any(_RUN.fullmatch(part, at, at + MAX_RUN // 2) for at in windows) else ()
        cuts = [at for run in runs for at in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
        yield from (part[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(part)]))
