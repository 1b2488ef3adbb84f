"""The mathematics of one chunk, shared by the XLA path and the TPU kernel.

With G the running sum of the log-decay inside the chunk, and S the incoming state:

    L_ij = beta_i sum_c k_ic k_jc exp(G_ic - G_jc), j < i
    A_ij =        sum_c q_ic k_jc exp(G_ic - G_jc), j <= i
    U    = (I + L)^-1 diag(beta) (V - (K * e^G) S)
    O    = (Q * e^G) S + A U
    S   <- diag(e^G_last) S + (K * e^(G_last - G))^T U

The code keeps to two-dimensional operations that a TPU kernel can hold: running sums are products
with a triangle, and the state is stored transposed, so that decay scales its columns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from pallas_kernels.kda.gates import NO_DECAY_LOGIT, activate_inputs
from pallas_kernels.padding import pad_to_multiple
from pallas_kernels.products import TWO_PARTS, product

# With log-decays of -5 or more, factors anchored in the middle of a tile lie within e^+-40.
# Tiles of 32 would fit float32 too, but small gradients times e^-80 would underflow.
TILE = 16

Keep = Callable[[Array], Array]


class Head(NamedTuple):
    state: Float[Array, "V K"]
    q: Float[Array, "C K"]
    k: Float[Array, "C K"]
    v: Float[Array, "C V"]
    log_decay: Float[Array, "C K"]
    beta: Float[Array, "1 C"]


def run_chunk(
    heads: Sequence[Head], document: Float[Array, "1 C"], *, activate: bool, keep: Keep = lambda x: x
) -> list[tuple[Float[Array, "V K"], Float[Array, "C V"]]]:
    """Each head's state after the chunk, and its outputs. C is a power of two, at least `TILE`.

    `document` never falls along the chunk, and is 0 for tokens that continue the incoming state.
    The heads share the products of the inversion, which are many and too small for a matrix unit.
    `keep` may mark the results that cost a backward pass more to recompute than to store.
    """
    chunks = [_Chunk(head, document, activate, keep) for head in heads]
    lower, fine = jnp.concatenate([chunk.lower for chunk in chunks], axis=1), chunks[0].fine
    inverses = _as_inverse(lower, keep(_invert_unit_lower(lax.stop_gradient(lower), fine)), fine)
    return [chunk.finish(inverse) for chunk, inverse in zip(chunks, jnp.split(inverses, len(heads), 1), strict=True)]


class _Chunk:
    """One head's work before the inversion, and after it."""

    def __init__(self, head: Head, document: Array, activate: bool, keep: Keep) -> None:
        self.head, self.dtype, self.keep = head, head.v.dtype, keep
        self.fine = jnp.float32 if self.dtype == jnp.float32 else TWO_PARTS
        q, k, log_decay = (x.astype(jnp.float32) for x in (head.q, head.k, head.log_decay))
        if activate:
            q, k, log_decay = activate_inputs(q, k, log_decay)
        row, column = _indices(len(q), len(q))
        own_document = _as_column(document)
        last_document = jnp.max(document, axis=1, keepdims=True)
        earlier = (own_document == document) & (column < row)

        # Sums over later tokens are taken as such: as a difference, their gradient would cancel badly.
        triangles = jnp.concatenate([jnp.where(column <= row, 1.0, 0.0), jnp.where(column > row, 1.0, 0.0)])
        decay, later_decay = jnp.split(product("ik,kj->ij", triangles, log_decay, self.fine), 2)
        from_start = jnp.where(own_document == 0, jnp.exp(decay), 0.0)
        self.readers = jnp.concatenate([q * from_start, k * from_start])
        self.writers = k * jnp.where(own_document == last_document, jnp.exp(later_decay), 0.0)
        total = jnp.sum(log_decay, axis=0, keepdims=True)
        self.fading = jnp.where(jnp.broadcast_to(last_document, total.shape) == 0, _exp_minus_one(total), -1.0)

        qk, kk = map(keep, _decayed_products(q, k, decay, self.dtype))
        # The diagonal has no decay. Left in that product, its two gradients with respect to the decay
        # would cancel only up to rounding, which near -5 is as large as the true gradient.
        diagonal = jnp.where(row == column, jnp.sum(q * k, axis=1, keepdims=True), 0.0)
        self.attention = jnp.where(earlier, qk, diagonal)
        self.lower = jnp.where(earlier, kk, 0.0) * _as_column(head.beta)

    def finish(self, inverse: Array) -> tuple[Array, Array]:
        state, dtype = self.head.state, self.dtype
        recalled, predicted = jnp.split(product("ik,jk->ij", self.readers, state, dtype), 2)
        # For similar keys the updates are differences and the state their sum. Both would magnify bfloat16's rounding.
        errors = self.keep(self.head.v.astype(jnp.float32) - predicted)
        updates = product("ik,kj->ij", inverse * self.head.beta, errors, self.fine)
        out = recalled + product("ik,kj->ij", self.attention, updates, self.fine)
        written = product("ki,kj->ij", updates, self.writers, self.fine)
        return state + state * self.fading + written, out.astype(dtype)


