"""Quantile Balancing: the router bias that would have given every expert an equal load.

A token chooses expert j when its bias exceeds the token's *margin* for j: the biased score of the
best expert passed over, minus j's raw score. So the bias that wins a share k/n of the tokens is that
quantile of the margins. Integer histograms of them add up over devices and micro-batches exactly.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from pallas_kernels.routing import histograms

BINS = 1000


def margin_histogram(
    margins: Float[Array, "M E"], bias: Float[Array, " E"], real: Bool[Array, " M"]
) -> Int[Array, "E bins"]:
    low, width = _bin_range(bias)
    bins = jnp.clip(jnp.floor((margins - low) / width), 0, BINS - 1).astype(jnp.int32)
    return histograms(bins, BINS, real)


def balance(
    bias: Float[Array, "*layers E"], histogram: Int[Array, "*layers E bins"], experts_per_token: int
) -> Float[Array, "*layers E"]:
    """The next step's bias, from the histogram of this whole step. A step without tokens changes nothing."""
    experts = bias.shape[-1]
    running = jnp.cumsum(histogram, axis=-1)
    tokens = running[..., -1]
    # The target load, tokens * k / n, as a whole number and a remainder: exact, and without overflow.
    carry, remainder = jnp.divmod(tokens % experts * experts_per_token, experts)
    whole = tokens // experts * experts_per_token + carry

    below = running < (whole + (remainder > 0))[..., None]
    before = jnp.max(running, axis=-1, where=below, initial=0)
    through = jnp.min(jnp.where(below, tokens[..., None], running), axis=-1)
    inside = (whole - before + remainder / experts) / jnp.maximum(through - before, 1)
    low, width = _bin_range(bias)
    quantile = low + (below.sum(axis=-1) + inside) * width
    return jnp.where(tokens > 0, quantile - quantile.mean(axis=-1, keepdims=True), bias)


def _bin_range(bias: Array) -> tuple[Array, Array]:
    """Scores lie in (0, 1), so margins lie within 1 of the biases."""
    low, high = bias.min(axis=-1, keepdims=True) - 1, bias.max(axis=-1, keepdims=True) + 1
    return low, (high - low) / BINS
