"""What turns a KDA layer's raw projections into the inputs of the recurrence."""

import jax
import jax.numpy as jnp
from jax import Array, lax

MIN_LOG_DECAY = -5.0
NO_DECAY_LOGIT = -1e4
NORM_EPSILON = 1e-6


def activate_inputs(q: Array, k: Array, decay_logits: Array) -> tuple[Array, Array, Array]:
    """Unit keys, unit queries scaled by K^-0.5, and the bounded log-decay."""
    return (
        _normalize(q) * q.shape[-1] ** -0.5,
        _normalize(k),
        bounded_log_decay(decay_logits),
    )


def bounded_log_decay(logits: Array) -> Array:
    return MIN_LOG_DECAY * jax.nn.sigmoid(logits)


def _normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + NORM_EPSILON)
