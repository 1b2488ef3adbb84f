"""The time to write each task of the 1M stage into a row, by the row's length.

Targets: under 0.5 s at 1,048,576 tokens, and no more than linear. The time to read the background is not counted.
"""

import argparse
import dataclasses
import functools
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from curricula import K3_STAGES
from k3jax.data.images import make_picture, spell
from k3jax.data.rows import Item, Row
from k3jax.evidence.course import Course
from k3jax.tokenizers import Bytes

LENGTHS, TARGET_SECONDS, ROWS = (2**16, 2**18, 2**20, 2**22), 0.5, 5
PICTURE_EVERY = 1024  # tokens


def background(length: int, with_pictures: bool) -> Row:
    tokens, items = np.resize(Bytes().encode(Path(argparse.__file__).read_text()), length), []
    picture = make_picture([Image.new("RGB", (448, 448))])
    spelled, first = spell(picture, Bytes())
    for start in range(0, length, PICTURE_EVERY) if with_pictures else ():
        tokens[start : start + len(spelled)] = spelled
        items.append(Item(start + first, picture))
    weights = (np.roll(tokens, -1) != Bytes().media.pad).astype(np.float32)
    return Row(tokens, np.roll(tokens, -1), weights, np.arange(length, dtype=np.int32) // 2**14 + 1, tuple(items))


def seconds(course: Course, text: Row) -> float:
    """Of the CPU, for the median row."""
    rows = (functools.partial(course.training_row, text, number) for number in range(ROWS))
    return float(np.median([timeit.timeit(row, number=1, timer=time.process_time) for row in rows]))


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    stage, table = K3_STAGES[-1], []
    texts = [background(length, with_pictures=False) for length in LENGTHS] + [background(2**20, with_pictures=True)]
    for task in stage.evidence.tasks:
        alone = dataclasses.replace(stage, evidence=dataclasses.replace(stage.evidence, tasks=(task,)))
        course = Course(alone, Bytes(), seed=0)
        table.append([seconds(course, text) for text in texts])
    headers = [*(f"{length:,}" for length in LENGTHS), "1,048,576 with 1,024 images"]
    print(
        tabulate(table, ["seconds", *headers], showindex=[task.name for task in stage.evidence.tasks], floatfmt=".3f")
    )
    _, _, million, longest, illustrated = np.transpose(table)
    slowest, growth = max(*million, *illustrated), longest.sum() / million.sum()
    print(f"\nThe slowest 1M row takes {slowest:.3f} s, and 4 times the length takes {growth:.1f} times as long.")
    return int(slowest >= TARGET_SECONDS or growth > 6)  # a longer row also leaves the processor's cache


if __name__ == "__main__":
    sys.exit(main())
