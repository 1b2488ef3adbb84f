"""The two passes that carry a state from chunk to chunk: forward, and backward for its gradient.

A program owns BLOCK value channels of one head over one span of chunks. The state is transposed, so
each product takes the last one's result as its left operand, straight from registers.

A *miss* is a value minus its prediction, and an *error* is beta times that.
Without FULL, a pass gives only its last state.
"""

import triton
import triton.language as tl

from pallas_kernels.gpu.launch import dot, tile
from pallas_kernels.kda.triton.tiles import C, token_offset


@triton.jit
def kda_forward_scan(
    readers: tl.tensor,
    predictors: tl.tensor,
    writers: tl.tensor,
    attention: tl.tensor,
    forgotten: tl.tensor,
    beta: tl.tensor,
    v: tl.tensor,
    first_state: tl.tensor,
    last_state: tl.tensor,
    out: tl.tensor,
    history: tl.tensor,
    misses: tl.tensor,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    FULL: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """The state has ROWS rows. Those past V get zero values: started from I, they become the span's transition."""
    OPERAND: tl.constexpr = readers.dtype.element_ty
    first_place, steps, first_row, own_state = _assignment(CHUNKS, SPAN, H, K, ROWS, BLOCK)
    state = tl.load(first_state + own_state)
    for step in tl.range(steps, num_stages=STAGES):
        place = first_place + step * H
        keys, square = place * C * K + tile(C, K, K), place * C * C + tile(C, C, C)
        tokens = token_offset(place, H, V) + first_row % V + tile(C, BLOCK, H * V)
        rounded = state.to(OPERAND)
        values = tl.where(first_row < V, tl.trans(tl.load(v + tokens)).to(tl.float32), 0.0)
        missed = values - dot(rounded, tl.trans(tl.load(predictors + keys)))
        error = (missed * tl.load(beta + place * C + tl.arange(0, C))[None, :]).to(OPERAND)
        state = dot(error, tl.load(writers + keys), _forget(state, forgotten + place * K, K))
        if FULL:
            recalled = dot(rounded, tl.trans(tl.load(readers + keys)))
            outputs = dot(error, tl.trans(tl.load(attention + square)), recalled)
            tl.store(out + tokens, tl.trans(outputs.to(out.dtype.element_ty)))
        if RECORD:
            _record(history, rounded, misses, missed.to(OPERAND), place, first_row, K, V, BLOCK)
    tl.store(last_state + own_state, state)


@triton.jit
def kda_backward_scan(
    readers: tl.tensor,
    predictors: tl.tensor,
    writers: tl.tensor,
    attention: tl.tensor,
    forgotten: tl.tensor,
    beta: tl.tensor,
    d_out: tl.tensor,
    d_last_state: tl.tensor,
    d_first_state: tl.tensor,
    d_history: tl.tensor,
    d_errors: tl.tensor,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    """Records the gradients of the state that leaves each chunk, and of the errors."""
    OPERAND: tl.constexpr = readers.dtype.element_ty
    first_place, steps, first_row, own_state = _assignment(CHUNKS, SPAN, H, K, V, BLOCK)
    d_state = tl.load(d_last_state + own_state)
    for step in tl.range(steps, num_stages=STAGES):
        place = first_place + (steps - 1 - step) * H
        keys, square = place * C * K + tile(C, K, K), place * C * C + tile(C, C, C)
        tokens = token_offset(place, H, V) + first_row + tile(C, BLOCK, H * V)
        d_outputs, rounded = tl.trans(tl.load(d_out + tokens).to(OPERAND)), d_state.to(OPERAND)
        d_error = dot(rounded, tl.trans(tl.load(writers + keys)), dot(d_outputs, tl.load(attention + square)))
        if FULL:
            _record(d_history, rounded, d_errors, d_error.to(OPERAND), place, first_row, K, V, BLOCK)
        d_state = dot(d_outputs, tl.load(readers + keys), _forget(d_state, forgotten + place * K, K))
        d_predicted = -d_error * tl.load(beta + place * C + tl.arange(0, C))[None, :]
        d_state = dot(d_predicted.to(OPERAND), tl.load(predictors + keys), d_state)
    tl.store(d_first_state + own_state, d_state)


@triton.jit
def _assignment(
    CHUNKS: tl.constexpr, SPAN: tl.constexpr, H: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Programs are numbered like the blocks of a state of [B, spans, H, ROWS, K]."""
    SPANS: tl.constexpr = (CHUNKS + SPAN - 1) // SPAN
    program = tl.program_id(0)
    lane = program // (ROWS // BLOCK)
    head, span, batch = lane % H, lane // H % SPANS, lane // H // SPANS
    first_place = (batch * CHUNKS + span * SPAN).to(tl.int64) * H + head
    own_state = program.to(tl.int64) * BLOCK * K + tile(BLOCK, K, K)
    return first_place, tl.minimum(SPAN, CHUNKS - span * SPAN), program % (ROWS // BLOCK) * BLOCK, own_state


@triton.jit
def _forget(state: tl.tensor, forgotten: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return state - state * tl.load(forgotten + tl.arange(0, K))[None, :]


@triton.jit
def _record(
    states: tl.tensor,
    state: tl.tensor,
    by_token: tl.tensor,
    transposed: tl.tensor,
    place: tl.tensor,
    first_row: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tl.store(states + (place * V + first_row) * K + tile(BLOCK, K, K), state)
    tl.store(by_token + place * C * V + first_row + tile(C, BLOCK, V), tl.trans(transposed))
