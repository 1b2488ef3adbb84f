"""The short causal convolution, and its SiLU, that KDA's queries, keys and values pass through."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.backends import TRITON, Backends, Needs
from pallas_kernels.shapes import check_shapes

__all__ = ["BACKENDS", "TAPS", "convolve"]

BACKENDS = Backends("convolution", triton=Needs(**TRITON), xla=Needs())
TAPS = 4  # the Triton kernels are written out for this number


@functools.partial(jax.jit, static_argnames=("backend", "interpret"))
def convolve(
    x: Float[Array, "B T H K"],
    before: Float[Array, "B taps-1 H K"],
    taps: Float[Array, "taps H K"],
    position: Int[Array, "B T"],
    backend: str | None = None,
    interpret: Any = False,
) -> Float[Array, "B T H K"]:
    """Each channel by itself. The last tap is the token's own, and none reaches back past `position` 0."""
    check_shapes(
        f"x of {x.shape}",
        before=(before, (len(x), TAPS - 1, *x.shape[2:])),
        taps=(taps, (TAPS, *x.shape[2:])),
        position=(position, x.shape[:2]),
    )
    before, taps = before.astype(x.dtype), taps.astype(jnp.float32)
    if BACKENDS.choose(backend, x.dtype, (), interpret) == "xla":
        return _convolve_xla(jnp.concatenate([before, x], axis=1), taps, position)
    from pallas_kernels.convolution.triton import convolve_triton

    return convolve_triton(bool(interpret), x, before, taps, position)


@jax.checkpoint  # or the backward pass would keep a masked copy of the input for each tap
def _convolve_xla(padded: Array, taps: Array, position: Array) -> Array:
    total = jnp.zeros((), jnp.float32)
    for tap, weights in enumerate(taps):
        in_document = (position[:, :, None, None] >= TAPS - 1 - tap) | (tap == TAPS - 1)
        total += weights * jnp.where(in_document, padded[:, tap : tap + position.shape[1]], 0)
    return jax.nn.silu(total).astype(padded.dtype)
