"""The output projection and its cross-entropy. No array of tokens x vocabulary is ever held.

N is the vocabulary here.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.backends import Backends, Needs, multiples_of
from pallas_kernels.cross_entropy.xla import cross_entropy_xla, score_tokens
from pallas_kernels.library import drop_tuning_notes

__all__ = ["BACKENDS", "cross_entropy", "score_tokens"]

# On a GPU the library kernel is cuBLAS, which `xla` calls for each block.
BACKENDS = Backends(
    "loss",
    mosaic_tpu=Needs(platform="tpu", packages=("tokamax",), dtypes=("bfloat16",), widths=multiples_of(128)),
    xla=Needs(),
)


@functools.partial(jax.jit, static_argnames="backend")
def cross_entropy(
    hidden: Float[Array, "M D"],
    head: Float[Array, "D N"],
    targets: Int[Array, " M"],
    weights: Float[Array, " M"],
    backend: str | None = None,
) -> tuple[Float[Array, ""], Float[Array, " M"]]:
    """The weighted sum of the tokens' losses, differentiable in `hidden` and `head`, and each loss, which is not."""
    if BACKENDS.choose(backend, hidden.dtype, head.shape) == "xla":
        total, losses = cross_entropy_xla(hidden, head, targets, weights)
        return total, lax.stop_gradient(losses)
    from tokamax.ops import tpu

    drop_tuning_notes()
    kernel = tpu.LinearSoftmaxCrossEntropyLoss(bypass_device_check=True)  # the TPU may be absent
    kernel = kernel.replace(vjp=kernel.vjp.replace(bypass_device_check=True))
    hidden = hidden.astype(jnp.float32).astype(hidden.dtype)  # so that the kernel's float32 gradient gets this type
    losses = kernel(hidden, targets, head.astype(hidden.dtype), reduction="none")
    return jnp.sum(losses * weights), lax.stop_gradient(losses)
