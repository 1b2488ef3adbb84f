"""How generation lies on devices. Unlike in training, no weight ever travels: only activations do.

A *group* of devices takes some of the texts, and splits the heads and the hidden channels of each layer.
All devices of all groups split the routed experts, as far as their numbers divide them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import AxisType, Mesh, PartitionSpec

from k3jax.config import Compute, ModelConfig
from k3jax.errors import UserError
from k3jax.generation.options import check_whole
from k3jax.model.basics import MLP
from k3jax.model.decoder import Model
from k3jax.model.kda import KDA
from k3jax.model.layer import Layer
from k3jax.model.mla import MLA
from k3jax.model.moe import Experts, MoE
from k3jax.parallel.mesh import Axes, Degrees, count_slices, order_devices, shards

GROUPS, MEMBERS = "groups", "members"

# The logical axis along which a group splits each of these weights. It also splits every "heads" axis.
SPLIT: dict[type, dict[str, str]] = {
    Model: {"embedding": "width", "head": "vocab"},
    KDA: {
        "decay_up": "channels",
        "decay_bias": "channels",
        "log_decay_rate": "channels",
        "gate": "channels",
        "out": "inputs",
    },
    MLA: {"gate": "channels", "out": "inputs"},
    MLP: {"gate": "channels", "up": "channels", "down": "inputs"},
    MoE: {"down": "latent", "up": "latent"},
}


def make_mesh(config: ModelConfig, devices: Sequence[jax.Device], group_size: int | None) -> Mesh:
    """By default a group is as large as the model allows, within a host or a TPU slice."""
    shared_width = config.shared_experts * config.expert_width
    widths = config.heads, config.width, config.vocab_size, config.dense_width, config.latent_width, shared_width
    largest = math.gcd(len(devices), *widths)
    slices = count_slices(devices)
    if group_size is None:
        islands = slices if devices[0].platform == "tpu" else len({device.process_index for device in devices})
        group_size = math.gcd(largest, len(devices) // islands)
    check_whole("group_size", group_size, 1, len(devices))
    if largest % group_size:
        raise UserError(
            f"group_size should divide {largest}, for this model on {len(devices)} devices (got {group_size})"
        )
    groups = len(devices) // group_size
    if len(devices) == jax.device_count():  # or they might be no torus
        devices = order_devices(devices, Degrees(replica=groups, expert=group_size))
    return Mesh(np.reshape(np.array(devices), (groups, -1)), (GROUPS, MEMBERS), axis_types=(AxisType.Auto,) * 2)


def weight_specs(model: Model, mesh: Mesh) -> list[PartitionSpec]:
    """In the order of the model's leaves."""
    by_expert, by_width = _expert_axes(model.config, dict(mesh.shape))
    splits: dict[int, dict[str, Any]] = {}
    for _, module in nnx.iter_modules(model):
        splits |= {id(getattr(module, name)): {axis: MEMBERS} for name, axis in SPLIT.get(type(module), {}).items()}
        if isinstance(module, Experts):
            split = {"experts": by_expert or None, "expert_width": by_width or None}
            splits |= {id(weight): split for weight in (module.gate, module.up, module.down)}

    def spec(variable: nnx.Variable) -> PartitionSpec:
        axes, split = getattr(variable, "axes", ()), splits.get(id(variable), {"heads": MEMBERS})
        return PartitionSpec(*[None] * (variable.ndim - len(axes)), *map(split.get, axes))

    return [spec(variable) for variable in jax.tree.leaves(model, lambda node: isinstance(node, nnx.Variable))]


def advise_devices(config: ModelConfig, mesh: Mesh) -> str:
    """For weights that do not fit on this mesh."""
    members = mesh.shape[MEMBERS]

    def copies(devices: int) -> int:
        sizes = {GROUPS: devices // members, MEMBERS: members}
        return devices // math.prod(sizes[axis] for axes in _expert_axes(config, sizes) for axis in axes)

    if copies(mesh.size) == 1:
        return "use more devices"
    dividing = [count for count in range(members, 4 * mesh.size, members) if copies(count) == 1]
    nearest = sorted(sorted(dividing, key=lambda count: abs(count - mesh.size))[:4])
    remedy = f"they divide over {', '.join(map(str, nearest))} devices" if nearest else "give another group_size"
    return f"{mesh.size} devices in groups of {members} hold {copies(mesh.size)} copies of the experts; {remedy}"


def with_exchanges(layer: Layer, config: ModelConfig) -> Layer:
    """One device's part of a layer, with the exchanges that its MoE needs between its split matrices."""
    if not isinstance(moe := layer.ffn, MoE):
        return layer

    def replace(node: Any) -> Any:
        if node is moe.norm:
            return lambda routed: _own_part(node(routed))
        return _across_devices(node, config) if node is moe.experts else node

    return jax.tree.map(replace, layer, is_leaf=lambda node: node is moe.norm or node is moe.experts)


def add_up(part: Array) -> Array:
    """The sum over a group."""
    return lax.psum(part.astype(jnp.float32), MEMBERS).astype(part.dtype) if shards((MEMBERS,)) > 1 else part


def join(part: Array, mesh_axis: str = MEMBERS, axis: int = -1) -> Array:
    """By default the last axis, which a group has split. XLA would run even an exchange among one device."""
    return lax.all_gather(part, mesh_axis, axis=axis % part.ndim, tiled=True) if shards((mesh_axis,)) > 1 else part


def _across_devices(experts: Experts, config: ModelConfig) -> Callable[..., Array]:
    """Every device sees all tokens, and adds what its own experts make of them."""
    by_expert, by_width = _expert_axes(config, dict(jax.sharding.get_abstract_mesh().shape))
    held, spread = experts.gate.shape[0], (*by_expert, *by_width)

    def apply(x: Array, choices: Array, shares: Array, compute: Compute) -> Array:
        x = join(x)
        if GROUPS in spread:
            x, choices, shares = lax.all_gather((x, choices, shares), GROUPS, tiled=True)
        choices -= held * lax.axis_index(by_expert) if by_expert else 0
        out = experts(x, jnp.where((choices >= 0) & (choices < held), choices, held), shares, compute)
        if GROUPS in spread:
            out = lax.psum_scatter(out, GROUPS, tiled=True)
        return lax.psum(out, MEMBERS) if MEMBERS in spread else out

    return apply


def _expert_axes(config: ModelConfig, sizes: dict[str, int]) -> tuple[Axes, Axes]:
    """The mesh axes that split the experts, and those that split each one's hidden width. Others hold copies."""
    left = [config.experts, config.expert_width]
    split: list[Axes] = [(), ()]
    for axis in (GROUPS, MEMBERS):
        for which, length in enumerate(left):
            if sizes[axis] > 1 and length % sizes[axis] == 0:
                left[which], split[which] = length // sizes[axis], (*split[which], axis)
                break
    return split[0], split[1]


def _own_part(whole: Array) -> Array:
    """The opposite of `join`."""
    size = whole.shape[-1] // shards((MEMBERS,))
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(MEMBERS) * size, size, axis=-1)
