"""What a layer reads under block attention residuals: the RMSNorm of a softmax mixture of block sums.

S is the number of blocks here.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.backends import TRITON, Backends, Needs, multiples_of
from pallas_kernels.norms import rms_norm
from pallas_kernels.residuals.xla import mix, mixing_weights

__all__ = ["BACKENDS", "mixing_weights", "read_residuals"]

BACKENDS = Backends("residuals", triton=Needs(**TRITON, widths=multiples_of(1, up_to=16_384)), xla=Needs())


@functools.partial(jax.jit, static_argnames=("backend", "interpret"))
def read_residuals(
    blocks: Float[Array, "S B T D"],
    partial: Float[Array, "B T D"],
    finished: Int[Array, ""] | int,
    query: Float[Array, " D"],
    gain: Float[Array, " D"],
    backend: str | None = None,
    interpret: Any = False,
) -> tuple[Float[Array, "B T D"], Float[Array, "S B T D"], Float[Array, "B T D"]]:
    """Mixes the first `finished` blocks and `partial`. A source's score is `query` times the source at unit RMS.

    It hands `blocks` and `partial` on unchanged. If later readers take those, their gradients add up in place.
    """
    if BACKENDS.choose(backend, partial.dtype, partial.shape[-1:], interpret) == "xla":
        return rms_norm(mix(blocks, partial, finished, query), gain), blocks, partial
    from pallas_kernels.residuals.triton import read_residuals_triton

    return read_residuals_triton(bool(interpret), blocks, partial, jnp.full(1, finished, jnp.int32), query, gain)
