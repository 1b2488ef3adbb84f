"""Whether arrays fit on their devices, before any is made."""

import math
from collections.abc import Sequence

import humanize
import jax

from k3jax.errors import UserError
from k3jax.parallel.hosts import host_memory


def shard_bytes(array: jax.Array | jax.ShapeDtypeStruct) -> int:
    """What it takes on each of its devices."""
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def check_room(needed: int, local_devices: Sequence[jax.Device], what: str, advice: str) -> None:
    """CPU devices share their host's memory."""
    statistics = local_devices[0].memory_stats()
    if needed > (limit := statistics["bytes_limit"] if statistics else host_memory() / len(local_devices)):
        sizes = [humanize.naturalsize(size, binary=True) for size in (needed, limit)]
        raise UserError(f"{what} need {sizes[0]} on each device, which has {sizes[1]}; {advice}")
