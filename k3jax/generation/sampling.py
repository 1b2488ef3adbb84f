"""From logits to a token: temperature, then top-k, then top-p."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int, UInt32

from k3jax.generation.options import Options

MAX_TEMPERATURE = 1e30  # as flat as any higher one, and within float32


class Sampling(NamedTuple):
    """Arrays, so that one program serves all values."""

    temperature: Float[ArrayLike, ""]
    top_k: Int[ArrayLike, ""]
    top_p: Float[ArrayLike, ""]

    @classmethod
    def of(cls, options: Options, vocab_size: int) -> "Sampling":
        temperature = np.float32(min(options.temperature, MAX_TEMPERATURE))
        return cls(temperature, np.int32(options.top_k or vocab_size), np.float32(options.top_p))


def sample(
    logits: Float[Array, "B V"], keys: UInt32[Array, "B 2"], sampling: Sampling
) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
    """Each row's token, which depends on that row alone, and its log-probability under the model itself."""
    temperature, top_k, top_p = map(jnp.asarray, sampling)
    gaps = jnp.abs(logits.max(axis=1, keepdims=True) - logits)

    def draw() -> Array:
        scores = -gaps / temperature
        scores = lax.cond(
            top_k < gaps.shape[1],
            lambda: jnp.where(_best_with(top_k, jnp.ones(gaps.shape, jnp.int32), gaps), scores, -jnp.inf),
            lambda: scores,
        )
        scores = lax.cond(
            top_p < 1,
            lambda: jnp.where(_best_with(top_p, jax.nn.softmax(scores), gaps), scores, -jnp.inf),
            lambda: scores,
        )
        # The default mode cuts the noise short, which would starve a large vocabulary's rare tokens.
        noise = jax.vmap(lambda key: jax.random.gumbel(key, gaps.shape[1:], jnp.float32, mode="high"))
        return scores + noise(jax.random.wrap_key_data(keys, impl="threefry2x32"))

    tokens = lax.cond(temperature > 0, draw, lambda: logits).argmax(axis=1).astype(jnp.int32)
    return tokens, jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=1)[:, 0]


def _best_with(needed: Array, masses: Array, gaps: Float[Array, "B V"]) -> Bool[Array, "B V"]:
    """The fewest likeliest tokens whose masses add up to `needed`, and any that tie with the last.

    Positive floats are ordered like their bits, so 31 sums find the last one's gap. A sort takes far longer.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def refine(step: Array, limit: Array) -> Array:
        wider = limit | (2**30 >> step)
        return jnp.where(jnp.sum(masses, axis=1, keepdims=True, where=bits < wider) < needed, wider, limit)

    return bits <= lax.fori_loop(0, 31, refine, jnp.zeros((len(gaps), 1), jnp.int32))
