"""One Orbax checkpoint: flat dictionaries of arrays, with their checksums and the run's record."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import fsspec
import jax
import jax.numpy as jnp
from jax import Array, lax
from orbax.checkpoint import v1 as ocp

from k3jax.errors import DAMAGE_STATUSES, StorageError, UserError, warn
from k3jax.model.blueprint import Arrays, check_shapes
from k3jax.parallel.hosts import is_leader, on_all_hosts, on_leader
from k3jax.storage import Folder, brief
from k3jax.training.abandoned_reads import silence_abandoned_reads
from k3jax.training.state import TrainState
from k3jax.training.workdir import CHECKPOINTS, COMMIT_FILE, check_format

Items = dict[str, dict[str, Any]]  # arrays, or their shapes and shardings, by item and name
Loaded = TypeVar("Loaded")

ANY_STATUS = re.compile(r"[A-Z_]{7,}(?=:)")  # of TensorStore
CLIENTS = ("gcsfs", "aiohttp", "google")  # the packages whose own errors are the network's
ONE_HOST_S_FILE = re.compile(r"/ocdbt\.process_\d+/")

# Orbax also reaches GCS through fsspec, whose cached listings would miss what TensorStore writes and deletes.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


class DamagedError(UserError):
    """The storage works, but this checkpoint does not hold what was saved."""


def start_saving(workdir: Folder, step: int, state: TrainState, record: dict[str, Any], seconds: float) -> Any:
    """Returns Orbax's response, once each host has copied its own shards."""
    items = to_items(state)
    checksums, finite = jax.device_get(_inspect(items))
    if not finite:
        raise UserError(f"the state is not finite at step {step}, so it was not saved; see --go_back_to")
    context = _context()
    context.asynchronous.timeout_secs = round(seconds)
    with context:
        metadata = record | {"checksums": jax.tree.map(int, checksums)}
        return ocp.save_checkpointables_async(workdir / f"{CHECKPOINTS}{step}", items, custom_metadata=metadata)


def load(workdir: Folder, step: int, abstract: Items) -> Items:
    """Each host reads only its own shards, and all come to the same verdict."""
    folder = f"{CHECKPOINTS}{step}"
    return _load_checked(workdir, folder, abstract, on_leader(lambda: _check_metadata(workdir, folder, abstract)))


def load_weights(
    workdir: Folder, steps: Sequence[int], stored: dict[str, Any], wanted: Mapping[str, Any]
) -> tuple[int, Arrays]:
    """A step, and some of its `stored` weights and biases, in any type. It writes nothing, so the run may be live."""

    def read(step: int) -> Arrays:
        folder, arrays = f"{CHECKPOINTS}{step}", Arrays()
        expected = on_leader(lambda: _check_metadata(workdir, folder, {"model": stored}))
        for names in _batches(wanted):
            as_saved = {name: wanted[name].update(dtype=jnp.float32) for name in names}
            loaded = _load_checked(workdir, folder, {"model": as_saved}, expected)["model"]
            arrays |= jax.block_until_ready({name: loaded.pop(name).astype(wanted[name].dtype) for name in names})
        return arrays

    return first_sound(steps, read)


def first_sound(steps: Sequence[int], read: Callable[[int], Loaded]) -> tuple[int, Loaded]:
    for step, before in itertools.pairwise(steps):
        try:
            return step, read(step)
        except DamagedError as error:
            if is_leader():
                warn(f"{error}; falling back to step {before}")
    try:
        return steps[-1], read(steps[-1])
    except DamagedError as error:
        raise UserError(f"{error}, and no other checkpoint can serve; nothing was changed") from None


def read_checksums(workdir: Folder, folder: str) -> Items:
    """Not through Orbax, which would take metadata that it cannot read for none."""
    path, content = workdir / folder, workdir.read(f"{folder}/_CHECKPOINT_METADATA")
    try:
        record = json.loads(content or b"")["custom_metadata"]
        version, checksums = record["format_version"], record.get("checksums", {})
    except (KeyError, TypeError, ValueError):
        raise DamagedError(f"{path} is damaged (its metadata is missing or cannot be parsed)") from None
    check_format(version, path)
    return checksums


def delete(workdir: Folder, step: int) -> None:
    """It stops counting as a checkpoint before any data goes."""
    workdir.write(f"{CHECKPOINTS}{step}/{COMMIT_FILE}", None)
    workdir.delete_folder(f"{CHECKPOINTS}{step}")


def to_items(state: TrainState) -> Items:
    optimizer = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.optimizer)}
    return {"model": state.weights | state.biases, "optimizer": optimizer}


