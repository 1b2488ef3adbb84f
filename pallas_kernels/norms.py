"""RMSNorm."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

EPSILON = 1e-5


def inverse_rms(x: Float[Array, "*rows N"], epsilon: float = EPSILON) -> Float[Array, "*rows"]:
    return lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1) + epsilon)


def rms_norm(x: Float[Array, "*rows N"], gain: Float[Array, " N"], epsilon: float = EPSILON) -> Float[Array, "*rows N"]:
    return (x * inverse_rms(x, epsilon)[..., None] * gain).astype(x.dtype)
