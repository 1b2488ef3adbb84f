"""Calls a Triton kernel from JAX."""

import functools
import importlib.util
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.platform import compute_capability

LOG2_E = tl.constexpr(math.log2(math.e))


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct | Array],
    *,
    warps: int,
    stages: int,
    interpret: bool,
    updated: int = 0,
    **constants: Any,
) -> list[Array]:
    """The kernel's parameters are pointers to `inputs`, then to arrays like `outputs`, then `constants`.

    It also writes to the last `updated` inputs. Those come first in the result.
    """
    shapes = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs]
    written = inputs[len(inputs) - updated :]
    if interpret:
        from pallas_kernels.gpu.interpreter import interpret_kernel

        run = functools.partial(interpret_kernel, kernel, grid, shapes, updated, constants)
        return jax.pure_callback(run, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written] + shapes, *inputs)
    import jax_triton

    prepare_toolchain()
    references = [jax.new_ref(x) for x in written]
    results = jax_triton.triton_call(
        *inputs[: len(inputs) - updated],
        *references,
        kernel=kernel,
        out_type=shapes,
        grid=grid,
        name=kernel.__name__,
        num_warps=warps,
        num_stages=stages,
        compute_capability=compute_capability(),
        **constants,
    )
    return [*map(jax.freeze, references), *results]


@functools.cache
def prepare_toolchain() -> None:
    """XLA assembles Triton's output with the first ptxas on PATH, and a system's is often too old for it."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        for ptxas in Path(folder).glob("cu13/bin/ptxas"):
            os.environ["PATH"] = os.pathsep.join([str(ptxas.parent), *os.get_exec_path()])


def shared_memory_kib() -> int:
    """That one program may use."""
    return 227 if 90 <= compute_capability() < 110 else 163 if compute_capability() in (80, 87) else 99


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a b in float32, on tensor cores. Float32 operands take three passes, to keep their precision."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """In fewer instructions than Triton's, whose exponential and division also serve subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Offsets within a tile. They fit 32 bits; the tile's own place needs 64."""
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]
