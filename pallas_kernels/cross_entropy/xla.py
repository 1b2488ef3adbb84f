"""The loss in plain XLA, a block of tokens at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.padding import split_into_blocks
from pallas_kernels.platform import target_platform
from pallas_kernels.products import product


def score_tokens(
    hidden: Float[Array, "M D"], head: Float[Array, "D N"], targets: Int[Array, " M"]
) -> tuple[Float[Array, " M"], Int[Array, " M"]]:
    """Each token's loss, and the most likely next token. For evaluation."""

    def score(block: list[Array]) -> tuple[Array, Array]:
        logits = product("md,dn->mn", block[0], head, hidden.dtype)
        return _score_block(logits, block[1])[0], logits.argmax(axis=-1)

    losses, predictions = lax.map(score, _blocks(head, hidden, targets))
    return losses.ravel()[: len(targets)], predictions.ravel()[: len(targets)]


@jax.custom_vjp
def cross_entropy_xla(
    hidden: Float[Array, "M D"], head: Float[Array, "D N"], targets: Int[Array, " M"], weights: Float[Array, " M"]
) -> tuple[Float[Array, ""], Float[Array, " M"]]:
    losses = score_tokens(hidden, head, targets)[0]
    return jnp.sum(losses * weights), losses


def _forward(hidden: Array, head: Array, targets: Array, weights: Array) -> tuple[Any, tuple[Array, Array]]:
    """The sum is a scalar, so its gradients can be taken now, while each block's logits exist."""
    narrow = head.astype(hidden.dtype)  # or each block would do so, twice

    def visit(d_head: Array, block: list[Array]) -> tuple[Array, Any]:
        rows, own_targets, own_weights = block
        losses, probabilities = _score_block(product("md,dn->mn", rows, narrow, hidden.dtype), own_targets)
        d_logits = (probabilities - jax.nn.one_hot(own_targets, head.shape[1])) * own_weights[:, None]
        d_rows = product("mn,dn->md", d_logits, narrow, hidden.dtype).astype(hidden.dtype)
        return d_head + product("md,mn->dn", rows, d_logits, hidden.dtype), (losses, d_rows)

    blocks = _blocks(head, hidden, targets, weights)
    d_head, (losses, d_hidden) = lax.scan(visit, jnp.zeros(head.shape, jnp.float32), blocks)
    losses, d_hidden = (lax.collapse(x, 0, 2)[: len(hidden)] for x in (losses, d_hidden))
    return (jnp.sum(losses * weights), losses), (d_hidden, d_head.astype(head.dtype))


def _backward(gradients: tuple[Array, Array], cotangents: Any) -> tuple[Array, Array, None, None]:
    d_hidden, d_head = ((gradient * cotangents[0]).astype(gradient.dtype) for gradient in gradients)
    return d_hidden, d_head, None, None


cross_entropy_xla.defvjp(_forward, _backward)


def _score_block(logits: Array, targets: Array) -> tuple[Array, Array]:
    """The losses and the probabilities, from one exponential of each logit."""
    highest = logits.max(axis=1, keepdims=True)
    shares = jnp.exp(logits - highest)
    total = shares.sum(axis=1, keepdims=True)
    losses = jnp.log(total) + (highest - jnp.take_along_axis(logits, targets[:, None], axis=1))
    return losses[:, 0], shares / total


def _blocks(head: Array, *arrays: Array) -> list[Array]:
    # A CPU wants the logits in cache. An accelerator wants few passes over the head's gradient.
    logits = 2**20 if target_platform() == "cpu" else 2**28
    size = min(len(arrays[0]), max(128, logits // head.shape[1] // 128 * 128))
    return [split_into_blocks(x, size) for x in arrays]
