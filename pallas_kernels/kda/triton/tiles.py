"""The pieces of one chunk of one head that the forward and backward kernels both compute.

The formulas are those of `kda/chunk.py`. The decay of a pair of tokens splits, at an anchor, into a factor for each,
so that pairs are plain products. A pair's *level* is the size of the block that holds both tokens:

    0: 16 tokens    anchored at the middle, where the bound keeps both factors below e^40
    1: 32 tokens    anchored between the halves, so that one factor below 1 serves the tokens of both
    2: 64 tokens    likewise

One square holds the pairs of a query and an earlier key below its diagonal, and those of two keys above it.
"""

import numpy as np
import triton
import triton.language as tl

from pallas_kernels.gpu.launch import LOG2_E, dot, sigmoid, tile
from pallas_kernels.kda import chunk, gates

C = tl.constexpr(64)
TILE = tl.constexpr(chunk.TILE)
MIN_LOG_DECAY = tl.constexpr(gates.MIN_LOG_DECAY)


def summing_matrices() -> np.ndarray:
    """Times the log-decays, these give the exponents of each level, from the start, and to the end."""
    token, other = np.indices((C.value, C.value))
    levels = []
    for size in (chunk.TILE, 2 * chunk.TILE, 4 * chunk.TILE):
        anchor = token // size * size + size // 2 - 1
        levels.append((other <= token).astype(int) - (other <= anchor))
    return np.stack([levels[0], *map(abs, levels[1:]), other <= token, other > token])


@triton.jit
def load_sums(summing: tl.tensor) -> tl.tuple:
    return [tl.load(summing + number * C * C + tile(C, C, C)) for number in (0, 1, 2, 3, 4)]


@triton.jit
def indices() -> tuple[tl.tensor, tl.tensor]:
    return tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]


@triton.jit
def at_level(LEVEL: tl.constexpr) -> tl.tensor:
    row, column = indices()
    distance = (row // TILE) ^ (column // TILE)
    return distance == 0 if LEVEL == 0 else distance // LEVEL == 1


@triton.jit
def in_later_half(LEVEL: tl.constexpr) -> tl.tensor:
    return tl.arange(0, C)[:, None] & (TILE << LEVEL - 1) != 0


@triton.jit
def token_offset(place: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Where chunk `place // H` of head `place % H` starts in an array of [B, T, H, WIDTH]."""
    return (place // H * C * H + place % H) * WIDTH


@triton.jit
def log2_decay(loaded: tl.tensor, ACTIVATE: tl.constexpr) -> tl.tensor:
    return MIN_LOG_DECAY * LOG2_E * sigmoid(loaded.to(tl.float32)) if ACTIVATE else LOG2_E * loaded.to(tl.float32)


@triton.jit
def in_parts(x: tl.tensor, OPERAND: tl.constexpr) -> tl.tuple:
    """Terms whose sum is x. In bfloat16 a wider x takes two, for 16 bits."""
    if x.dtype == OPERAND:
        parts: tl.tuple = (x,)
    else:
        x = x.to(tl.float32)
        bits = x.to(tl.int32, bitcast=True)  # a cast there and back takes the GPU's slow converter
        high = ((bits + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
        parts = high.to(OPERAND), (x - high).to(OPERAND)
    return parts


@triton.jit
def fine_dot(a: tl.tensor, b: tl.tensor, OPERAND: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """total + a b, from the operands' parts. The product of two low parts is too small to matter."""
    a_parts, b_parts = in_parts(a, OPERAND), in_parts(b, OPERAND)
    total = dot(a_parts[0], b_parts[0], total)
    if len(a_parts) > 1:
        total = dot(a_parts[1], b_parts[0], total)
    if len(b_parts) > 1:
        total = dot(a_parts[0], b_parts[1], total)
    return total


@triton.jit
def exponents(sums: tl.tensor, decays: tl.tensor) -> tl.tensor:
    return fine_dot(sums, decays, sums.dtype)


@triton.jit
def decay_from_start(running: tl.tensor, document: tl.tensor) -> tl.tensor:
    return tl.where(document[:, None] == 0, tl.exp2(running), 0.0)


@triton.jit
def decay_to_end(remaining: tl.tensor, document: tl.tensor, last: tl.tensor) -> tl.tensor:
    return tl.where(document[:, None] == last, tl.exp2(remaining), 0.0)


@triton.jit
def load_documents(document: tl.tensor, place: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each token's, and the last one's."""
    document += place // H * C
    return tl.load(document + tl.arange(0, C)), tl.load(document + C - 1)
