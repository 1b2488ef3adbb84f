"""From the gradients of what `kda_prepare` made to those of its inputs: one program for each chunk of each head."""

import triton
import triton.language as tl

from pallas_kernels.gpu.launch import dot, sigmoid, tile
from pallas_kernels.kda.triton import tiles
from pallas_kernels.kda.triton.tiles import C


@triton.jit
def kda_input_gradients(
    q: tl.tensor,
    k: tl.tensor,
    log_decay: tl.tensor,
    document: tl.tensor,
    summing: tl.tensor,
    scales: tl.tensor,
    d_keyed: tl.tensor,
    d_total: tl.tensor,
    d_pairs: tl.tensor,
    d_diagonal: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_log_decay: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    RESIDENT: tl.constexpr,
    ACTIVATE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
) -> None:
    """With RESIDENT the squares are loaded once, for a GPU that multiplies straight from shared memory."""
    OPERAND: tl.constexpr = summing.dtype.element_ty
    place = tl.program_id(0).to(tl.int64)
    offset, each_token = tiles.token_offset(place, H, K), place * C + tl.arange(0, C)[:, None]
    q, k, log_decay = q + offset, k + offset, log_decay + offset
    d_q, d_k, d_log_decay = d_q + offset, d_k + offset, d_log_decay + offset
    d_keyed, d_total, d_pairs = d_keyed + place * 3 * C * K, d_total + place * K, d_pairs + place * 2 * C * C
    documents, last_document = tiles.load_documents(document, place, H)
    q_scale, k_scale = tl.load(scales + place * C + each_token), tl.load(scales + place * C + C + each_token)
    d_same, squares = tl.load(d_diagonal + each_token), _load_squares(summing, d_pairs)

    q_along, k_along = tl.zeros([C], tl.float32), tl.zeros([C], tl.float32)
    for first in tl.range(0, K, BLOCK, num_stages=STAGES, disable_licm=True):  # hoisted addresses would spill
        sums, d_below, d_above, d_near, d_far = squares if RESIDENT else _load_squares(summing, d_pairs)
        block, d_readers = first + tile(C, BLOCK, H * K), d_keyed + first + tile(C, BLOCK, K)
        queries, keys, logits = tl.load(q + block) * q_scale, tl.load(k + block) * k_scale, tl.load(log_decay + block)
        decays = tiles.log2_decay(logits, ACTIVATE)
        slope = _slope(logits)
        d_queries, d_keys, d_decays = _within_tiles(d_below, d_above, queries, keys, decays, sums[0])

        from_start = tiles.decay_from_start(tiles.exponents(sums[3], decays), documents)
        d_reading, d_predicting = tl.load(d_readers) * from_start, tl.load(d_readers + C * K) * from_start
        d_queries, d_keys = d_queries + d_reading + d_same * keys, d_keys + d_predicting + d_same * queries
        d_decays += tl.load(d_total + first + tl.arange(0, BLOCK))[None, :]
        # In two parts: for similar keys, these sums over tokens nearly cancel.
        d_decays = tiles.fine_dot(tl.trans(sums[3]), queries * d_reading + keys * d_predicting, OPERAND, d_decays)
        d_written = tl.load(d_readers + 2 * C * K) * tiles.decay_to_end(
            tiles.exponents(sums[4], decays), documents, last_document
        )
        so_far = d_queries, d_keys + d_written, tiles.fine_dot(tl.trans(sums[4]), keys * d_written, OPERAND, d_decays)

        so_far = _between_halves(so_far, d_near, queries, keys, decays, sums[1], 1)
        d_queries, d_keys, d_decays = _between_halves(so_far, d_far, queries, keys, decays, sums[2], 2)
        q_along += tl.sum(queries * d_queries, 1)
        k_along += tl.sum(keys * d_keys, 1)
        tl.store(d_q + block, d_queries * q_scale)
        tl.store(d_k + block, d_keys * k_scale)
        tl.store(d_log_decay + block, d_decays * slope if ACTIVATE else d_decays)

    if ACTIVATE:
        tl.debug_barrier()  # other threads wrote what this one now reads, from the cache
        _remove_radial_part(d_q, q, q_along[:, None] * q_scale * q_scale / (QUERY_SCALE * QUERY_SCALE), H, K)
        _remove_radial_part(d_k, k, k_along[:, None] * k_scale * k_scale, H, K)


@triton.jit
def _slope(logits: tl.tensor) -> tl.tensor:
    """Of the gate. It is even, and on this side one minus the sigmoid loses nothing."""
    share = sigmoid(-tl.abs(logits.to(tl.float32)))
    return tiles.MIN_LOG_DECAY * share * (1 - share)


@triton.jit
def _load_squares(summing: tl.tensor, d_pairs: tl.tensor) -> tl.tuple:
    d_pairs += tile(C, C, C)
    d_below, d_above = tl.load(d_pairs, tiles.at_level(0), 0.0), tl.load(d_pairs + C * C, tiles.at_level(0), 0.0)
    d_near, d_far = tl.load(d_pairs, tiles.at_level(1), 0.0), tl.load(d_pairs, tiles.at_level(2), 0.0)
    return tiles.load_sums(summing), d_below, d_above, d_near, d_far


@triton.jit
def _within_tiles(
    d_below: tl.tensor,
    d_above: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """What the pairs of level 0 give to the gradients of the queries, the keys and the log-decays."""
    from_middle = tiles.exponents(sums, decays)
    as_later, as_earlier = tl.exp2(from_middle), tl.exp2(-from_middle)
    earlier = (keys * as_earlier).to(sums.dtype)
    d_later_queries, d_later_keys = dot(d_below, earlier), dot(tl.trans(d_above), earlier)
    later_queries = (queries * as_later).to(sums.dtype)
    d_earlier = dot(tl.trans(d_below), later_queries)
    later_keys = (keys * as_later).to(sums.dtype)
    d_earlier = dot(d_above, later_keys, d_earlier)
    # With the operands as they were rounded, what a pair gives one of its tokens it takes from the other exactly.
    d_exponents = later_queries * d_later_queries + later_keys * d_later_keys - earlier * d_earlier
    d_keys = d_later_keys * as_later + d_earlier * as_earlier
    return d_later_queries * as_later, d_keys, dot(tl.trans(sums), d_exponents.to(sums.dtype))


@triton.jit
def _between_halves(
    so_far: tl.tuple,
    d_pairs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    sums: tl.tensor,
    LEVEL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds those of a higher level."""
    d_queries, d_keys, d_decays = so_far
    factor, later = tl.exp2(tiles.exponents(sums, decays)), tiles.in_later_half(LEVEL)
    mixed = tl.where(later, queries, keys)
    d_mixed = dot(d_pairs, (keys * factor).to(sums.dtype)) * factor
    d_own = dot(tl.trans(d_pairs), (mixed * factor).to(sums.dtype)) * factor
    d_decays = dot(tl.trans(sums), (mixed * d_mixed + keys * d_own).to(sums.dtype), d_decays)
    is_query = later.to(tl.float32)
    return d_queries + d_mixed * is_query, d_keys + d_own + d_mixed * (1 - is_query), d_decays


@triton.jit
def _remove_radial_part(d_x: tl.tensor, x: tl.tensor, amount: tl.tensor, H: tl.constexpr, K: tl.constexpr) -> None:
    """Finishes the norm's gradient, which needs a sum over all blocks of channels."""
    whole = tile(C, K, H * K)
    tl.store(d_x + whole, tl.load(d_x + whole) - tl.load(x + whole) * amount)
