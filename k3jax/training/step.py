"""One optimiser step, and one evaluation step, as pure functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Float

from k3jax.data.batch import Batch
from k3jax.data.rows import PADDING
from k3jax.model.blueprint import Arrays
from k3jax.model.decoder import Rows, Statistics
from k3jax.optim.qk_clip import clip_logits
from k3jax.optim.quantile_balancing import balance, max_violation
from k3jax.parallel.fsdp import gather_weights
from k3jax.parallel.mesh import BATCH_SPEC, MESH_AXES, copying_axes
from k3jax.training.state import Setup, TrainState
from pallas_kernels.cross_entropy import cross_entropy, score_tokens

REPLICATED = PartitionSpec()


class Gradients(NamedTuple):
    loss: Float[Array, ""]
    weights: Arrays
    statistics: Statistics


class Scores(NamedTuple):
    """Sums over targets, each times its weight."""

    loss: Any
    correct: Any
    targets: Any


def train_step(setup: Setup, state: TrainState, batch: Batch, lr: Float[Array, ""]) -> tuple[TrainState, Arrays]:
    """Gradients, the optimiser, QK-clip, then Quantile Balancing. A step that is not finite changes nothing."""
    loss, gradients, (max_logits, routing) = compute_gradients(setup, state, batch)

    direction, optimizer = setup.optimizer.update(gradients, state.optimizer, state.weights)
    weights = jax.tree.map(lambda weight, change: weight - lr * change, state.weights, direction)
    weights = clip_logits(weights, max_logits, setup.config.max_logit)
    chosen = setup.blueprint.config.experts_per_token
    biases = {name: balance(bias, routing[name].histogram, chosen) for name, bias in state.biases.items()}

    metrics = {
        "loss": loss,
        "grad_norm": optax.tree.norm(gradients),
        "max_violation": jnp.stack([max_violation(stack.load) for stack in routing.values()]).max(),
        "max_logit": jnp.stack([stack.max() for stack in max_logits.values()]).max(),
    }
    finite = jnp.isfinite(loss) & jnp.isfinite(metrics["grad_norm"])
    return optax.tree.where(finite, TrainState(weights, biases, optimizer), state), metrics | {"finite": finite}


def compute_gradients(setup: Setup, state: TrainState, batch: Batch) -> Gradients:
    """Of the weighted mean loss over the whole batch, however it is split."""

    def on_each_device(arrays: Arrays, batch: Batch) -> Gradients:
        total_weight = lax.psum(batch.weights.sum(), MESH_AXES)
        batch = batch._replace(weights=batch.weights / jnp.where(total_weight > 0, total_weight, 1))

        def loss_of(weights: Arrays, rows: Batch) -> tuple[Array, Statistics]:
            hidden, head, statistics = _forward(setup, arrays | weights, rows)
            with jax.named_scope("loss"):
                backend = setup.blueprint.compute.loss_backend
                return cross_entropy(hidden, head, rows.targets.ravel(), rows.weights.ravel(), backend), statistics

        def differentiate(rows: Batch) -> Gradients:
            weights = {name: arrays[name] for name in state.weights}
            (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, rows)
            return Gradients(loss, gradients, statistics)

        loss, gradients, (max_logits, routing) = _accumulate(differentiate, batch)
        return Gradients(
            lax.psum(loss, MESH_AXES),
            # Gathering has already summed each gradient over the axes that split its weight.
            {name: lax.psum(gradient, copying_axes(setup.specs[name])) for name, gradient in gradients.items()},
            Statistics(lax.pmax(max_logits, MESH_AXES), lax.psum(routing, MESH_AXES)),
        )

    out_specs = Gradients._make([REPLICATED, {name: setup.specs[name] for name in state.weights}, REPLICATED])
    return _map_over_devices(setup, on_each_device, out_specs, state, batch)


def evaluation_step(setup: Setup, state: TrainState, batch: Batch) -> Scores:
    def on_each_device(arrays: Arrays, batch: Batch) -> Scores:
        def score(rows: Batch) -> Scores:
            hidden, head, _ = _forward(setup, arrays, rows)
            targets, weights = rows.targets.ravel(), rows.weights.ravel()
            losses, predictions = score_tokens(hidden, head, targets)
            return Scores(jnp.sum(losses * weights), jnp.sum((predictions == targets) * weights), weights.sum())

        return lax.psum(jax.tree.map(jnp.sum, lax.map(score, batch)), MESH_AXES)

    return _map_over_devices(setup, on_each_device, REPLICATED, state, batch)


def _map_over_devices(
    setup: Setup, function: Callable[..., Any], out_specs: Any, state: TrainState, batch: Batch
) -> Any:
    """The model is written for one device's tokens, so every collective in a step is one that we wrote."""
    mapped = jax.shard_map(
        function, mesh=setup.mesh, in_specs=(setup.specs, BATCH_SPEC), out_specs=out_specs, check_vma=False
    )
    return mapped(state.weights | state.biases, batch)


def _forward(setup: Setup, arrays: Arrays, rows: Batch) -> tuple[Float[Array, "M D"], Float[Array, "D V"], Statistics]:
    model = setup.blueprint.assemble(arrays)
    fetch = functools.partial(gather_weights, dtype=setup.blueprint.dtype)
    documents = Rows.of(rows.segment_ids, rows.segment_ids != PADDING)
    tokens = jnp.where(documents.real, rows.tokens, 0)  # or padding's ids would reach the rounding of its neighbours
    hidden, statistics = model.encode(model.embed(tokens, None, fetch), documents, fetch, setup.remat)
    hidden, head = lax.optimization_barrier((hidden, model.head))  # so that it is whole only around the loss
    return hidden.reshape(-1, hidden.shape[-1]), fetch(head)[...], statistics


def _accumulate(differentiate: Callable[[Batch], Gradients], batch: Batch) -> Gradients:
    """Adds up the micro-batches' results. Logits take their maximum instead."""
    first = jax.tree.map(lambda field: field[0], batch)
    if len(batch.tokens) == 1:
        return differentiate(first)
    traced_once = jax.jit(differentiate)

    def add(total: Gradients, rows: Batch) -> tuple[Gradients, None]:
        new = traced_once(rows)
        summed = jax.tree.map(jnp.add, total, new)
        max_logits = jax.tree.map(jnp.maximum, total.statistics.max_logits, new.statistics.max_logits)
        return summed._replace(statistics=Statistics(max_logits, summed.statistics.routing)), None

    zeros = optax.tree.zeros_like(traced_once.eval_shape(first))
    lowest = optax.tree.full_like(zeros.statistics.max_logits, -jnp.inf)
    return lax.scan(add, zeros._replace(statistics=zeros.statistics._replace(max_logits=lowest)), batch)[0]
