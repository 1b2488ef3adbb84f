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
from k3jax.evaluation.scorer import Scores
from k3jax.model.blueprint import Arrays
from k3jax.model.decoder import Model, Rows, Statistics
from k3jax.model.mtp import shifted
from k3jax.model.probes import Activity, encode_probed
from k3jax.model.stacking import in_layer_order
from k3jax.optim.balancing import next_bias, overload
from k3jax.optim.qk_clip import clip_logits
from k3jax.parallel.fsdp import gather_weights
from k3jax.parallel.mesh import BATCH_SPEC, CONTEXT, MESH_AXES, ROWS, copying_axes, shards
from k3jax.training.state import Setup, TrainState
from pallas_kernels.cross_entropy import cross_entropy, score_tokens

REPLICATED = PartitionSpec()


class Gradients(NamedTuple):
    losses: Arrays  # `loss`, and `mtp_loss` if there is one
    weights: Arrays
    statistics: Statistics


def train_step(setup: Setup, state: TrainState, batch: Batch, lr: Float[Array, ""]) -> tuple[TrainState, Arrays]:
    return apply_gradients(setup, state, compute_gradients(setup, state, batch), lr)


def apply_gradients(
    setup: Setup, state: TrainState, found: Gradients, lr: Float[Array, ""]
) -> tuple[TrainState, Arrays]:
    """The optimiser, QK-clip, then Quantile Balancing. A step that is not finite changes nothing."""
    losses, gradients, (max_logits, routing) = found
    direction, optimizer = setup.optimizer.update(gradients, state.optimizer, state.weights)
    weights = jax.tree.map(lambda weight, change: weight - lr * change, state.weights, direction)
    weights = clip_logits(weights, max_logits, setup.config.max_logit)
    model = setup.blueprint.config
    biases = {
        name: next_bias(setup.config, bias, *routing[name], model.experts_per_token)
        for name, bias in state.biases.items()
    }

    overloads = in_layer_order(model, {name: overload(stack.load) for name, stack in routing.items()})
    metrics = losses | {
        "grad_norm": optax.tree.norm(gradients),
        "max_violation": overloads.max(),
        "overload_by_layer": overloads,
        "max_logit": jnp.stack([stack.max() for stack in max_logits.values()]).max(),
    }
    finite = jnp.isfinite(sum(losses.values())) & jnp.isfinite(metrics["grad_norm"])
    return optax.tree.where(finite, TrainState(weights, biases, optimizer), state), metrics | {"finite": finite}


def compute_gradients(setup: Setup, state: TrainState, batch: Batch) -> Gradients:
    """Of the weighted mean loss over the whole batch, however it is split."""

    def on_each_device(arrays: Arrays, batch: Batch) -> Gradients:
        counted = [batch.weights, _weights_ahead(batch)] if setup.blueprint.mtp_weight else [batch.weights]
        totals = lax.psum(jnp.stack([weights.sum() for weights in counted]), MESH_AXES)
        shares = jnp.concatenate(counted, axis=1) / jnp.where(totals > 0, totals, 1)[:, None]

        def differentiate(rows: Batch) -> Gradients:
            gradient_of = jax.grad(lambda weights: _objective(setup, arrays | weights, rows), has_aux=True)
            gradients, (losses, statistics) = gradient_of({name: arrays[name] for name in state.weights})
            return Gradients(losses, gradients, statistics)

        losses, gradients, (max_logits, routing) = _accumulate(differentiate, batch._replace(weights=shares))
        return Gradients(
            lax.psum(losses, MESH_AXES),
            # Gathering has already summed each gradient over the axes that split its weight.
            {name: _sum_copies(gradient, setup.specs[name]) for name, gradient in gradients.items()},
            Statistics(lax.pmax(max_logits, MESH_AXES), lax.psum(routing, MESH_AXES)),
        )

    out_specs = Gradients._make([REPLICATED, {name: setup.specs[name] for name in state.weights}, REPLICATED])
    return _map_over_devices(setup, on_each_device, out_specs, state.arrays, batch)


