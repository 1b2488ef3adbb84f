"""The compiled steps, and the way of host data into them."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled, Traced

from k3jax.config import Optimizer
from k3jax.config.values import Remat
from k3jax.data.batch import Batch, join
from k3jax.data.layout import BatchLayout
from k3jax.data.patches import Capacity, Patches
from k3jax.data.rows import empty_row
from k3jax.evaluation.scorer import Scorer, Scores
from k3jax.model.blueprint import Arrays, Blueprint
from k3jax.model.probes import Activity
from k3jax.parallel.mesh import BATCH_SPEC, CONTEXT, Degrees, make_mesh
from k3jax.parallel.placement import Placement
from k3jax.training.hardware import compiler_options, release_host_memory
from k3jax.training.state import Setup, TrainState
from k3jax.training.step import REPLICATED, evaluation_step, train_step
from pallas_kernels.platform import compiling_for

Shape = tuple[int, int, int]  # of a batch: micro-batches, context groups, tokens
Tracer = Callable[..., Traced]  # of a Setup, and more


def trace_training(setup: Setup, shape: Shape, patches: Capacity | None = None) -> Traced:
    replicated = NamedSharding(setup.mesh, REPLICATED)
    step = jax.jit(functools.partial(train_step, setup), donate_argnums=0, out_shardings=(setup.shardings, replicated))
    lr = jax.ShapeDtypeStruct((), np.float32, sharding=replicated)
    return step.trace(setup.abstract_state, _abstract_batch(setup, shape, patches), lr)


def trace_evaluation(setup: Setup, shape: Shape, patches: Capacity | None = None) -> Traced:
    step = jax.jit(functools.partial(evaluation_step, setup))
    return step.trace(setup.abstract_state.arrays, _abstract_batch(setup, shape, patches))


def trace_resharding(_setup: Setup, move: tuple[jax.ShapeDtypeStruct, NamedSharding]) -> Traced:
    return jax.jit(lambda array: array, out_shardings=move[1]).trace(move[0])


class Programs:
    """Compiles in the background, in the order asked. Stages with one mesh and batch shape share a program."""

    def __init__(self, blueprint: Blueprint, optimizer: Optimizer, devices: Sequence[jax.Device]) -> None:
        self._compiler = ThreadPoolExecutor(max_workers=1)
        self._programs: dict[tuple[Tracer, Setup, Any], Future[Compiled]] = {}

        @functools.cache
        def setup(degrees: Degrees, remat: Remat) -> Setup:
            return Setup(blueprint, optimizer, make_mesh(degrees, devices), remat)

        self._setup = setup

    def setup(self, placement: Placement) -> Setup:
        return self._setup(placement.degrees, placement.remat)

    def layout(self, placement: Placement) -> BatchLayout:
        """With the context groups that this host's devices belong to, and their places in those."""
        sharding, shards = NamedSharding(self.setup(placement).mesh, BATCH_SPEC), placement.degrees.context
        places = sharding.addressable_devices_indices_map((1, placement.groups, shards)).values()
        groups, own_shards = (tuple(sorted({place[axis].start or 0 for place in places if place})) for axis in (1, 2))
        sizes = placement.seq_len, placement.micro_batches, placement.rows, placement.groups
        return BatchLayout(*sizes, groups, placement.patches, shards, own_shards)

    def compile(self, trace: Tracer, placement: Placement) -> Future[Compiled]:
        return self._compile(trace, self.setup(placement), placement.shape, placement.patches)

    def compile_resharding(self, source: Placement, target: Placement) -> dict[int, Future[Compiled]]:
        """A program for each leaf of the state that must move, by its index, the largest first."""
        old, new = (jax.tree.leaves(self.setup(placement).abstract_state) for placement in (source, target))
        moving = [i for i, leaf in enumerate(old) if not leaf.sharding.is_equivalent_to(new[i].sharding, leaf.ndim)]
        moving.sort(key=lambda i: -old[i].size)
        return {i: self._compile(trace_resharding, self.setup(target), (old[i], new[i].sharding)) for i in moving}

    def place(self, placement: Placement, batch: Batch) -> Batch:
        """Puts this host's part of a batch on its devices."""

        def put(whole: jax.ShapeDtypeStruct, own: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(whole.sharding, own, whole.shape)

        return jax.tree.map(put, _abstract_batch(self.setup(placement), placement.shape, placement.patches), batch)

    def train(self, placement: Placement, state: TrainState, batch: Batch, lr: float) -> tuple[TrainState, Arrays]:
        """Consumes `state`. `batch` comes from `place`."""
        return self.compile(trace_training, placement).result()(state, batch, np.float32(lr))

    def scorer(self, placement: Placement, arrays: Arrays, before_batch: Callable[[], None] = lambda: None) -> Scorer:
        program = self.compile(trace_evaluation, placement).result()

        def own_groups(whole: jax.Array) -> np.ndarray:
            by_group = {shard.index[1].start or 0: shard.data for shard in whole.addressable_shards}
            return np.concatenate([np.asarray(by_group[group]) for group in sorted(by_group)], axis=1)

        def score(batch: Batch) -> tuple[Scores, Activity]:
            before_batch()
            scores, activity = program(arrays, self.place(placement, batch))
            return Scores(*map(own_groups, scores)), jax.device_get(activity)

        return Scorer(self.layout(placement), score)

    def reshard(self, source: Placement, target: Placement, state: TrainState) -> TrainState:
        """Consumes `state`, a leaf at a time. A whole second copy would split the free memory in two."""
        leaves, structure = jax.tree.flatten(state)
        for index, program in self.compile_resharding(source, target).items():
            old, leaves[index] = leaves[index], jax.block_until_ready(program.result()(leaves[index]))
            old.delete()
        return jax.tree.unflatten(structure, leaves)

    def close(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)

    def _compile(self, trace: Tracer, setup: Setup, *arguments: Any) -> Future[Compiled]:
        def build() -> Compiled:
            with compiling_for(setup.mesh):
                program = trace(setup, *arguments).lower().compile(compiler_options(save_memory=setup.remat != "none"))
            release_host_memory()
            return program

        if (trace, setup, arguments) not in self._programs:
            self._programs[trace, setup, arguments] = self._compiler.submit(build)
        return self._programs[trace, setup, arguments]


def _abstract_batch(setup: Setup, shape: Shape, patches: Capacity | None) -> Batch:
    sharding, shards = NamedSharding(setup.mesh, BATCH_SPEC), math.prod(setup.mesh.shape[axis] for axis in CONTEXT)

    def by_quad(x: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*shape[:2], shards * x.shape[1], *x.shape[2:]), x.dtype, sharding=sharding)

    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding), join([empty_row(0)]))
    return batch._replace(patches=patches and jax.tree.map(by_quad, Patches.empty(patches, 0)))
