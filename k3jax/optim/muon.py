"""Muon by head and by expert, with AdamW for the weights whose role asks for it."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Float

from k3jax.config import Optimizer
from k3jax.parallel.matrices import map_matrices
from k3jax.weights import Role
from pallas_kernels.products import product

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAMW_ROLES = (Role.TABLE, Role.VECTOR)


def make_optimizer(
    config: Optimizer,
    roles: Mapping[str, Role],
    dtype: DTypeLike,
    specs: Mapping[str, PartitionSpec],
    mesh: Mesh | AbstractMesh,
) -> optax.GradientTransformation:
    """Turns gradients into the direction that the step subtracts, times the learning rate."""
    labels = {name: "adamw" if role in ADAMW_ROLES else config.name for name, role in roles.items()}
    with_heads = {name for name, role in roles.items() if role is Role.HEADS}
    matrix_axes = {name: (-3, -1) if name in with_heads else (-2, -1) for name in roles}

    @jax.named_scope("muon")
    def orthogonalize_all(momenta: dict[str, Array], _: object) -> dict[str, Array]:
        stacks = {name: momenta[name].astype(dtype) for name, label in labels.items() if label == "muon"}
        if not config.by_head:  # then all heads count as one
            stacks |= {name: jnp.expand_dims(lax.collapse(stacks[name], -2), -2) for name in with_heads & set(stacks)}
        results = map_matrices(orthogonalize, stacks, matrix_axes, specs, mesh)
        return momenta | {name: x.astype(jnp.float32).reshape(momenta[name].shape) for name, x in results.items()}

    muon = optax.chain(optax.trace(config.momentum, nesterov=True), optax.stateless(orthogonalize_all))
    return optax.chain(
        optax.clip_by_global_norm(config.max_grad_norm),
        optax.partition({"muon": muon, "adamw": optax.scale_by_adam(config.adam_b1, config.adam_b2)}, labels),
        optax.add_decayed_weights(config.weight_decay, {name: role is not Role.VECTOR for name, role in roles.items()}),
    )


def orthogonalize(blocks: Float[Array, "*blocks rows columns"]) -> Float[Array, "*blocks rows columns"]:
    """Pushes each block's singular values towards 1, and scales it to the size of an AdamW update."""
    (rows, columns), dtype = blocks.shape[-2:], blocks.dtype
    if rows > columns:
        return orthogonalize(blocks.mT).mT
    a, b, c = NEWTON_SCHULZ
    matmul = functools.partial(product, "...ik,...kj->...ij", dtype=dtype)

    def iterate(_: Array, x: Array) -> Array:
        gram = product("...ik,...jk->...ij", x, x, dtype)
        return a * x + matmul(b * gram + c * matmul(gram, gram), x)

    # The guard is for an idle expert. It is tiny because a rarely used expert's gradient is too.
    wide = blocks.astype(jnp.float32)
    unit = wide / (jnp.linalg.norm(wide, axis=(-2, -1), keepdims=True) + 1e-15)
    return (lax.fori_loop(0, NEWTON_SCHULZ_STEPS, iterate, unit) * (0.2 * columns**0.5)).astype(dtype)
