"""Courses of evidence tasks, and text to set them in."""

import argparse
import functools
import json
from pathlib import Path

import numpy as np

from k3jax.config import Evidence, Stage
from k3jax.data.rows import Item, Row
from k3jax.evidence.course import Course
from k3jax.tokenizers import Bytes
from k3jax.tokenizers.hugging_face import HuggingFace

BYTES = Bytes()
SOURCE = Path(argparse.__file__).read_text()
TEXT = BYTES.encode(SOURCE)
FACTS, SYMBOLS, LENGTH = 7, 19, 1500


def course_of(*tasks, length=LENGTH, tokenizer=BYTES, seed=0, stage="only", **settings):
    evidence = Evidence(**{"tasks": tasks, "facts": FACTS, "symbols": SYMBOLS, "answer_weight": 0.3} | settings)
    return Course(Stage(name=stage, seq_len=length, share=1, evidence=evidence), tokenizer, seed)


def row_of(documents, length, start=0, items=()):
    """A window on documents that lie end to end."""
    tokens, window = np.concatenate(documents).astype(np.int32), slice(start, start + length)
    segments = np.repeat(np.arange(1, len(documents) + 1, dtype=np.int32), list(map(len, documents)))
    targets = np.roll(tokens, -1)
    weights = ((segments == np.roll(segments, -1)) | (len(documents) == 1)) & (targets != BYTES.media.pad)
    seen = [Item(at - start, picture) for at, picture in items if start - picture.tokens < at < start + length]
    return Row(tokens[window], targets[window], weights[window].astype(np.float32), segments[window], tuple(seen))


def text_row(number, length=LENGTH, text=TEXT):
    return row_of(np.array_split(np.resize(np.roll(text, -997 * number), length), 3), length)


@functools.cache
def word_tokenizer():
    words = [*dict.fromkeys(SOURCE.split()), *(f"<{number}>" for number in range(70_001))]
    model = {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(words)}, "unk_token": "<0>"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    return HuggingFace("words", json.dumps(spec).encode(), None)
