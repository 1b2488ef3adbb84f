"""Kimi Delta Attention: a gated delta rule with a decay for each key channel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.backends import HALF, TRITON, Backends, Needs, multiples_of
from pallas_kernels.documents import document_starts
from pallas_kernels.kda.reference import kda_reference
from pallas_kernels.kda.xla import kda_xla
from pallas_kernels.shapes import check_shapes

__all__ = ["BACKENDS", "kda"]

BACKENDS = Backends(
    "KDA",
    triton=Needs(**TRITON, widths=multiples_of(1, up_to=128)),
    pallas_tpu=Needs(
        platform="tpu", dtypes=("bfloat16", "float32"), widths=multiples_of(1, up_to=256), interprets=True
    ),
    xla=Needs(dtypes=("bfloat16", "float32")),
    reference=Needs(dtypes=(*HALF, "float32", "float64")),
)


@functools.partial(jax.jit, static_argnames=("backend", "interpret", "activate"))
def kda(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    log_decay: Float[Array, "B T H K"],
    beta: Float[Array, "B T H"],
    segment_ids: Int[Array, "B T"] | None = None,
    initial_state: Float[Array, "B H K V"] | None = None,
    backend: str | None = None,
    interpret: Any = False,
    *,
    activate: bool = False,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """Runs, for each head and any T,

        S = diag(exp(log_decay_t)) S;   S += beta_t k_t (v_t - S^T k_t)^T;   out_t = S^T q_t

    and returns the outputs, in `v`'s type, and the final state, in float32.

    Args:
        log_decay: must lie in [-5, 0]. The chunked backends rely on that bound.
        segment_ids: the state returns to zero wherever the id changes.
        initial_state: the state before each row's first document. Zero by default.
        backend: one of `BACKENDS`, or None for the best on this device. It never falls back.
        interpret: True, or `pltpu.InterpretParams`, runs a device kernel on the CPU.
        activate: takes raw projections. `q` and `k` are scaled to unit length, `q` also by K^-0.5,
            and `log_decay` holds logits z, for a log-decay of -5 sigmoid(z). This saves memory.
    """
    _check_shapes(q, k, v, log_decay, beta, segment_ids, initial_state)
    batch, length, heads, key_width = q.shape
    run = _implementation(BACKENDS.choose(backend, v.dtype, (key_width, v.shape[-1]), interpret), interpret)
    state_dtype = jnp.promote_types(v.dtype, jnp.float32)
    if initial_state is None:
        initial_state = jnp.zeros((batch, heads, key_width, v.shape[-1]))
    starts = jnp.zeros((batch, length), jnp.int32) if segment_ids is None else document_starts(segment_ids)
    beta, state = beta.astype(state_dtype), initial_state.astype(state_dtype)
    return run(q, k, v, log_decay, beta, starts, state, activate=activate)


def _implementation(backend: str, interpret: Any) -> Callable[..., tuple[Array, Array]]:
    if backend == "pallas_tpu":
        from pallas_kernels.kda.pallas_tpu import kda_pallas_tpu  # Pallas is slow to import

        return functools.partial(kda_pallas_tpu, interpret=interpret)
    if backend == "triton":
        from pallas_kernels.kda.triton import kda_triton

        return functools.partial(kda_triton, interpret=interpret)
    return kda_xla if backend == "xla" else kda_reference


def _check_shapes(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, segment_ids: Array | None, state: Array | None
) -> None:
    if q.ndim != 4 or v.ndim != 4:
        raise ValueError(f"q and v must be [batch, tokens, heads, width], not {q.shape} and {v.shape}")
    batch, length, heads, key_width = q.shape
    check_shapes(
        f"q of {q.shape}",
        k=(k, q.shape),
        v=(v, (batch, length, heads, v.shape[-1])),
        log_decay=(log_decay, q.shape),
        beta=(beta, (batch, length, heads)),
        segment_ids=(segment_ids, (batch, length)),
        initial_state=(state, (batch, heads, key_width, v.shape[-1])),
    )
