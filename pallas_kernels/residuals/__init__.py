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
from pallas_kernels.shapes import check_shapes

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
    stacked, vector = (len(blocks), *partial.shape), partial.shape[-1:]
    check_shapes(f"partial of {partial.shape}", blocks=(blocks, stacked), query=(query, vector), gain=(gain, vector))
    query, gain = query.astype(jnp.float32), gain.astype(jnp.float32)
    if BACKENDS.choose(backend, partial.dtype, partial.shape[-1:], interpret) == "xla":
        return rms_norm(mix(blocks, partial, finished, query), gain), blocks, partial
    from pallas_kernels.residuals.triton import read_residuals_triton

    count = jnp.full(1, jnp.minimum(finished, len(blocks)), jnp.int32)
    return read_residuals_triton(bool(interpret), blocks, partial, count, query, gain)
