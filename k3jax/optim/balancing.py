"""The routers' next biases, by Quantile Balancing or by a rule that it is compared with."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from k3jax.config import Optimizer
from k3jax.optim.quantile_balancing import balance


def next_bias(
    config: Optimizer,
    bias: Float[Array, "*layers E"],
    load: Int[Array, "*layers E"],
    histogram: Int[Array, "*layers E bins"],
    experts_per_token: int,
) -> Float[Array, "*layers E"]:
    match config.balancing:
        case "quantile":
            return balance(bias, histogram, experts_per_token)
        case "sign":  # DeepSeek-V3's: a fixed step up for each expert with too few tokens, and down for the others
            return bias + config.sign_step * jnp.sign(jnp.mean(load, axis=-1, keepdims=True) - load)
        case "none":
            return bias


def overload(load: Int[Array, "*layers E"]) -> Float[Array, "*layers"]:
    """The busiest expert's load over the mean load, minus 1."""
    mean = jnp.mean(load, axis=-1)
    return jnp.where(mean > 0, jnp.max(load, axis=-1) / mean - 1, 0)
