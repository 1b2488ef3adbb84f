"""The decode state: a batch of texts, and what the model keeps of them. No call changes one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Float, Int

from k3jax.errors import UserError
from k3jax.generation import state_file
from k3jax.generation.options import check_whole
from k3jax.model.latent_cache import CAPACITY_MULTIPLE
from k3jax.parallel.hosts import on_leader

LOGITS, CACHE = "logits", ".cache"


@dataclass(frozen=True, eq=False)
class Text:
    tokens: Int[np.ndarray, " T"] = field(default_factory=lambda: np.zeros(0, np.int32))  # prompts and samples
    ended: bool = False  # at a stop token; only more prompt revives it
    digest: int = 0  # of the tokens and the pictures
    seed: int = 0
    copy: int = 0  # tells equal texts of a batch apart, so that they get different samples


@dataclass(frozen=True, eq=False)
class State:
    texts: tuple[Text, ...]
    capacity: int
    fingerprint: str  # of the model's weights
    dtype: str
    # The next token's logits and each layer's memory, by text. Further rows, and caches past a text's end, are zero.
    arrays: Mapping[str, Any]

    def __repr__(self) -> str:
        lengths = [len(text.tokens) for text in self.texts]
        return f"State(texts of {lengths} tokens, capacity={self.capacity}, dtype={self.dtype})"

    @property
    def logits(self) -> Float[np.ndarray, "B V"]:
        """Of each text's next token."""
        return to_host(self.arrays[LOGITS])[: len(self.texts)]

    def select(self, rows: Sequence[int]) -> "State":
        """These texts, in the host's memory. One that is named twice branches."""
        if not (rows := list(rows)):
            raise UserError("select at least one text")
        for row in rows:
            check_whole("a text's number", row, 0, len(self.texts) - 1)
        texts = tuple(self.texts[row] for row in rows)
        # Whole blocks, so that few slices are ever compiled.
        filled = -(-max(len(text.tokens) for text in texts) // CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE
        chosen = np.array(rows, np.int32)  # on the devices, so that only these travel
        arrays = {
            name: to_host(x[chosen, :filled] if name.endswith(CACHE) else x[chosen]) for name, x in self.arrays.items()
        }
        return replace(self, texts=texts, arrays=arrays)

    @classmethod
    def join(cls, states: Sequence["State"]) -> "State":
        """One batch of all their texts, in the host's memory."""
        if len({(state.fingerprint, state.dtype) for state in states}) != 1:
            raise UserError("states can be joined only if there are some, and all come from one model")
        parts = [state._on_host() for state in states]

        def stack(arrays: list[np.ndarray]) -> np.ndarray:
            longest = max(x.shape[1] for x in arrays)
            return np.concatenate(
                [np.pad(x, [(0, 0), (0, longest - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]) for x in arrays]
            )

        arrays = {name: stack([part.arrays[name] for part in parts]) for name in parts[0].arrays}
        texts, capacity = sum((part.texts for part in parts), ()), max(part.capacity for part in parts)
        return replace(parts[0], texts=texts, capacity=capacity, arrays=arrays)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """To one file, on a disk or in GCS, which holds only the caches' filled part. All hosts must call it."""
        arrays = dict(self._on_host().arrays)
        lengths = np.array([len(text.tokens) for text in self.texts])
        arrays |= {
            name: x[np.arange(x.shape[1]) < lengths[:, None]] for name, x in arrays.items() if name.endswith(CACHE)
        }
        arrays["tokens"] = np.concatenate([text.tokens for text in self.texts])
        texts = [vars(text) | {"tokens": len(text.tokens)} for text in self.texts]
        header = {"texts": texts, "capacity": self.capacity, "fingerprint": self.fingerprint, "dtype": self.dtype}
        on_leader(lambda: state_file.write(path, header, arrays, overwrite))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "State":
        """Into the host's memory. It continues on any devices."""
        header, arrays = state_file.read(path)
        lengths = np.array([text["tokens"] for text in header["texts"]])
        tokens = np.split(arrays.pop("tokens"), lengths.cumsum()[:-1])
        texts = tuple(Text(**text | {"tokens": own}) for text, own in zip(header.pop("texts"), tokens, strict=True))
        filled = np.arange(lengths.max()) < lengths[:, None]
        for name in [name for name in arrays if name.endswith(CACHE)]:
            latents, arrays[name] = arrays[name], np.zeros((*filled.shape, arrays[name].shape[1]), arrays[name].dtype)
            arrays[name][filled] = latents
        return cls(texts, arrays=arrays, **header)

    def _on_host(self) -> "State":
        return self.select(range(len(self.texts)))


def to_host(array: Any) -> np.ndarray:
    spread = isinstance(array, jax.Array) and not array.is_fully_addressable
    return process_allgather(array, tiled=True) if spread else np.array(array)