def from_items(items: Items, like: TrainState) -> TrainState:
    return TrainState(
        {name: items["model"][name] for name in like.weights},
        {name: items["model"][name] for name in like.biases},
        jax.tree.map_with_path(lambda path, _: items["optimizer"][_name(path)], like.optimizer),
    )


def _name(path: tuple[Any, ...]) -> str:
    """As in "mu.embedding". It leaves out how Optax nests its states, which may change."""
    field = next(key.name for key in reversed(path) if isinstance(key, jax.tree_util.GetAttrKey))
    return f"{field}.{path[-1].key}" if isinstance(path[-1], jax.tree_util.DictKey) else field


@jax.jit
def _inspect(items: Items) -> tuple[Items, Array]:
    """Each array's bits summed modulo 2^32, which no mesh changes, and whether all are finite."""

    def inspect(array: Array) -> tuple[Array, Array]:
        # As one reduction of pairs: for two plain ones, a CPU would first copy the whole state.
        pairs, neutral = (lax.bitcast_convert_type(array, jnp.uint32), jnp.isfinite(array)), (jnp.uint32(0), True)
        return lax.reduce(pairs, neutral, lambda a, b: (a[0] + b[0], a[1] & b[1]), range(array.ndim))

    arrays, structure = jax.tree.flatten(items)
    checksums, finite = zip(*map(inspect, arrays), strict=True)
    return jax.tree.unflatten(structure, checksums), jnp.stack(finite).all()


def _batches(wanted: Mapping[str, Any]) -> Iterator[list[str]]:
    """Checksums are of float32. So arrays for a narrower type come a few at a time, never more than the largest."""
    limit, batch, size = max((array.size for array in wanted.values()), default=0), list[str](), 0
    for name, array in wanted.items():
        if array.dtype != jnp.float32 and (size := size + array.size) > limit:
            yield batch
            batch, size = [], array.size
        batch.append(name)
    yield batch


def _load_checked(workdir: Folder, folder: str, abstract: Items, expected: Items) -> Items:
    items = on_all_hosts(lambda: _read_arrays(workdir, folder, abstract))
    for item, checksums in jax.device_get(_inspect(items)[0]).items():
        for name in abstract[item]:
            if checksums.get(name) != expected[item].get(name):
                raise DamagedError(f"{workdir / folder} is damaged ({name} has other values than were saved)")
    return items


def _check_metadata(workdir: Folder, folder: str, abstract: Items) -> Items:
    """Returns the checksums, after checking the format and the shapes."""
    path, checksums = workdir / folder, read_checksums(workdir, folder)
    stored: Items = {}
    with contextlib.suppress(Exception), _reading():  # reading the arrays will tell what is wrong
        stored = ocp.checkpointables_metadata(path).metadata
    for item in filter(stored.get, abstract):
        check_shapes(_shapes(stored[item]), _shapes(abstract[item]), f"the checkpoint {path}")
    return {item: checksums.get(item, {}) for item in abstract}


def _read_arrays(workdir: Folder, folder: str, abstract: Items) -> Items:
    """A damaged checkpoint gets deleted, and Orbax can take a file that it may not read for an absent one.

    So damage is a failure that comes twice, shows no sign of an outage, and leaves the shared files readable.
    """
    for _ in range(2):
        try:
            with _reading():
                return ocp.load_checkpointables(workdir / folder, abstract)
        except Exception as error:
            causes = list(_causes(error))
        if outage := next(filter(is_outage, causes), None):
            raise StorageError(f"cannot read {workdir / folder} ({brief(outage)})")
        list(workdir.read_all(name for name in workdir.names(f"{folder}/") if not ONE_HOST_S_FILE.search(name)))
    raise DamagedError(f"{workdir / folder} is damaged ({brief(causes[-1])})")


def _context() -> ocp.Context:
    context = ocp.Context()
    context.array.saving.array_metadata_store = None  # a file for each host, all of which each host would read
    context.array.saving.use_compression = False  # see `slices`; it would spare under a tenth of the bytes
    context.pytree.loading.partial_load = True  # `_check_metadata` finds any extra array
    return context


def _reading() -> ocp.Context:
    silence_abandoned_reads()
    context = _context()
    context.multiprocessing.active_processes = {jax.process_index()}  # a host that failed would miss Orbax's barrier
    return context


def is_outage(error: BaseException) -> bool:
    """Of the storage, the network or the memory."""
    if status := ANY_STATUS.match(str(error)):
        return "http_response_code" in str(error) or status[0] not in DAMAGE_STATUSES
    if type(error).__module__.startswith(CLIENTS):
        return True
    return isinstance(error, OSError | RuntimeError | MemoryError) and not isinstance(error, FileNotFoundError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _shapes(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(array.shape) for name, array in arrays.items()}
