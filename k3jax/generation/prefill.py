"""Cuts prompts into chunks. A chunk takes the texts that have most left, so a long prompt pads no short ones."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from k3jax.data.images import Picture
from k3jax.generation.programs import FEATURE
from k3jax.generation.prompts import Encoded
from k3jax.generation.sharding import GROUPS
from k3jax.model.chunk import Chunk

MIN_TOKENS, GROWTH = 16, 4  # a chunk's row has 16, 64, 256, ... tokens, so that few shapes are ever compiled
MAX_SHARED_TOKENS = 2**14  # of all groups' chunks, since each device's experts see them all
SHORT_PROMPT = 32  # decoding's programs read so few tokens in far less time than others take to compile


def default_chunk_tokens(mesh: Mesh, longest: int) -> int:
    if longest <= SHORT_PROMPT:
        return 1
    most = 512 if mesh.devices.flat[0].platform == "cpu" else 2048
    return max(MIN_TOKENS, min(most, MAX_SHARED_TOKENS // mesh.shape[GROUPS]))


def chunk_shape(longest: int, texts: int, chunk_tokens: int) -> tuple[int, int]:
    """The rows and tokens that one group of devices takes at once, if it holds `texts`."""
    if min(longest, chunk_tokens) <= 1:
        return texts, 1  # decoding's own programs
    tokens = MIN_TOKENS
    while tokens < longest:
        tokens *= GROWTH
    tokens = min(tokens, chunk_tokens)
    return min(texts, chunk_tokens // tokens), tokens


def cut_into_chunks(
    prompts: Sequence[Encoded],
    lengths: Int[np.ndarray, "groups texts"],
    chunk_tokens: int,
    features_of: Callable[[Picture], Float[np.ndarray, "T D"]],
) -> Iterator[tuple[Int[np.ndarray, "B T"], Float[np.ndarray, "B T D"] | None, Chunk]]:
    """For texts that have `lengths` so far: each chunk's tokens, its pictures' features if any, and its place."""
    groups, held = lengths.shape
    sizes, done = np.zeros((2, lengths.size), np.int32)
    sizes[: len(prompts)] = [len(prompt.tokens) for prompt in prompts]
    rows, size = chunk_shape(int(sizes.max()), held, chunk_tokens)

    @functools.lru_cache(maxsize=len(prompts) + 1)  # for the pictures that a chunk's end has cut
    def picture_features(text: int, item: int) -> np.ndarray:
        return features_of(prompts[text].items[item].picture)

    while (left := sizes - done).any():
        within_group = np.sort(np.argsort(-left.reshape(groups, held), axis=1, kind="stable")[:, :rows], axis=1)
        texts = (within_group + held * np.arange(groups)[:, None]).ravel()
        counts = np.minimum(left[texts], size)
        tokens, features = np.zeros((len(texts), size), np.int32), None
        for row in counts.nonzero()[0]:
            text, first, count = texts[row], done[texts[row]], counts[row]
            tokens[row, :count] = prompts[text].tokens[first : first + count]
            for item, (start, picture) in enumerate(prompts[text].items):
                low, high = max(start, first), min(start + picture.tokens, first + count)
                if low < high:
                    own = picture_features(text, item)
                    if features is None:
                        features = np.zeros((*tokens.shape, own.shape[1]), own.dtype)
                    tokens[row, low - first : high - first] = FEATURE
                    features[row, low - first : high - first] = own[low - start : high - start]
        yield tokens, features, host_chunk(within_group.ravel(), (lengths.ravel() + done)[texts], counts, size)
        done[texts] += counts


def host_chunk(texts: np.ndarray, lengths: np.ndarray, counts: np.ndarray, size: int) -> Chunk:
    return Chunk._make([texts.astype(np.int32), lengths.astype(np.int32), np.arange(size) < counts[:, None]])
