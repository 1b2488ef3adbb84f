"""KDA in plain XLA: a scan over chunks, whose backward pass keeps the inputs, the states and a few small results."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

from pallas_kernels.kda.chunk import Head, pad_to_chunks, run_chunk
from pallas_kernels.platform import target_platform

KEPT = "kept by KDA"


def kda_xla(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    log_decay: Float[Array, "B T H K"],
    beta: Float[Array, "B T H"],
    starts: Int[Array, "B T"],
    state: Float[Array, "B H K V"],
    *,
    activate: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    batch, length = starts.shape
    size = _chunk_size(q.shape[-1])

    def run_head(head: Head, document: Array) -> tuple[Array, Array]:
        return run_chunk([head], document, activate=activate, keep=functools.partial(checkpoint_name, name=KEPT))[0]

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(KEPT))
    def step(state: Array, chunk: list[Array]) -> tuple[Array, Array]:
        q, k, v, log_decay, beta = (x.swapaxes(1, 2) for x in chunk[:-1])
        heads = Head(state, q, k, v, log_decay, beta[:, :, None])
        state, out = jax.vmap(jax.vmap(run_head, (0, None)))(heads, chunk[-1][:, None])
        return state, out.swapaxes(1, 2)

    padded = pad_to_chunks(q, k, v, log_decay, beta, starts, size, activate)
    state, out = lax.scan(step, state.mT, [x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in padded])
    return jnp.reshape(out.swapaxes(0, 1), (batch, -1, *v.shape[2:]))[:, :length], state.mT


def _chunk_size(key_width: int) -> int:
    """Work inside a chunk grows with its size, and work on the state with the number of chunks."""
    return 16 if target_platform() == "cpu" and key_width <= 64 else 64
