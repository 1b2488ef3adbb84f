"""Prompts, from text, token ids and pictures to what the model reads."""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int
from PIL import Image

from k3jax.config import ModelConfig
from k3jax.data.images import ImageError, Picture, as_shown, make_picture, open_image, spell
from k3jax.data.rows import Item
from k3jax.errors import UserError
from k3jax.generation.options import is_whole
from k3jax.tokenizers import Tokenizer

Frame = os.PathLike[str] | Image.Image
Part = str | int | np.ndarray | jax.Array | Picture | Frame | Sequence[Frame]  # the last is a clip
Prompt = str | np.ndarray | jax.Array | Sequence[Part]


class Encoded(NamedTuple):
    tokens: Int[np.ndarray, " T"]
    items: tuple[Item, ...] = ()

    def digest(self, before: int) -> int:
        """A checksum of the text so far, which does not depend on how it was cut into prompts."""
        done = 0
        for start, picture in self.items:
            before = zlib.crc32(np.ascontiguousarray(picture.patches), zlib.crc32(self.tokens[done:start], before))
            done = start
        return zlib.crc32(self.tokens[done:], before)


class Encoder(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer | None
    max_patches: int

    def encode_all(self, prompts: str | Iterable[Prompt]) -> list[Encoded]:
        if not isinstance(prompts, Iterable):
            raise UserError(f"prompts should be a string, or a list of prompts (got {type(prompts).__name__})")
        return [self._encode(_as_numpy(prompt)) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]

    def _encode(self, prompt: Prompt) -> Encoded:
        if isinstance(prompt, Picture | bytes) or not isinstance(prompt, Iterable):
            kind = type(prompt).__name__
            raise UserError(
                f"a prompt is a string or a list of parts (got {kind}); for one prompt, write [[part, ...]]"
            )
        pieces, items, length = [np.zeros(0, np.int32)], [], 0
        for part in _joined([prompt] if isinstance(prompt, str | np.ndarray) else map(_as_numpy, prompt)):
            if isinstance(part, str):
                tokens = self._tokenize(part)
            elif isinstance(part, np.ndarray):
                tokens = part
            else:
                picture = self._picture(part)
                tokens, start = spell(picture, self.tokenizer) if self.tokenizer else (self._bare(picture), 0)
                items.append(Item(length + start, picture))
            pieces.append(self.checked(tokens))
            length += len(tokens)
        return Encoded(np.concatenate(pieces), tuple(items))

    def checked(self, ids: np.ndarray) -> Int[np.ndarray, " T"]:
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iuO"):
            raise UserError(f"token ids should be a row of whole numbers (got {ids.dtype} of {ids.shape})")
        if len(outside := ids[(ids < 0) | (ids >= self.config.vocab_size)]):
            cause = f"; is {self.tokenizer.name} its tokenizer?" if self.tokenizer else ""
            raise UserError(
                f"token id {outside[0]} is outside the model's vocabulary of {self.config.vocab_size:,}{cause}"
            )
        return ids.astype(np.int32)

    def _tokenize(self, text: str) -> np.ndarray:
        if self.tokenizer is None:
            raise UserError("this model comes without a tokenizer; name one, or give token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"a prompt is not valid Unicode at character {error.start}") from None
        return self.tokenizer.encode(text)

    def _picture(self, part: Any) -> Picture:
        if self.config.vision is None:
            raise UserError("this model has no vision tower, so it cannot read images")
        if isinstance(part, Picture):
            return part
        frames = part if isinstance(part, list | tuple) else [part]
        try:
            return make_picture([_open(frame) for frame in frames], self.max_patches)
        except ImageError as error:
            raise UserError(f"a clip {error}") from None

    def _bare(self, picture: Picture) -> np.ndarray:
        """Without a tokenizer, the caller gives the ids around a picture."""
        return np.full(picture.tokens, self.config.vision.placeholder if self.config.vision else 0)


def _as_numpy(value: Any) -> Any:
    """A JAX array as NumPy's array or scalar."""
    return np.asarray(value)[()] if isinstance(value, jax.Array) else value


def _joined(parts: Iterable[Any]) -> Iterator[Any]:
    """Each run of strings as one, so that it is tokenised as one text, and each run of ids as an array."""
    for kind, run in itertools.groupby(parts, lambda part: str if isinstance(part, str) else is_whole(part)):
        if kind is str:
            yield from filter(None, ["".join(run)])
        elif kind:
            yield np.array(list(run), object)
        else:
            yield from run


def _open(frame: Any) -> Image.Image:
    if not isinstance(frame, os.PathLike | Image.Image):
        raise UserError(f"a prompt's parts are text, ids, paths, images, and lists of frames (got {frame!r:.60})")
    try:
        return as_shown(frame) if isinstance(frame, Image.Image) else open_image(Path(frame).expanduser().read_bytes())
    except ImageError as error:
        raise UserError(f"the image {frame} {error}") from None
    except OSError as error:
        raise UserError(f"cannot read the image {frame} ({error.strerror or error})") from None
