"""The gradients of what `kda_prepare` made, from the records of both scans: one program for each chunk of each head.

`inverse` holds N^T. A token's *surprise* is its row of N times the misses, and its update U is beta times that.
With Y the gradient of the errors, dA = dO U^T and dL = -Y U^T. Beta's whole gradient is Y times the surprise.
"""

import triton
import triton.language as tl

from pallas_kernels.gpu.launch import dot, tile
from pallas_kernels.kda.triton import tiles
from pallas_kernels.kda.triton.tiles import C


@triton.jit
def kda_product_gradients(
    beta: tl.tensor,
    document: tl.tensor,
    forgotten: tl.tensor,
    inverse: tl.tensor,
    history: tl.tensor,
    misses: tl.tensor,
    d_out: tl.tensor,
    d_history: tl.tensor,
    d_errors: tl.tensor,
    d_v: tl.tensor,
    d_beta: tl.tensor,
    d_keyed: tl.tensor,
    d_total: tl.tensor,
    d_pairs: tl.tensor,
    d_diagonal: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`d_keyed` has the gradients of Q e^G, K e^G and K e^(G_last - G), one after the other."""
    OPERAND: tl.constexpr = misses.dtype.element_ty
    place = tl.program_id(0).to(tl.int64)
    tokens, own = tiles.token_offset(place, H, V) + tile(C, V, H * V), place * C * V + tile(C, V, V)
    each_token, square = place * C + tl.arange(0, C), tile(C, C, C)
    betas, n_transposed = tl.load(beta + each_token), tl.load(inverse + place * C * C + square)
    missed, d_error, d_outputs = tl.load(misses + own), tl.load(d_errors + own), tl.load(d_out + tokens).to(OPERAND)
    surprise = tiles.fine_dot(tl.trans(n_transposed), missed, OPERAND)
    tl.store(d_beta + each_token, tl.sum(surprise * d_error, 1))
    update, d_value = (surprise * betas[:, None]).to(OPERAND), (d_error * betas[:, None]).to(OPERAND)
    tl.store(d_v + tokens, d_value)

    # Not from the updates: for similar keys they are differences, whose rounding would add up along a row.
    d_attention = tiles.fine_dot(dot(d_outputs, tl.trans(missed)), n_transposed, OPERAND) * betas[None, :]
    row, column = tiles.indices()
    tl.store(d_diagonal + each_token, tl.sum(tl.where(row == column, d_attention, 0.0), 1))
    documents, _ = tiles.load_documents(document, place, H)
    d_all = tl.where(column < row, d_attention, -dot(update, tl.trans(d_value)))
    d_all = tl.where((documents[:, None] == documents[None, :]) & (row != column), d_all, 0.0)
    # The upper half of level 0 lies in a second square, so that masks of whole tiles can take them all apart.
    d_pairs += place * 2 * C * C + square
    tl.store(d_pairs, tl.where(tiles.at_level(0) & (row < column), 0.0, d_all))
    tl.store(d_pairs + C * C, tl.where(row < column, d_all, 0.0), tiles.at_level(0))

    history, d_history, d_keyed = history + place * V * K, d_history + place * V * K, d_keyed + place * 3 * C * K
    for first in tl.range(0, K, BLOCK, num_stages=STAGES, disable_licm=True):
        states, d_readers = first + tile(V, BLOCK, K), d_keyed + first + tile(C, BLOCK, K)
        state, d_state = tl.load(history + states), tl.load(d_history + states)
        tl.store(d_readers, dot(d_outputs, state))
        tl.store(d_readers + C * K, -dot(d_value, state))
        tl.store(d_readers + 2 * C * K, dot(update, d_state))
        channels = place * K + first + tl.arange(0, BLOCK)
        tl.store(d_total + channels, tl.sum(state.to(tl.float32) * d_state, 0) * (1 - tl.load(forgotten + channels)))
