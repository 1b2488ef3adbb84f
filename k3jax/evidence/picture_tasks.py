"""The tasks in which a link exists only in pixels. `[V9]` is an image of that symbol's figure."""

import numpy as np
from PIL import Image

from k3jax.data.images import MAX_FRAMES
from k3jax.evidence.draw import Draw, check_range
from k3jax.evidence.figures import figure_name, paint
from k3jax.evidence.puzzle import Drawing, Piece, Puzzle, Question
from k3jax.evidence.text_tasks import link_chains, tally

PIXELS = 28, 224  # the least and the most, on a figure's side
DIRECTIONS = {"right": (0, 1), "down": (1, 0), "left": (0, -1), "up": (-1, 0)}


def picture_recall(draw: Draw, pixels: int = 56) -> Puzzle:
    """`[V9] K3 .. [V1] K7 .. ASK K7 V1`."""
    facts = list(zip(draw.keys(draw.facts), draw.values(draw.facts), strict=True))
    questions = [Question([key], value, [index]) for index, (key, value) in enumerate(facts)]
    return Puzzle([(figures(draw, pixels, value), key) for key, value in facts], questions)


def picture_chain(draw: Draw, hops: int = 2, pixels: int = 56) -> Puzzle:
    """`[K8 V2] .. K1 K8 .. ASK K1 V2`: an image of two figures is a chain's last link."""
    return link_chains(
        draw, hops, lambda count: [*zip(draw.keys(count))], lambda name, value: [figures(draw, pixels, *name, value)]
    )


def picture_count(draw: Draw, most: int = 4, pixels: int = 56) -> Puzzle:
    """`[K3] .. [K7] .. [K3] .. ASK K3 V2`."""
    names = [*zip(draw.keys(draw.facts + 1))]
    return tally(draw, most, names, lambda name: [figures(draw, pixels, *name)], "count pictures")


def motion(draw: Draw, frames: int = 4, pixels: int = 28) -> Puzzle:
    """`[clip] K3 .. ASK K3 V2`: the numeral of the way that the figure moves.

    It starts anywhere, and what leaves at one edge comes in at the other, so no single frame tells.
    """
    check_range("frames", frames, 2, MAX_FRAMES)
    check_range("pixels", pixels, *PIXELS)
    pieces: list[Piece] = []
    questions = []
    for index, key in enumerate(draw.keys(draw.facts)):
        way = int(draw.rng.integers(len(DIRECTIONS)))
        name, step = list(DIRECTIONS.items())[way]
        still = paint(int(draw.rng.integers(len(draw.symbols.keys))), pixels, draw.rng)
        shifts = draw.rng.integers(pixels, size=2) + np.outer(range(frames), step) * (pixels // 7)
        clip = [Image.fromarray(np.roll(still, shift, axis=(0, 1))) for shift in shifts]
        pieces.append((Drawing(clip, f"a figure that moves {name}"), key))
        questions.append(Question([key], draw.numeral(way), [index]))
    return Puzzle(pieces, questions, "motion")


def figures(draw: Draw, pixels: int, *symbols: int) -> Drawing:
    """An image of these symbols' figures, from left to right."""
    check_range("pixels", pixels, *PIXELS)
    numbers = {draw.symbols.name(symbol): draw.symbols.number(symbol) for symbol in symbols}
    image = Image.fromarray(np.hstack([paint(number, pixels, draw.rng) for number in numbers.values()]))
    return Drawing([image], ", ".join(f"{figure_name(number)} for {name}" for name, number in numbers.items()))
