import socket
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

TPU_KINDS = ["TPU v5 lite", "TPU v5p", "TPU v6 lite", "TPU7x"]

# By the platform and not by what is installed, so that a missing package fails instead of skipping.
needs_toolchain = pytest.mark.skipif(
    sys.version_info < (3, 12) or sys.platform != "linux", reason="the accelerator extras need Linux and Python 3.12"
)
TRITON = pytest.param("triton", marks=needs_toolchain)
CHUNKED = ["xla", "pallas_tpu", TRITON]


def slow(*values, marks=()):
    """One case of a test, which `make test` leaves to `make test-slow`."""
    return pytest.param(*values, marks=[pytest.mark.slow, *marks])


def two_hosts():
    """The variables that both need to meet. Each adds its K3JAX_HOST."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"K3JAX_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "K3JAX_HOSTS": "2"}


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def assert_close(actual, expected, tolerance):
    """Every leaf of two trees agrees: the norm of the difference over the norm."""
    errors = jax.tree.map(relative_error, actual, expected)
    bad = {jax.tree_util.keystr(path): e for path, e in jax.tree.leaves_with_path(errors) if not e <= tolerance}
    assert not bad, bad


def tpu_mesh(kind, shape=(1,), names=("x",)):
    return AbstractMesh(
        shape,
        names,
        (AxisType.Auto,) * len(names),
        abstract_device=AbstractDevice(device_kind=kind, num_cores=1, platform="tpu"),
    )


def random_arrays(blueprint, seed=0):
    """Weights and biases with nothing at a special value such as 0 or 1."""
    rng = np.random.default_rng(seed)
    centres = {"gain": 1, "decay_bias": -3}
    return {
        name: (centres.get(name.split(".")[-1], 0) + 0.2 * rng.normal(size=variable.shape)).astype(np.float32)
        for name, variable in blueprint.variables.items()
    }


def with_gradients(function, *arguments):
    """A function's value, and its gradients for a fixed random cotangent."""

    def run(*arguments):
        out, pullback = jax.vjp(function, *arguments)
        return out, pullback(np.random.default_rng(9).normal(size=out.shape).astype(out.dtype))

    return jax.device_get(jax.jit(run)(*arguments))


def in_float64(function, *arguments):
    with jax.enable_x64():
        return with_gradients(function, *jax.tree.map(lambda x: np.asarray(x, np.float64), arguments))


def temporary_bytes(function, *shapes):
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
