"""Everything that a step changes, and its placement on the mesh."""

from typing import Any, NamedTuple

import jax
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from k3jax.config import Optimizer
from k3jax.config.values import Remat
from k3jax.model.blueprint import Arrays, Blueprint
from k3jax.optim.muon import make_optimizer
from k3jax.parallel.mesh import partition_spec
from k3jax.training.hardware import compiler_options


class TrainState(NamedTuple):
    weights: Arrays
    biases: Arrays  # the routers'
    optimizer: optax.OptState

    @property
    def arrays(self) -> Arrays:
        """All that the model is made of."""
        return self.weights | self.biases


class Setup:
    """What is fixed during a stage: the model's blueprint, the optimiser, the mesh and what is recomputed."""

    def __init__(self, blueprint: Blueprint, config: Optimizer, mesh: Mesh | AbstractMesh, remat: Remat) -> None:
        self.blueprint, self.config, self.mesh, self.remat = blueprint, config, mesh, remat
        self.specs = {name: partition_spec(v, mesh.axis_sizes) for name, v in blueprint.variables.items()}
        roles = {name: weight.role for name, weight in blueprint.weights.items()}
        self.optimizer = make_optimizer(config, roles, blueprint.dtype, self.specs, mesh)
        shapes = {name: jax.ShapeDtypeStruct(v.shape, v.dtype) for name, v in blueprint.variables.items()}
        self.abstract_state = jax.tree.map_with_path(self._place, jax.eval_shape(self._state, shapes))
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    def initialize(self, seed: int) -> TrainState:
        """Each device creates only its own shards. The values do not depend on the mesh."""

        def create(key: Array) -> TrainState:
            return self._state(self.blueprint.initialize(key))

        return jax.jit(create, out_shardings=self.shardings, compiler_options=compiler_options())(jax.random.key(seed))

    def adopt(self, arrays: Arrays) -> TrainState:
        """Consumes these weights and biases, and adds a new optimiser state."""
        return jax.jit(self._state, out_shardings=self.shardings, donate_argnums=0)(arrays)

    def _state(self, arrays: Arrays) -> TrainState:
        weights = {name: arrays[name] for name in self.blueprint.weights}
        return TrainState(weights, {name: arrays[name] for name in self.blueprint.biases}, self.optimizer.init(weights))

    def _place(self, path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Optimiser moments lie under their weight's name, and are sharded like it."""
        spec = self.specs.get(getattr(path[-1], "key", ""), PartitionSpec())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec))
