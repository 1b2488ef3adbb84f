"""Runs a Triton kernel on the CPU, with Triton's own interpreter (3.9 or newer).

That interpreter is switched on for a whole process, takes torch tensors, and misreads bfloat16. This
adapter lends it to one call, with NumPy arrays, so that the same process can also compile kernels.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_ONE_AT_A_TIME = threading.Lock()  # the interpreter's state is global
_plain_dot = interpreter.InterpreterBuilder.create_dot


def interpret_kernel(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    outputs: Sequence[jax.ShapeDtypeStruct],
    updated: int,
    constants: Mapping[str, Any],
    *inputs: jax.Array,
) -> list[np.ndarray]:
    results = [np.full(out.shape, np.nan, out.dtype) for out in outputs]  # so that what stays unwritten shows
    read_only = len(inputs) - updated
    written = [*(np.array(x, order="C") for x in inputs[read_only:]), *results]
    arrays = [*map(np.ascontiguousarray, inputs[:read_only]), *written]
    pointers = [SimpleNamespace(dtype=x.dtype.name, data_ptr=functools.partial(int, x.ctypes.data)) for x in arrays]
    with (
        _ONE_AT_A_TIME,
        np.errstate(all="ignore"),
        patch.object(triton.JITFunction, "__call__", lambda self, *args, **kw: _rewritten(self.fn)(*args, **kw)),
        patch.object(interpreter, "_convert_float", _convert),
        patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)  # for Triton's own library functions
        _InPlace(_rewritten(kernel.fn), kernel.arg_names, grid)(*pointers, **constants)
    return written


class _InPlace(interpreter.GridExecutor):
    def _init_args_hst(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def _restore_args_dev(self, *_: Any) -> None:
        pass


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _convert(data: np.ndarray, source: tl.dtype, target: tl.dtype, _rounding: Any) -> np.ndarray:
    types = {tl.bfloat16: jnp.bfloat16, tl.float16: np.float16, tl.float32: np.float32}
    return data.view(types[source]).astype(types[target])


def _dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _plain_dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)
