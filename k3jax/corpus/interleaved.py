"""A record with images, as the texts and pictures that take turns in it."""

import itertools
import os
from typing import Any, NamedTuple

import msgspec
import numpy as np

from k3jax.corpus.formats.reader import MAX_RECORD_BYTES, TOO_LARGE
from k3jax.data.images import MAX_FRAMES, ImageError, Picture, make_picture, open_image, spell
from k3jax.files import read_file
from k3jax.storage import GCS
from k3jax.tokenizers import Tokenizer

Turns = list[str | list[Any]]  # texts, and the frames of each picture

MARKER = "<image>"
_NO_IMAGES = "; if that field holds no images, set image_field to ''"


class BadRecord(ValueError):
    """Says what is wrong, after the record's place."""


class Attached(NamedTuple):
    """A picture in a document, as a corpus stores it."""

    start: int  # of its placeholders
    grid: tuple[int, int, int]
    frames: bytes  # their files, as one MessagePack list


def load_picture(frames: bytes, max_patches: int) -> Picture:
    return make_picture([open_image(frame) for frame in msgspec.msgpack.decode(frames)], max_patches)


def encode_interleaved(
    turns: Turns, folder: str, tokenizer: Tokenizer, max_patches: int
) -> tuple[np.ndarray, list[Attached]]:
    """Each picture is decoded once here, so that none can fail in training. Paths start from `folder`."""
    pieces, attached, length, room = [], list[Attached](), 0, MAX_RECORD_BYTES
    for turn in turns:
        if isinstance(turn, str):
            room, tokens = room - len(turn.encode()), tokenizer.encode(turn)
        else:
            names = [frame if isinstance(frame, str) else "in bytes" for frame in turn]
            try:
                frames = msgspec.msgpack.encode([_content(frame, folder) for frame in turn])
                picture, room = load_picture(frames, max_patches), room - len(frames)
            except ImageError as error:
                raise BadRecord(f"has image {len(attached) + 1} ({', '.join(names)}), which {error}") from None
            tokens, start = spell(picture, tokenizer)
            attached.append(Attached(length + start, picture.grid, frames))
        if room < 0:
            raise BadRecord(f"with its images {TOO_LARGE}")
        pieces.append(tokens)
        length += len(tokens)
    return np.concatenate(pieces), attached


def take_turns(text: Any, images: Any) -> Turns:
    """Texts that follow each other become paragraphs of one."""
    images = images if isinstance(images, list) else [images] if images else []
    if isinstance(text, list):  # in step with the images, where null stands for the other kind
        if images and len(images) != len(text):
            raise BadRecord(f"has {len(text)} texts and {len(images)} images, which should be lists of one length")
        pairs = list(itertools.zip_longest(images, text))
    else:
        images = [image for image in images if image is not None]
        first, *rest = (text or "").split(MARKER) if images else [text]
        if rest and len(rest) != len(images):
            raise BadRecord(f"has {len(images)} images, but {len(rest)} of {MARKER} in its text")
        pairs = (
            [(None, first), *zip(images, rest, strict=True)] if rest else [*((x, None) for x in images), (None, first)]
        )
    turns: Turns = []
    for image, words in pairs:
        if image is not None:
            frames = image if isinstance(image, list) else [image]
            if not 1 <= len(frames) <= MAX_FRAMES:
                raise BadRecord(f"has a clip of {len(frames)} frames; the limit is 1 to {MAX_FRAMES}")
            turns.append([(x.get("bytes") or x.get("path")) if isinstance(x, dict) else x for x in frames])
        if not isinstance(words, str | None):
            raise BadRecord(f"has a value of type {type(words).__name__} among its texts")
        if words:
            turns.append(f"{turns.pop()}\n\n{words}" if turns and isinstance(turns[-1], str) else words)
    return turns


def _content(frame: Any, folder: str) -> bytes:
    if isinstance(frame, bytes):
        return frame
    if not isinstance(frame, str) or "\0" in frame or ("://" in frame and not frame.startswith(GCS)):
        raise ImageError(f"is neither a path nor bytes{_NO_IMAGES}")
    name = frame.replace("\\", "/")  # as Windows writes paths
    if (content := read_file(name if "://" in name else os.path.join(folder, name), MAX_RECORD_BYTES + 1)) is None:
        raise ImageError(f"is no file, from {folder}{_NO_IMAGES}")
    if len(content) > MAX_RECORD_BYTES:
        raise ImageError(TOO_LARGE)
    return content