def pad_to_chunks(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    log_decay: Float[Array, "B T H K"],
    beta: Float[Array, "B T H"],
    starts: Int[Array, "B T"],
    size: int,
    activate: bool,
) -> tuple[Array, ...]:
    """Fills the last chunk with tokens that leave the state alone, and turns `starts` into `document`."""
    q, k, v, beta = (pad_to_multiple(x, size, 1) for x in (q, k, v, beta))
    log_decay = pad_to_multiple(log_decay, size, 1, NO_DECAY_LOGIT if activate else 0)
    starts = jnp.pad(starts, ((0, 0), (0, q.shape[1] - starts.shape[1])), "edge")
    chunk_start = jnp.arange(q.shape[1]) // size * size
    document = jnp.where(starts == 0, 0, jnp.maximum(starts - chunk_start + 1, 0))
    return q, k, v, log_decay, beta, document.astype(jnp.float32)


def _decayed_products(q: Array, k: Array, decay: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """sum_c x_ic k_jc exp(G_ic - G_jc) for x = q and x = k. Valid on and below the diagonal."""
    tiles = q.shape[0] // TILE
    position = lax.broadcasted_iota(jnp.int32, k.shape, 0)
    qk, kk = [], []
    for tile, (q_rows, k_rows, decay_rows) in enumerate(
        zip(jnp.split(q, tiles), jnp.split(k, tiles), jnp.split(decay, tiles), strict=True)
    ):
        anchor = lax.stop_gradient(decay_rows)[TILE // 2 : TILE // 2 + 1]  # cancels in the product
        scale = jnp.exp(decay_rows - anchor)
        rows = jnp.concatenate([q_rows * scale, k_rows * scale])
        columns = k * jnp.exp(jnp.where(position < (tile + 1) * TILE, anchor - decay, 0.0))
        q_part, k_part = jnp.split(product("ik,jk->ij", rows, columns, dtype), 2)
        qk.append(q_part)
        kk.append(k_part)
    return jnp.concatenate(qk), jnp.concatenate(kk)


def _invert_unit_lower(lower: Array, dtype: DTypeLike) -> Array:
    """(I + L)^-1 for squares L that lie side by side, by merging diagonal blocks of doubling size.

    A series in powers of L is shorter, but overflows when keys are nearly equal.
    """
    size = len(lower)
    row, column = _indices(*lower.shape)
    distance = row ^ (column & (size - 1))  # in [n, 2n) for the corner that joins two blocks of size n
    inverse = jnp.where(distance == 0, 1.0, jnp.where(distance == 1, -lower, 0.0))
    for level in range(1, size.bit_length() - 1):
        corner = jnp.where(distance >> level == 1, lower, 0.0)
        half = product("ik,kj->ij", inverse, _block_diagonal(corner), dtype)
        inverse -= product("ik,kj->ij", half, _block_diagonal(inverse), dtype)
    return inverse


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _as_inverse(_lower: Array, inverse: Array, _dtype: DTypeLike) -> Array:
    """`inverse`, with the gradient of (I + L)^-1, which needs nothing else."""
    return inverse


def _invert_backward(dtype: DTypeLike, inverse: Array, cotangent: Array) -> tuple[Array, None]:
    blocks = _block_diagonal(inverse)
    half = product("ik,jk->ij", cotangent, blocks, dtype)
    stacked = product("ki,kj->ij", blocks, _block_diagonal(half), dtype)
    return -functools.reduce(jnp.add, jnp.split(stacked, len(stacked) // len(inverse))), None


_as_inverse.defvjp(lambda _lower, inverse, _dtype: (inverse, inverse), _invert_backward)


def _block_diagonal(squares: Array) -> Array:
    size, width = squares.shape
    if size == width:
        return squares
    row, column = _indices(width, width)
    return jnp.where(row ^ column < size, jnp.concatenate([squares] * (width // size)), 0.0)


def _exp_minus_one(x: Array) -> Array:
    """Accurate near 0, where the rounding of exp would bias a slow decay anew in every chunk."""
    return jnp.where(x > -0.02, x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), jnp.exp(x) - 1)


def _indices(*shape: int) -> tuple[Array, Array]:
    row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return row, column


def _as_column(x: Array) -> Array:
    """[1, C] to [C, 1] without a transpose, which a TPU has only for whole tiles."""
    row, column = _indices(x.shape[1], x.shape[1])
    return jnp.sum(jnp.where(row == column, x, 0.0), axis=1, keepdims=True)
