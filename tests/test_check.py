"""The start-up check, with wrong kernels planted in it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import needs_toolchain, two_hosts
from tiny_run import TINY

from k3jax.config import Compute
from k3jax.errors import UserError
from k3jax.training.kernels import check_kernels
from pallas_kernels import kda
from pallas_kernels.backends import Backends, Needs
from pallas_kernels.check import KernelError, choose_checked
from pallas_kernels.trials import Trial


def refuse(x):
    raise NotImplementedError("no such instruction")


KERNELS = {
    "wrong_value": lambda x: jnp.sin(x) + 0.01,
    "wrong_gradient": lambda x: jax.lax.stop_gradient(jnp.sin(x) - x) + x,
    "not_a_number": lambda x: jnp.sin(x).at[3].set(jnp.nan),
    "refuses": refuse,
    "wrong_on_host_1": lambda x: jnp.sin(x) + jax.process_index(),
    "right": jnp.sin,
    "xla": jnp.sin,
}


def trial(*names):
    backends = Backends("sine", **{name: Needs(platform="cpu") for name in names}, xla=Needs())
    return Trial(backends, "float32", (), lambda backend, _, x: KERNELS[backend](x), lambda: [[jnp.arange(9.0)]])


def test_a_failing_kernel_gives_way_loudly_unless_it_was_named():
    names, warnings = ["wrong_value", "wrong_gradient", "not_a_number", "refuses"], []
    assert choose_checked(trial(*names, "right"), None, False, warnings.append) == "right"
    assert [name in warning for name, warning in zip(names, warnings, strict=True)] == [True] * 4
    assert "no such instruction" in warnings[-1]
    assert choose_checked(trial(*names), None, False, warnings.append) == "xla"
    for name in names:
        with pytest.raises(KernelError, match=name):
            choose_checked(trial(name, "right"), name, False, warnings.append)


def test_all_hosts_drop_a_kernel_that_fails_on_one():
    program = (
        "from k3jax.parallel.hosts import join_hosts; join_hosts(); from test_check import *;"
        "print('chose', choose_checked(trial('wrong_on_host_1', 'right'), None, False, print))"
    )
    shared = two_hosts()
    options = {"cwd": os.path.dirname(__file__), "stdout": subprocess.PIPE, "text": True}
    hosts = [
        subprocess.Popen([sys.executable, "-c", program], env=os.environ | shared | {"K3JAX_HOST": host}, **options)
        for host in "01"
    ]
    first, second = (host.communicate(timeout=300)[0] for host in hosts)
    assert "fails on host 1" in first
    assert "differs from the XLA path" in second
    assert "chose right" in first
    assert "chose right" in second


@pytest.mark.slow
@needs_toolchain
def test_a_run_refuses_a_kda_kernel_that_ignores_documents(monkeypatch):
    compute = Compute(dtype="bfloat16", kda_backend="triton", interpret=True)
    assert check_kernels(TINY, compute).attention_backend == "xla"

    right = kda._implementation("triton", True)
    planted = {"triton": lambda *x, **options: right(*x[:5], 0 * x[5], x[6], **options), "xla": kda.kda_xla}
    monkeypatch.setattr(kda, "_implementation", lambda backend, _: planted[backend])
    jax.clear_caches()
    with pytest.raises(UserError, match="kda_backend: the KDA backend 'triton' differs from the XLA path"):
        check_kernels(TINY, compute)
    jax.clear_caches()


@pytest.mark.slow
@needs_toolchain
def test_the_command_prints_a_table():
    command = [sys.executable, "-m", "pallas_kernels", "--interpret", "--heads=1", "--tokens=128"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if "passed" in line]
    kda, attention = ["triton", "pallas_tpu", "xla"], ["triton", "splash", "xla"]
    assert [row[1] for row in rows] == [*kda, *["triton", "xla"] * 2, *attention * 2, "xla", "xla"]
    assert all(float(row[-1]) > 0 for row in rows if row[1] == "xla")
