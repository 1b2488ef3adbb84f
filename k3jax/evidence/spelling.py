"""From the pieces of a puzzle to tokens."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from k3jax.config import PatchBudget
from k3jax.data.images import as_shown, make_picture, spell
from k3jax.data.rows import Item
from k3jax.errors import UserError
from k3jax.evidence.puzzle import Drawing, Excerpt, Piece
from k3jax.tokenizers import Tokenizer

NEW = -1  # the origin of a token that is no part of the background


class Spelled(NamedTuple):
    """Pieces laid end to end."""

    tokens: Int[np.ndarray, " T"]
    origins: Int[np.ndarray, " T"]  # where in the text each token was taken from
    bounds: Int[np.ndarray, " pieces+1"]
    items: list[tuple[Item, str]]  # with what each shows

    @property
    def patches(self) -> PatchBudget:
        grids = np.array([item.picture.grid for item, _ in self.items], int).reshape(-1, 3)
        sizes, frames = grids.prod(axis=1), grids[:, 0]
        return PatchBudget(row=int(sizes.sum()), item=int(sizes.max(initial=0)), frames=int(frames.max(initial=0)))


def spell_pieces(pieces: Sequence[Piece], text: Int[np.ndarray, " _"], tokenizer: Tokenizer) -> Spelled:
    runs: list[Sequence[int] | np.ndarray] = []
    excerpts, items, bounds, length = {}, [], [0], 0
    for piece in pieces:
        for element in piece:
            if isinstance(element, Excerpt):
                if not 0 <= element.start <= element.stop <= len(text):
                    raise UserError(f"{element} lies outside a text of {len(text)} tokens")
                excerpts[length] = element
                runs.append(text[element.start : element.stop])
            elif isinstance(element, Drawing):
                picture = make_picture([as_shown(frame) for frame in element.frames])
                tokens, first_placeholder = spell(picture, tokenizer)
                items.append((Item(length + first_placeholder, picture), element.shows))
                runs.append(tokens)
            else:
                runs.append(tokenizer.encode(element) if isinstance(element, str) else [_checked(element, tokenizer)])
            length += len(runs[-1])
        bounds.append(length)
    origins = np.full(length, NEW)
    for start, excerpt in excerpts.items():
        origins[start : start + excerpt.stop - excerpt.start] = np.arange(excerpt.start, excerpt.stop)
    return Spelled(np.concatenate(runs, dtype=np.int32), origins, np.array(bounds), items)


def _checked(token: int, tokenizer: Tokenizer) -> int:
    if not 0 <= operator.index(token) < tokenizer.vocab_size or token in tokenizer.media:
        raise UserError(f"{token} is no token of text, and no symbol")
    return token
