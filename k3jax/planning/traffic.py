"""The bytes that a device sends in one step, by formula, and the links that they cross."""

import collections
import functools
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp

from k3jax.model.blueprint import MTP, VISION, Blueprint
from k3jax.optim.muon import ADAMW_ROLES
from k3jax.optim.quantile_balancing import BINS
from k3jax.parallel.experts import round_size
from k3jax.parallel.mesh import CONTEXT, EXPERT, MESH_AXES, Axes, Degrees, split_axes
from k3jax.parallel.placement import Placement
from k3jax.weights import Role

Pattern = Literal["ring", "all_to_all", "permute"]
Part = Literal["layers", "tables", "vision"]  # gathered a layer at a time, a matrix at a time, and whole


class Exchange(NamedTuple):
    purpose: str
    pattern: Pattern
    axes: Axes
    bytes: float


class Shards(NamedTuple):
    """Weights that lie alike on the mesh."""

    role: Role
    part: Part
    gathering: Axes
    copying: Axes


def held_weights(blueprint: Blueprint, degrees: Degrees) -> dict[Shards, float]:
    """The parameters that one device holds, of each kind."""
    held, sizes = collections.defaultdict[Shards, float](float), degrees.sizes
    for name, weight in blueprint.weights.items():
        split = split_axes(weight, sizes)
        used = [axis for axes in split.values() for axis in axes]
        gathering = tuple(axis for axis in used if axis not in split.get("experts", ()))
        copying = tuple(axis for axis in MESH_AXES if axis not in used)
        held[Shards(weight.role, _part(name), gathering, copying)] += weight.size / degrees.size(tuple(used))
    return held


def exchanges(blueprint: Blueprint, placement: Placement, held: dict[Shards, float], muon: bool) -> list[Exchange]:
    """For routing that needs no extra round. `docs/parallelism.md` has the same formulas."""
    model, degrees, tokens = blueprint.config, placement.degrees, placement.tokens
    item, forwards = jnp.dtype(blueprint.dtype).itemsize, 1 if placement.remat == "none" else 2
    kda_layers, mla_layers = blueprint.trained_layers
    moe_layers, found = kda_layers + mla_layers - 1, []

    def add(purpose: str, pattern: Pattern, axes: Axes, payload: float, times: int = placement.micro_batches) -> None:
        """A device keeps its own part of a collective's payload, and none of a permuted one."""
        if (count := degrees.size(axes)) > 1:
            found.append(Exchange(purpose, pattern, axes, times * payload * (1 - (pattern != "permute") / count)))

    for kind, size in held.items():
        wire = 4 if kind.role is Role.ROUTER else item
        whole = size * degrees.size(kind.gathering)
        gathers = {"layers": forwards, "tables": 1, "vision": 2}[kind.part]
        if kind.part != "vision" or placement.patches:
            add("weights", "ring", kind.gathering, whole * (wire * gathers + 4))
        add("weights", "ring", kind.copying, 2 * 4 * size, times=1)
        if muon and kind.role not in ADAMW_ROLES:
            add("muon", "all_to_all", kind.gathering, 2 * item * size / degrees.size(kind.copying), times=1)
            add("muon", "ring", kind.copying, item * size, times=1)
    add("statistics", "ring", MESH_AXES, 2 * 4 * moe_layers * model.experts * BINS, times=1)

    sent = degrees.expert * math.prod(round_size(tokens * model.experts_per_token, degrees.expert))
    rows = sent * (2 * forwards + 2) * item + tokens * (forwards + 1) * 2 * item
    add("experts", "all_to_all", EXPERT, moe_layers * model.latent_width * rows)

    states = 2 * (degrees.context - 1).bit_length() * (forwards + 1) * 4 * model.heads * model.kda_head_width**2
    add("KDA", "permute", CONTEXT, kda_layers * states)
    latents = tokens * degrees.context * (model.key_value_rank + model.shared_key_width)
    add("MLA", "ring", CONTEXT, mla_layers * latents * (item * forwards + 4))
    swapped = tokens / 2 * (model.query_rank * item + 4 * model.heads * model.value_width)
    add("MLA", "permute", CONTEXT, mla_layers * swapped * (forwards + 1))
    return found


def bytes_by_link(found: list[Exchange], degrees: Degrees, island: int) -> dict[str, float]:
    """Fast links join `island` neighbouring devices, and the network joins the islands."""
    far = sum(exchange.bytes * _far_share(exchange.pattern, exchange.axes, degrees, island) for exchange in found)
    return {"fast": sum(exchange.bytes for exchange in found) - far, "network": far}


@functools.cache
def _far_share(pattern: Pattern, axes: Axes, degrees: Degrees, island: int) -> float:
    count, strides = degrees.size(axes), [degrees.size(MESH_AXES[MESH_AXES.index(axis) + 1 :]) for axis in axes]
    near = math.prod(min(degrees.size((axis,)), max(1, island // n)) for axis, n in zip(axes, strides, strict=True))
    if pattern == "ring":  # an island's devices share out what crosses its border
        return (count / near - 1) / (count - 1)
    return (count - near) / (count - 1) if pattern == "all_to_all" else float(count > near)


def _part(name: str) -> Part:
    return "vision" if name.startswith(VISION) else "layers" if name.startswith(("stacks.", MTP)) else "tables"
