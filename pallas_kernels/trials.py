"""A hard input for each operation, on which a kernel can be compared with the XLA path and timed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import attention, convolution, cross_entropy, grouped_matmul, kda, residuals
from pallas_kernels.attention import bidirectional
from pallas_kernels.attention.passes import IGNORED, Passes
from pallas_kernels.backends import Backends
from pallas_kernels.documents import document_starts

HARD_KDA_CASES = (("identical", 0.0), ("alternating", -0.02), ("correlated", -0.02), ("random", -5.0), ("random", None))
"""How keys relate, and the log-decay. None is a mix by channel."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The widths decide which backends serve, and how they are tuned. The defaults are Kimi K3's."""

    tokens: int
    dtype: str = "bfloat16"
    heads: int = 96
    kda_head_width: int = 128
    key_width: int = 192
    value_width: int = 128
    latent_width: int = 3584
    expert_width: int = 3072
    width: int = 7168
    vocab_size: int = 163_840
    vision_heads: int = 12
    vision_head_width: int = 128


@dataclass(frozen=True)
class Trial:
    backends: Backends
    dtype: str
    widths: tuple[int, ...]
    run: Callable[..., Any]  # of (backend, interpret, *arrays), and differentiable in the arrays
    cases: Callable[[], list[list[Array]]]  # sets of arrays, all of the same shapes
    others: Callable[..., Any] = lambda *_: ()  # of the same arguments: more uses of the kernel, checked but not timed


def kda_trial(sizes: Sizes, packed: bool = True) -> Trial:
    shape = (1, sizes.tokens, sizes.heads, sizes.kda_head_width)
    segment_ids = packed_segments(sizes.tokens) if packed else None

    def run(backend: str, interpret: bool, *arrays: Array) -> Any:
        q, k, v, logits, beta, state = arrays
        return kda.kda(q, k, v, logits, beta, segment_ids, state, backend, interpret, activate=True)

    def case(keys: str, log_decay: float | None) -> list[Array]:
        q, noise, v, state = _normal("float32", shape, shape, shape, (1, *shape[2:], shape[3]))
        base, sign = noise[:, :1], 1 - 2 * (jnp.arange(sizes.tokens)[:, None, None] % 2)
        k = {"random": noise, "identical": base + 0 * noise, "alternating": base * sign}.get(keys, base + 0.1 * noise)
        decays = np.resize([0, -0.02, -1, -3, -5] if log_decay is None else log_decay, shape[2:])
        logits = jnp.broadcast_to(jax.scipy.special.logit(np.clip(decays / -5, 1e-6, 1 - 1e-3)), shape)
        beta = jnp.full(shape[:3], 0.5 if keys == "random" else 0.99, jnp.float32)
        return [*(x.astype(sizes.dtype) for x in (q, k, v)), logits.astype(jnp.float32), beta, state]

    return Trial(kda.BACKENDS, sizes.dtype, shape[3:] * 2, run, lambda: [case(*hard) for hard in HARD_KDA_CASES])


def convolution_trial(sizes: Sizes) -> Trial:
    """The first document began two tokens before the row."""
    channels, segment_ids = (sizes.heads, sizes.kda_head_width), packed_segments(sizes.tokens)

    def run(backend: str, interpret: bool, x: Array, before: Array, taps: Array) -> Array:
        position = jnp.arange(sizes.tokens) - jnp.where(segment_ids == 0, -2, document_starts(jnp.array(segment_ids)))
        return convolution.convolve(x, before, taps, position, backend, interpret)

    def cases() -> list[list[Array]]:
        x, before = _normal(sizes.dtype, (1, sizes.tokens, *channels), (1, convolution.TAPS - 1, *channels))
        return [[x, before, *_normal("float32", (convolution.TAPS, *channels))]]

    return Trial(convolution.BACKENDS, sizes.dtype, (), run, cases)


def residuals_trial(sizes: Sizes) -> Trial:
    shape = (1, sizes.tokens, sizes.width)

    def run(
        backend: str, interpret: bool, blocks: Array, partial: Array, query: Array, gain: Array, finished: int = 3
    ) -> Any:
        query = query * 2 * sizes.width**-0.5
        return residuals.read_residuals(blocks, partial, finished, query, gain, backend, interpret)

    def cases() -> list[list[Array]]:
        return [[*_normal(sizes.dtype, (4, *shape), shape), *_normal("float32", shape[2:], shape[2:])]]

    def as_recomputed(backend: str, interpret: bool, blocks: Array, *rest: Array) -> Any:
        """With the blocks' gradient in float32: in the first layer, which has none finished, and in the last."""

        def gradients(finished: int) -> Any:
            values, pullback = jax.vjp(
                functools.partial(run, backend, interpret, finished=finished), blocks.astype(jnp.float32), *rest
            )
            return pullback((rest[0], *values[1:]))

        return gradients(0), gradients(len(blocks))

    return Trial(residuals.BACKENDS, sizes.dtype, shape[2:], run, cases, as_recomputed)


