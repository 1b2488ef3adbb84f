"""The forward work that needs no state: one program for each chunk of each head.

The inverse M = (I + L)^-1 is folded into the writers and the attention here. That shortens the scans,
and keeps bfloat16 accurate: for similar keys M takes differences, which magnify earlier rounding.
"""

import triton
import triton.language as tl

from pallas_kernels.gpu.launch import LOG2_E, dot, tile
from pallas_kernels.kda.gates import NORM_EPSILON
from pallas_kernels.kda.triton import tiles
from pallas_kernels.kda.triton.tiles import C

EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def kda_prepare(
    q: tl.tensor,
    k: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    document: tl.tensor,
    summing: tl.tensor,
    readers: tl.tensor,
    predictors: tl.tensor,
    writers: tl.tensor,
    attention: tl.tensor,
    whole_decay: tl.tensor,
    inverse: tl.tensor,
    scales: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    ACTIVATE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
) -> None:
    OPERAND: tl.constexpr = readers.dtype.element_ty
    place = tl.program_id(0).to(tl.int64)
    offset, own = tiles.token_offset(place, H, K), place * C * K
    q, k, log_decay = q + offset, k + offset, log_decay + offset
    readers, predictors, writers = readers + own, predictors + own, writers + own
    documents, last_document = tiles.load_documents(document, place, H)
    sums = tiles.load_sums(summing)
    q_scale, k_scale = _inverse_norms(q, H, K, ACTIVATE) * QUERY_SCALE, _inverse_norms(k, H, K, ACTIVATE)
    tl.store(scales + place * 2 * C + tl.arange(0, C), q_scale)
    tl.store(scales + place * 2 * C + C + tl.arange(0, C), k_scale)

    row, column = tiles.indices()
    pairs = tl.zeros([C, C], tl.float32)
    for first in tl.range(0, K, BLOCK, num_stages=STAGES, disable_licm=True):
        source, target = first + tile(C, BLOCK, H * K), first + tile(C, BLOCK, K)
        queries, keys = tl.load(q + source) * q_scale[:, None], tl.load(k + source) * k_scale[:, None]
        decays = tiles.log2_decay(tl.load(log_decay + source), ACTIVATE)
        running = tiles.exponents(sums[3], decays)
        tl.store(whole_decay + place * K + first + tile(C, BLOCK, 0), running / LOG2_E, row == C - 1)
        from_start = tiles.decay_from_start(running, documents)
        tl.store(readers + target, queries * from_start)
        tl.store(predictors + target, keys * from_start)
        from_middle = tiles.exponents(sums[0], decays)
        as_later, earlier = tl.exp2(from_middle), (keys * tl.exp2(-from_middle)).to(OPERAND)
        pairs = _add_where(tiles.at_level(0) & (column <= row), pairs, queries * as_later, earlier, OPERAND)
        pairs = _add_where(tiles.at_level(0) & (column > row), pairs, earlier, keys * as_later, OPERAND)
        for level in tl.static_range(1, 3):
            factor = tl.exp2(tiles.exponents(sums[level], decays))
            mixed = tl.where(tiles.in_later_half(level), queries, keys)
            pairs = _add_where(tiles.at_level(level), pairs, mixed * factor, keys * factor, OPERAND)

    betas = tl.load(beta + place * C + tl.arange(0, C))
    pairs = tl.where(documents[:, None] == documents[None, :], pairs, 0.0)
    unscaled = _invert(pairs, betas, inverse.dtype.element_ty)
    square, m_transposed = place * C * C + tile(C, C, C), _plus_identity(unscaled * betas[None, :])
    tl.store(inverse + square, _plus_identity(unscaled * betas[:, None]))
    tl.store(attention + square, tiles.fine_dot(tl.where(column <= row, pairs, 0.0), tl.trans(m_transposed), OPERAND))
    for first in tl.range(0, K, BLOCK, num_stages=STAGES, disable_licm=True):
        source = first + tile(C, BLOCK, H * K)
        decays = tiles.log2_decay(tl.load(log_decay + source), ACTIVATE)
        written = (
            tl.load(k + source)
            * k_scale[:, None]
            * tiles.decay_to_end(tiles.exponents(sums[4], decays), documents, last_document)
        )
        tl.store(writers + first + tile(C, BLOCK, K), tiles.fine_dot(m_transposed, written, OPERAND))


@triton.jit
def _add_where(
    wanted: tl.tensor, pairs: tl.tensor, rows: tl.tensor, columns: tl.tensor, OPERAND: tl.constexpr
) -> tl.tensor:
    return tl.where(wanted, dot(rows.to(OPERAND), tl.trans(columns.to(OPERAND)), pairs), pairs)


@triton.jit
def _inverse_norms(x: tl.tensor, H: tl.constexpr, K: tl.constexpr, ACTIVATE: tl.constexpr) -> tl.tensor:
    if ACTIVATE:
        squares = tl.zeros([C, 32], tl.float32)
        for first in tl.static_range(0, K, 32):  # so that few threads share a row
            block = tl.load(x + first + tile(C, 32, H * K)).to(tl.float32)
            squares += block * block
        factor = tl.rsqrt(tl.sum(squares, 1) + EPSILON)
    else:
        factor = tl.full([C], 1, tl.float32)
    return factor


@triton.jit
def _invert(pairs: tl.tensor, betas: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """Z^T, for M = I + diag(beta) Z, by merging diagonal blocks of doubling size.

    The backward pass needs N = I + Z diag(beta), which M would give only through a division by beta.
    """
    row, column = tiles.indices()
    distance, negated = row ^ column, tl.where(row < column, -pairs, 0.0)
    unscaled = tl.where(distance == 1, negated, 0.0)
    for level in range(1, 6):
        corners = tl.where(distance >> level == 1, negated, 0.0).to(FINE)
        half = dot(_plus_identity(unscaled * betas[None, :]).to(FINE), corners)
        unscaled = dot(half.to(FINE), _plus_identity(unscaled * betas[:, None]).to(FINE), unscaled)
    return unscaled


@triton.jit
def _plus_identity(square: tl.tensor) -> tl.tensor:
    row, column = tiles.indices()
    return square + tl.where(row == column, 1.0, 0.0)