def evaluation_step(setup: Setup, arrays: Arrays, batch: Batch) -> tuple[Scores, Activity]:
    """Each device gets the scores of its group's whole rows, and the activity of the whole batch."""

    def on_each_device(arrays: Arrays, batch: Batch) -> tuple[Scores, Activity]:
        def score(rows: Batch) -> tuple[Scores, Activity]:
            model = setup.blueprint.assemble(arrays)
            # A long row may be nearly all padding. As one document, that would cost its length squared.
            real, apart = rows.segment_ids != PADDING, -1 - jnp.arange(rows.tokens.shape[1])
            documents = Rows.of(jnp.where(real, rows.segment_ids, apart), real)
            states, activity = encode_probed(model, _embed(setup, model, rows), documents, _fetcher(setup))
            losses, predictions = score_tokens(*_with_head(setup, model, states), rows.targets.ravel())
            return Scores(losses[None], predictions[None] == rows.targets), activity

        scores, activity = lax.map(score, batch)
        summed = jax.tree.map(lambda field: field.sum(axis=0), activity)
        return lax.all_gather(scores, CONTEXT, axis=2, tiled=True), lax.psum(summed, MESH_AXES)

    return _map_over_devices(setup, on_each_device, (PartitionSpec(None, ROWS), REPLICATED), arrays, batch)


def _sum_copies(gradient: Array, spec: PartitionSpec) -> Array:
    """Even over axes of one device, a CPU would copy the gradient."""
    return lax.psum(gradient, tuple(axis for axis in copying_axes(spec) if shards((axis,)) > 1))


def _map_over_devices(setup: Setup, function: Callable[..., Any], out_specs: Any, arrays: Arrays, batch: Batch) -> Any:
    """The model is written for one device's tokens, so every collective in a step is one that we wrote."""
    mapped = jax.shard_map(
        function, mesh=setup.mesh, in_specs=(setup.specs, BATCH_SPEC), out_specs=out_specs, check_vma=False
    )
    return mapped(arrays, batch)


def _objective(setup: Setup, arrays: Arrays, rows: Batch) -> tuple[Float[Array, ""], tuple[Arrays, Statistics]]:
    """`rows.weights` has a row for each loss: the next token's, and then multi-token prediction's."""
    blueprint, count = setup.blueprint, len(rows.weights)
    model = blueprint.assemble(arrays)
    states, statistics = _forward(setup, model, rows, look_ahead=count > 1)
    hidden, head = _with_head(setup, model, states)  # one call for both, so that the head has one gradient
    weights = rows.weights * jnp.array([1, blueprint.mtp_weight][:count], jnp.float32)[:, None]
    with jax.named_scope("loss"):
        targets = jnp.tile(rows.targets.ravel(), count)
        total, losses = cross_entropy(hidden, head, targets, weights.ravel(), blueprint.compute.loss_backend)
    means = jnp.sum(losses.reshape(count, -1) * rows.weights, axis=1)
    return total, (dict(zip(("loss", "mtp_loss"), means, strict=False)), statistics)


def _forward(setup: Setup, model: Model, rows: Batch, look_ahead: bool) -> tuple[Float[Array, "N T D"], Statistics]:
    fetch, documents, embedded = _fetcher(setup), _documents(rows.segment_ids), _embed(setup, model, rows)
    hidden, statistics = model.encode(embedded, documents, fetch, setup.remat)
    if not look_ahead:
        return hidden, statistics
    ahead, more = model.look_ahead(hidden, embedded, documents, fetch, setup.remat)
    statistics = Statistics(statistics.max_logits | more.max_logits, statistics.routing | more.routing)
    return jnp.concatenate([hidden, ahead]), statistics


def _embed(setup: Setup, model: Model, rows: Batch) -> Float[Array, "1 T D"]:
    tokens = jnp.where(rows.segment_ids != PADDING, rows.tokens, 0)  # or padding's ids would reach others' rounding
    return model.embed(tokens, jax.tree.map(lambda x: x.squeeze(0), rows.patches), _fetcher(setup), setup.remat)


def _with_head(setup: Setup, model: Model, states: Array) -> tuple[Float[Array, "M D"], Float[Array, "D V"]]:
    states, head = lax.optimization_barrier((states, model.head))  # so that it is whole only around the loss
    return lax.collapse(states, 0, 2), _fetcher(setup)(head)[...]


def _weights_ahead(batch: Batch) -> Float[Array, "A 1 T"]:
    return batch.weights * shifted(_documents(batch.segment_ids.squeeze(1))).real[:, None]


def _documents(segment_ids: Array) -> Rows:
    return Rows.of(segment_ids, segment_ids != PADDING)


def _fetcher(setup: Setup) -> Callable[[Any], Any]:
    return functools.partial(gather_weights, dtype=setup.blueprint.dtype)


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