def attention_trial(sizes: Sizes) -> Trial:
    widths, segment_ids = (sizes.key_width, sizes.value_width), packed_segments(sizes.tokens)

    def run(backend: str, interpret: bool, *qkv: Any) -> Any:
        return attention.causal_attention(qkv[0] * 4, *qkv[1:3], segment_ids, backend, interpret)  # a sharp softmax

    def over_earlier_keys(backend: str, interpret: bool, *qkv: Array) -> Any:
        """As context shards call it, with queries that take no part in the gradients."""
        (q, k, v), passes = (x[0] for x in qkv), Passes(backend, interpret)
        starts, takes_part = jnp.full(len(q), len(k) // 3), jnp.arange(len(q))[:, None] < len(q) // 2
        out, largest, log_total = passes.forward(q, k, v, starts, causal=False)
        merged = jnp.where(takes_part, log_total + 1, IGNORED)
        return out, largest, passes.backward(q, k, v, starts, out, merged, v, causal=False)

    shapes = [(1, sizes.tokens, sizes.heads, width) for width in (widths[0], *widths)]
    return Trial(
        attention.BACKENDS, sizes.dtype, widths, run, lambda: [_normal(sizes.dtype, *shapes)], over_earlier_keys
    )


def bidirectional_trial(sizes: Sizes) -> Trial:
    shape, segment_ids = (sizes.tokens, sizes.vision_heads, sizes.vision_head_width), packed_segments(sizes.tokens)[0]

    def run(backend: str, interpret: bool, q: Array, k: Array, v: Array) -> Array:
        return bidirectional.bidirectional_attention(q * 4, k, v, segment_ids, backend, interpret)

    return Trial(bidirectional.BACKENDS, sizes.dtype, shape[2:], run, lambda: [_normal(sizes.dtype, *[shape] * 3)])


def grouped_matmul_trial(sizes: Sizes) -> Trial:
    widths, rows = (sizes.latent_width, sizes.expert_width), sizes.tokens
    group_sizes = np.array([0, 1, rows // 2 + 3, 0, 7, rows // 3, 0], np.int32)  # and some rows in no group

    def run(backend: str, _interpret: bool, x: Array, up: Array, down: Array) -> Array:
        for weights in (up, down):
            x = grouped_matmul.grouped_matmul(x, weights, group_sizes, backend)
        return x

    def cases() -> list[list[Array]]:
        weights = _normal("float32", *((len(group_sizes), *shape) for shape in (widths, widths[::-1])))
        return [[*_normal(sizes.dtype, (rows, widths[0])), *(x * x.shape[1] ** -0.5 for x in weights)]]

    def without_rows(backend: str, _interpret: bool, x: Array, up: Array, _down: Array) -> Any:
        """As in an expert exchange's last round."""
        out, pullback = jax.vjp(lambda x, up: grouped_matmul.grouped_matmul(x, up, 0 * group_sizes, backend), x, up)
        return out, pullback(jnp.ones_like(out))

    return Trial(grouped_matmul.BACKENDS, sizes.dtype, widths, run, cases, without_rows)


def loss_trial(sizes: Sizes) -> Trial:
    widths, rng = (sizes.width, sizes.vocab_size), np.random.default_rng(0)
    targets = rng.integers(sizes.vocab_size, size=sizes.tokens, dtype=np.int32)
    weights = rng.choice(np.array([0, 1, 5], np.float32), sizes.tokens)

    def run(backend: str, _interpret: bool, hidden: Array, head: Array) -> Any:
        return cross_entropy.cross_entropy(hidden, head * 2 * sizes.width**-0.5, targets, weights, backend)

    def cases() -> list[list[Array]]:
        return [[*_normal(sizes.dtype, (sizes.tokens, sizes.width)), *_normal("float32", widths)]]

    return Trial(cross_entropy.BACKENDS, sizes.dtype, widths, run, cases)


def packed_segments(tokens: int) -> np.ndarray:
    """One long document, after short ones that end on and beside the edges of tiles and chunks."""
    ends = np.cumsum([9, 1, 2, 3, 1, 48, 65, 63])
    return np.searchsorted(ends, np.arange(tokens), side="right").astype(np.int32)[None]


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, shape, jnp.float32).astype(dtype) for key, shape in zip(keys, shapes, strict=True)]
