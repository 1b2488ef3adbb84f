"""Weights from a run or from the released layout, onto any devices."""

import functools
from collections.abc import Mapping

import jax

from k3jax.config import Compute, ModelConfig
from k3jax.errors import UserError, suggest
from k3jax.hf.importing import import_arrays
from k3jax.hf.reading import Release
from k3jax.model.blueprint import Arrays, Blueprint
from k3jax.model.decoder import Model
from k3jax.parallel.hosts import on_all_hosts, on_leader
from k3jax.parallel.room import check_room, shard_bytes
from k3jax.storage import Folder
from k3jax.weight_sources import WeightSource, find_weights

DTYPES = ("float32", "bfloat16")


def load_model(name: str, dtype: str) -> Model:
    """On one device."""
    source = on_leader(lambda: find_weights(name))
    blueprint, sharding = blueprint_of(source, dtype), jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    abstract = {
        name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for name, v in blueprint.variables.items()
    }
    needed, advice = sum(map(shard_bytes, abstract.values())), "k3jax.load uses one, and k3jax.generate uses all"
    on_all_hosts(lambda: check_room(needed, jax.local_devices()[:1], "the float32 weights", advice))
    return blueprint.assemble(read_weights(source, abstract))


def blueprint_of(source: WeightSource, dtype: str) -> Blueprint:
    """Of the model that computes in `dtype`, without multi-token prediction."""
    if dtype not in DTYPES:
        raise UserError(f"unknown dtype {dtype!r}; {suggest(str(dtype), DTYPES)}")
    return _blueprint(source.model, dtype, 0)


def stored_blueprint(source: WeightSource) -> Blueprint:
    """With every variable that the source holds."""
    return _blueprint(source.model, "float32", source.run.config.mtp_weight if source.run else 0)


def read_weights(source: WeightSource, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Any of the source's variables, in any sharding and type. All hosts call it, and each reads its own part."""
    return read_step(source, abstract)[1]


def read_step(source: WeightSource, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> tuple[int | None, Arrays]:
    """The same, with the step of the checkpoint that served."""
    stored = stored_blueprint(source)
    if not source.run:
        return None, import_arrays(on_all_hosts(lambda: Release(source.folder, stored)), abstract)
    from k3jax.training.checkpoints import load_weights  # Orbax is slow to import

    return load_weights(Folder(source.folder), source.steps, stored.variables, abstract)


@functools.lru_cache(maxsize=4)
def _blueprint(model: ModelConfig, dtype: str, mtp_weight: float) -> Blueprint:
    return Blueprint(model, Compute(dtype=dtype), mtp_weight)  # type: ignore[arg-type]
