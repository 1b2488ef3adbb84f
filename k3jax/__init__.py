"""Pretraining of Kimi K3 in JAX.

Axis letters in shapes:
    B rows      T tokens of a row    M tokens of all rows    D model width    V vocabulary
    H heads     K width of a head    E experts               S finished residual blocks
    A micro-batches                  P patches               N anything else
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

# In place of their packages, which `python -m` still finds.
from k3jax.evaluate import evaluate
from k3jax.generate import generate

if TYPE_CHECKING:
    from jax import Array
    from jaxtyping import ArrayLike, Float, Int, UInt8

    from k3jax.model.decoder import Model

__all__ = ["evaluate", "generate", "load", "logits"]


def load(directory: str | Path, dtype: str = "float32") -> Model:
    """The model in a run's newest checkpoint, in one that is named, or in a folder with the Hugging Face layout.

    `dtype` ("float32" or "bfloat16") is the type that the model computes in.
    """
    from k3jax.pretrained import load_model  # the commands answer bad flags before JAX is imported

    return load_model(str(directory), dtype)


def logits(
    model: Model,
    tokens: Int[ArrayLike, "B N"],
    patches: UInt8[ArrayLike, "P 3 14 14"] | None = None,
    grid_thw: Int[ArrayLike, "items 3"] | None = None,
) -> Float[Array, "B T V"]:
    """Float32 logits of rows in which each image or clip is one placeholder, which its features replace.

    `grid_thw` holds each item's frames, rows and columns of patches. `patches` holds their unscaled pixels, in the
    order (item, frame, row, column). An item becomes rows x columns / 4 tokens.
    """
    from k3jax.model.placeholders import expand, split_pictures

    if patches is None and grid_thw is None:
        return model(tokens)
    if patches is None or grid_thw is None:
        raise ValueError("patches and grid_thw must be given together")
    if model.config.vision is None:
        raise ValueError("this model has no vision tower, so it cannot read pictures")
    expanded, items = expand(tokens, split_pictures(patches, grid_thw), model.config.vision.placeholder)
    return model(expanded, items=items)
