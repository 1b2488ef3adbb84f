"""Images as Moonshot's processor gives them: one placeholder an item, all patches in one array, and their grids."""

import numpy as np
from jaxtyping import ArrayLike, Int, UInt8

from k3jax.data.images import MAX_FRAMES, MERGE, PATCH, Picture
from k3jax.data.rows import Item


def split_pictures(patches: UInt8[ArrayLike, "P 3 14 14"], grid_thw: Int[ArrayLike, "items 3"]) -> list[Picture]:
    patches, grids = np.asarray(patches), np.asarray(grid_thw)
    if grids.ndim != 2 or grids.shape[1] != 3 or grids.dtype.kind not in "iu":
        raise ValueError(f"grid_thw must be integers of [items, 3], not {grids.dtype} of {grids.shape}")
    for frames, rows, columns in grids.tolist():
        if not 1 <= frames <= MAX_FRAMES or min(rows, columns) < 1 or rows % MERGE or columns % MERGE:
            raise ValueError(f"a grid has 1 to {MAX_FRAMES} frames and even sides, not {[frames, rows, columns]}")
    sizes = grids.prod(axis=1)
    shape = (int(sizes.sum()), 3, PATCH, PATCH)
    if patches.dtype != np.uint8 or patches.shape != shape:
        raise ValueError(f"these grids need unscaled uint8 patches of {shape}, not {patches.dtype} of {patches.shape}")
    return [
        Picture(part.reshape(*grid, *shape[1:]), (grid[2] * PATCH, grid[1] * PATCH))
        for part, grid in zip(np.split(patches, sizes.cumsum())[:-1], grids.tolist(), strict=True)
    ]


def expand(
    tokens: Int[ArrayLike, "B N"], pictures: list[Picture], placeholder: int
) -> tuple[Int[np.ndarray, "B T"], list[list[Item]]]:
    """Repeats each placeholder for every token of its picture. The rows take the pictures in order."""
    tokens = np.asarray(tokens)
    places = tokens == placeholder
    if tokens.ndim != 2 or places.sum() != len(pictures):
        found = f"{tokens.shape} with {places.sum()}"
        raise ValueError(f"tokens must be [B, T] with {len(pictures)} placeholders (id {placeholder}), not {found}")
    repeats = np.ones(tokens.shape, int)
    repeats[places] = [picture.tokens for picture in pictures]
    if len(set(lengths := repeats.sum(axis=1).tolist())) > 1:
        raise ValueError(f"with their pictures the rows must be equally long, not {lengths}; pad them at the end")
    starts, remaining = repeats.cumsum(axis=1) - repeats, iter(pictures)
    items = [[Item(int(start), next(remaining)) for start in row[own]] for row, own in zip(starts, places, strict=True)]
    return np.repeat(tokens, repeats.ravel()).reshape(len(tokens), -1), items
