"""A figure for each symbol: one of eight colours in one of eight shapes. Its size, place and shade vary."""

from collections.abc import Callable

import numpy as np
from jaxtyping import UInt8

COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 200, 30),
    "blue": (40, 60, 230),
    "yellow": (230, 230, 30),
    "magenta": (230, 30, 230),
    "cyan": (30, 230, 230),
    "white": (230, 230, 230),
    "orange": (230, 130, 30),
}
# Within the square from -1 to 1. y points down.
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "disc": lambda x, y: np.hypot(x, y) <= 1,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) <= 1,
    "triangle": lambda x, y: 2 * abs(x) <= 1 + y,
    "wedge": lambda x, y: 2 * abs(x) <= 1 - y,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) <= 0.2,
    "plus": lambda x, y: np.minimum(abs(x), abs(y)) <= 0.25,
    "cross": lambda x, y: abs(abs(x) - abs(y)) <= 0.35,
    "hourglass": lambda x, y: abs(x) <= abs(y),
}
SHADE, GROUND = 20, 60  # how far a colour strays, and how far the ground does from black


def figure_name(number: int) -> str:
    shape, colour = divmod(number, len(COLOURS))
    return f"{list(COLOURS)[colour]} {list(SHAPES)[shape]}"


def paint(number: int, pixels: int, rng: np.random.Generator) -> UInt8[np.ndarray, "pixels pixels 3"]:
    colour, shape = figure_name(number).split()
    radius = rng.uniform(0.3, 0.45) * pixels
    y, x = ((axis + 0.5 - rng.uniform(radius, pixels - radius)) / radius for axis in np.ogrid[:pixels, :pixels])
    inside = SHAPES[shape](x, y) & (abs(x) <= 1) & (abs(y) <= 1)
    shades = [rng.integers(GROUND, size=3), COLOURS[colour] + rng.integers(-SHADE, SHADE + 1, 3)]
    return np.array(shades, np.uint8).take(inside.view(np.uint8), axis=0)
