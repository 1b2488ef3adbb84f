"""Where a generator's weights come from, and the defaults that come with them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from k3jax.config import Compute
from k3jax.data.images import MAX_PATCHES
from k3jax.errors import UserError
from k3jax.model.blueprint import MTP, Arrays, Blueprint, with_dtype
from k3jax.model.decoder import Model
from k3jax.parallel.hosts import on_all_hosts, on_leader
from k3jax.pretrained import blueprint_of, read_weights
from k3jax.tokenizers import Tokenizer
from k3jax.training.workdir import saved_tokenizer
from k3jax.weight_sources import find_weights


class Origin(NamedTuple):
    blueprint: Blueprint
    read: Callable[[Mapping[str, jax.ShapeDtypeStruct]], Arrays]  # it may give other types and shardings
    devices: Sequence[jax.Device]
    tokenizer: Callable[[], Tokenizer | None] = lambda: None
    max_patches: int = MAX_PATCHES


def saved(name: str, dtype: str | None) -> Origin:
    """A run's pictures are shrunk to the largest that it trained on."""
    source = on_leader(lambda: find_weights(name))
    blueprint = blueprint_of(source, str(with_dtype(Compute()).dtype) if dtype is None else dtype)
    trained_on = max(stage.patches.item for stage in source.run.config.stages) if source.run else 0
    tokenizer = functools.partial(on_all_hosts, lambda: saved_tokenizer(source.folder))
    return Origin(
        blueprint, functools.partial(read_weights, source), jax.devices(), tokenizer, trained_on or MAX_PATCHES
    )


def in_memory(model: Model, dtype: str | None) -> Origin:
    if dtype not in (None, model.compute.dtype):
        raise UserError(f"this model computes in {model.compute.dtype}; to generate in {dtype}, load it in that type")
    names, leaves = Blueprint(model.config, model.compute, model.mtp is not None).variables, jax.tree.leaves(model)
    arrays = {name: leaf for name, leaf in zip(names, leaves, strict=True) if not name.startswith(MTP)}
    devices = leaves[0].sharding.device_set if isinstance(leaves[0], jax.Array) else jax.local_devices()[:1]
    in_order = sorted(devices, key=lambda device: (device.process_index, device.id))
    return Origin(Blueprint(model.config, model.compute), lambda _: arrays, in_order)
