"""The collectives of fully sharded data parallelism, for use inside `jax.shard_map`."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from k3jax.parallel.mesh import MESH_AXES, Axes, shards, split_axes
from k3jax.weights import Role, Weight
from pallas_kernels.platform import target_platform

Module = TypeVar("Module")


@jax.named_scope("weights")
def gather_weights(module: Module, dtype: DTypeLike) -> Module:
    """`module` with whole matrices. They travel in `dtype`; their gradients are summed in float32."""
    sizes = tuple(shards((axis,)) for axis in MESH_AXES)

    def gather(node: object) -> object:
        if not isinstance(node, Weight):
            return node
        wire_dtype = jnp.float32 if node.role is Role.ROUTER else dtype
        for dimension, (name, axes) in enumerate(split_axes(node, sizes).items(), node.ndim - len(node.axes)):
            if axes and name != "experts":  # tokens go to the experts instead
                node = jax.tree.map(functools.partial(_gather, axes, dimension, wire_dtype), node)
        return node

    return jax.tree.map(gather, module, is_leaf=lambda node: isinstance(node, Weight))


def row_major(x: Array) -> Array:
    """A GPU's collectives want their axis first in memory. Unless stopped, XLA transposes whole stacks to suit them."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if target_platform() == "gpu" else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _gather(axes: Axes, dimension: int, dtype: DTypeLike, shard: Array) -> Array:
    return lax.all_gather(row_major(shard.astype(dtype)), axes, axis=dimension, tiled=True).astype(shard.dtype)


def _scatter(axes: Axes, dimension: int, _dtype: DTypeLike, _saved: None, cotangent: Array) -> tuple[Array]:
    return (row_major(lax.psum_scatter(cotangent, axes, scatter_dimension=dimension, tiled=True)),)


_gather.defvjp(lambda *arguments: (_gather(*arguments), None), _scatter)
