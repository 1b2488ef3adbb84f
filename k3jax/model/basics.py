"""Projections, RMSNorm and the SiTU-GLU MLP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from k3jax.weights import Initializer, Role, Weight, vector
from pallas_kernels.norms import EPSILON, rms_norm
from pallas_kernels.products import product


def project(x: Float[Array, "*rows N"], weight: Weight, out_dtype: DTypeLike | None = None) -> Array:
    """x times a weight of [N, ...], computed in x's type."""
    matrix = weight[...]
    rows, columns = x.reshape(-1, len(matrix)), matrix.reshape(len(matrix), -1)
    return product("mn,no->mo", rows, columns, x.dtype, out_dtype or x.dtype).reshape(*x.shape[:-1], *matrix.shape[1:])


class RMSNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float = EPSILON) -> None:
        self.gain = vector(1, size)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*rows N"]) -> Float[Array, "*rows N"]:
        return rms_norm(x, self.gain[...], self.epsilon)


@jax.checkpoint  # cheaper to recompute than to keep its five intermediate results
def situ_glu(gate: Float[Array, "*rows N"], up: Float[Array, "*rows N"]) -> Float[Array, "*rows N"]:
    """SwiGLU with both factors softly capped, at 4 and 25."""
    a, u = gate.astype(jnp.float32), up.astype(jnp.float32)
    return (4 * jnp.tanh(a / 4) * jax.nn.sigmoid(a) * 25 * jnp.tanh(u / 25)).astype(gate.dtype)


class MLP(nnx.Module):
    def __init__(self, width: int, hidden: int, init: Initializer) -> None:
        self.gate = init.normal(Role.MATRIX, width=width, channels=hidden)
        self.up = init.normal(Role.MATRIX, width=width, channels=hidden)
        self.down = init.normal(Role.MATRIX, inputs=hidden, width=width)

    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        return project(situ_glu(project(x, self.gate), project(x, self.up)), self.down)
