"""This host, and the others of a run. JAX is imported late, so that a single host answers bad flags at once."""

import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from k3jax.errors import CRASHED, UserError, abort, after

Result = TypeVar("Result")


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def claim_gpu_memory() -> None:
    """JAX would leave a quarter of a GPU unused, and offload at most 64 GB. It must come before any use of devices."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses both together
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.91")
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_memory() // 2**30))


def prepare_virtual_devices() -> None:
    """For several CPU devices in one process. It must come before any use of devices."""
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.findall(r"xla_force_host_platform_device_count=(\d+)", flags)
    if (devices := int(os.environ.get("JAX_NUM_CPU_DEVICES") or max(forced, default=1))) > 1:
        # Each device occupies a thread of XLA's pool. With none to spare, tasks pile up in memory until the step ends.
        os.environ.setdefault("PJRT_NPROC", str(devices + (os.cpu_count() or 1)))
        # In a long step, devices drift further apart than XLA's 40 s.
        waits = (f"--xla_cpu_collective_call_{limit}_timeout_seconds=86400" for limit in ("warn_stuck", "terminate"))
        os.environ["XLA_FLAGS"] = " ".join([*waits, flags])


def is_alone() -> bool:
    """Known without JAX, which several hosts need to share their errors."""
    return not os.environ.get("K3JAX_COORDINATOR")


def join_hosts() -> None:
    """Does nothing unless a launcher set K3JAX_COORDINATOR. It must come before any use of devices."""
    if not (coordinator := os.environ.get("K3JAX_COORDINATOR")):
        return
    seconds = _number("K3JAX_JOIN_SECONDS", default="600")
    place: dict[str, Any] = {}
    if coordinator != "auto":
        hosts, host = _number("K3JAX_HOSTS"), _number("K3JAX_HOST")
        if host >= hosts or not re.fullmatch(r".+:\d+", coordinator):
            raise UserError(
                f"K3JAX_COORDINATOR should be HOST:PORT or auto (got {coordinator}), "
                f"and K3JAX_HOST below K3JAX_HOSTS (got {host} and {hosts})"
            )
        place = {"coordinator_address": coordinator, "num_processes": hosts, "process_id": host}
        place["cluster_detection_method"] = "deactivate"
    import jax

    # JAX would keep SIGTERM to itself and stop many steps later, and its own time limit ends in a core dump.
    jax.config.update("jax_enable_preemption_service", False)
    advice = "check that all started and can reach it, or raise K3JAX_JOIN_SECONDS"
    limit = after(seconds, lambda: abort(f"the hosts did not meet at {coordinator} in {seconds} s; {advice}", CRASHED))
    try:
        jax.distributed.initialize(**place, initialization_timeout=seconds + 60)
    except ValueError as error:
        raise UserError(f"K3JAX_COORDINATOR={coordinator}: JAX found no cluster ({error})") from None
    finally:
        limit.cancel()
    wait_for_hosts()


def is_leader() -> bool:
    """The host that prints, and that writes all but the others' shards."""
    import jax

    return jax.process_index() == 0


def own_place() -> tuple[int, int]:
    """This host's number, and how many there are."""
    import jax

    return jax.process_index(), jax.process_count()


def wait_for_hosts() -> None:
    """Comes before a program's first run: devices have little time to connect, and hosts compile at their own pace."""
    highest_on_any_host(0)


def highest_on_any_host(*numbers: int) -> list[int]:
    return _gather_array(np.array(numbers, np.int32)).max(axis=0).tolist()


def on_leader(function: Callable[[], Result]) -> Result:
    """The leader calls it. All hosts get its result, or its error."""
    return _gather(on_all_hosts(function if is_leader() else lambda: None))[0]


def on_all_hosts(function: Callable[[], Result]) -> Result:
    """Each host's own result. If any fails, all raise that error, so that none is left waiting."""
    failure: Exception | None = None
    try:
        result = function()
    except (UserError, OSError) as error:
        failure = error
    failures = [(host, error) for host, error in enumerate(_gather(failure)) if error]
    if failures:
        host, failure = min(failures, key=lambda found: not isinstance(found[1], OSError))
        raise type(failure)(f"on host {host}, {failure}") if host else failure
    return result


def merged_from_all_hosts(own: Mapping[int, Result]) -> dict[int, Result]:
    return {key: value for part in _gather(own) for key, value in part.items()}


def check_same_on_all_hosts(values: Mapping[str, object]) -> None:
    first, *others = _gather(values)
    for host, other in enumerate(others, start=1):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise UserError(
                    f"{name} is {first.get(name)} on host 0 and {other.get(name)} on host {host}; "
                    "give all hosts the same"
                )


def _gather(value: Any) -> list[Any]:
    data = pickle.dumps(value)
    size = 1 << max(highest_on_any_host(len(data))[0], 1024).bit_length()  # few sizes, as each compiles
    return [pickle.loads(row) for row in _gather_array(np.frombuffer(data.ljust(size), np.uint8))]


def _gather_array(array: np.ndarray) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array)


def _number(variable: str, default: str = "") -> int:
    if not (value := os.environ.get(variable, default)).isdecimal():
        raise UserError(f"{variable} should be a whole number when K3JAX_COORDINATOR is set (got {value!r})")
    return int(value)
