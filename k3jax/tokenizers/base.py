"""What every tokenizer offers, and the one that needs no file."""

import abc
import codecs
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

BYTES = "bytes"
HUGGING_FACE_FILE, SETTINGS_FILE, TIKTOKEN_FILE = "tokenizer.json", "tokenizer_config.json", "tiktoken.model"
RESERVED_IDS = 123
VOCABULARY_MULTIPLE = 128


class Media(NamedTuple):
    """An image is `begin`, its size as text, `content`, a `pad` for each of its features, and `end`."""

    begin: int
    content: int
    end: int
    pad: int


class Tokenizer(abc.ABC):
    """No text can spell `end_of_document`, `media` or `reserved`."""

    def __init__(
        self, name: str, fingerprint: str, end_of_document: int, first_media: int, first_reserved: int
    ) -> None:
        self.name, self.fingerprint, self.end_of_document = name, fingerprint, end_of_document
        self.media = Media(*range(first_media, first_media + len(Media._fields)))
        self.reserved = range(first_reserved, first_reserved + RESERVED_IDS)  # for evidence tasks
        self.vocab_size = -(-self.reserved.stop // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        self.files: dict[str, bytes] = {}  # from which it can be read again
        self._sizes: dict[int, int] = {}

    @property
    def record(self) -> dict[str, str]:
        return {"name": self.name, "fingerprint": self.fingerprint}

    def encode(self, text: str) -> Int[np.ndarray, " T"]:
        return self.encode_batch([text])[0].astype(np.int32)

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Int[np.ndarray, " _"]]:
        """On the calling thread, in any integer type."""

    def decode(self, ids: Iterable[int]) -> str:
        """Ids that stand for no text are left out. A character that is cut short gives U+FFFD."""
        step = self.decoder()
        return "".join([*(step(int(token)) for token in ids), step(None)])

    @abc.abstractmethod
    def decoder(self) -> Callable[[int | None], str]:
        """A function from each next id to the text that it completes. None ends the text."""

    def count_bytes(self, ids: Int[np.ndarray, " T"]) -> Int[np.ndarray, " T"]:
        """The UTF-8 bytes that each stands for within a text. One that stands for no text has none."""
        distinct, places = np.unique(ids, return_inverse=True)
        for token in set(distinct.tolist()) - self._sizes.keys():
            self._sizes[token] = self._bytes_of(token)
        return np.array([self._sizes[token] for token in distinct.tolist()], int)[places]

    @abc.abstractmethod
    def _bytes_of(self, token: int) -> int: ...


class Bytes(Tokenizer):
    """Ids 0 to 255 are UTF-8 bytes."""

    def __init__(self) -> None:
        super().__init__(BYTES, BYTES, end_of_document=256, first_media=257, first_reserved=261)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decoder(self) -> Callable[[int | None], str]:
        return utf8_decoder(lambda token: bytes([token]), self.end_of_document)

    def _bytes_of(self, token: int) -> int:
        return int(token < self.end_of_document)


def utf8_decoder(spell: Callable[[int], bytes], text_ids: int) -> Callable[[int | None], str]:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return lambda token: decode(spell(token) if token is not None and token < text_ids else b"", token is None)
