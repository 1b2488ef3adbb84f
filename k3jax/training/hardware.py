"""What follows from the devices at hand."""

import ctypes
import dataclasses
import os
import platform
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from k3jax.config import PRESETS, Compute
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.hosts import host_memory
from k3jax.parallel.mesh import count_slices
from k3jax.planning.chips import CHIPS, CPU, Cluster, find_chip
from pallas_kernels.platform import target_platform

# Weights, gradients, momentum and the update in float32, and as much again for activations.
BYTES_PER_PARAMETER = 32

# For an absent GPU: neither tuning nor good machine code, which take most of the time and change no buffer.
NEVER_RUN = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    "xla_gpu_enable_pdl": False,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


def present_cluster() -> Cluster:
    """The same on every host. An accelerator that we do not know gets the rates of a modest one that we do."""
    device, on_host = jax.local_devices()[0], host_memory() / jax.local_device_count()
    if device.platform == "cpu":
        rates = ("flops", "memory_rate", "fast_link_rate", "network_rate")  # which a host's virtual devices share
        shared = {rate: getattr(CPU, rate) / jax.local_device_count() for rate in rates}
        chip, memory = dataclasses.replace(CPU, **shared), on_host
    else:
        chip = find_chip(device.device_kind) or CHIPS["a100" if device.platform == "gpu" else "v5e"]
        memory = device.memory_stats()["bytes_limit"]
    slices = count_slices(jax.devices())
    if device.platform == "tpu":
        chip = dataclasses.replace(chip, island=jax.device_count() // slices)
    least = process_allgather(np.array([memory, on_host / 2], np.float32)).min(axis=0).tolist()
    return Cluster(chip, jax.device_count(), least[0], slices, offload_memory=least[1])


def default_preset() -> str:
    """`nano` on a CPU, otherwise the largest that fits."""
    if jax.default_backend() == "cpu":
        return "nano"
    # Without a collective: hosts have yet to compare their flags, so some may not come here.
    return largest_preset(jax.local_devices()[0].memory_stats()["bytes_limit"] * jax.device_count())


def largest_preset(memory: float) -> str:
    for name in reversed(PRESETS):
        if Blueprint(PRESETS[name].model, Compute()).parameters * BYTES_PER_PARAMETER <= memory:
            return name
    return "nano"


def compiler_options(save_memory: bool = False) -> dict[str, Any]:
    """For the devices that are being compiled for."""
    if target_platform() == "tpu":
        return {}
    if target_platform() == "cpu":
        order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if save_memory else {}
        # LLVM's higher levels take twice as long over these many small loops, for slower code.
        level = "xla_backend_optimization_level"
        return order if level in os.environ.get("XLA_FLAGS", "") else {level: 1, **order}
    options = {"xla_gpu_enable_triton_gemm": False}  # cuBLAS, instead of compiling a kernel for each product
    return options if jax.default_backend() == "gpu" else options | NEVER_RUN


def reuse_host_memory() -> None:
    """XLA's CPU backend allocates a step's scratch memory anew, and page faults can take a third of the step.

    This changes the whole process, so only the commands call it. It needs steps to run on the main
    thread, without asynchronous dispatch: glibc keeps large blocks in that thread's heap alone.
    """
    if jax.default_backend() == "cpu" and (libc := _glibc()):
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def release_host_memory() -> None:
    """After a compilation, whose threads would otherwise hold gigabytes of freed memory for the whole run."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
