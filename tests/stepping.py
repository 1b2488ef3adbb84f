"""One training step on any mesh, from fixed weights and rows."""

import functools

import jax
import numpy as np
import pytest
from helpers import assert_close, random_arrays
from tiny_run import TINY

from k3jax.config import Compute, Optimizer
from k3jax.data.layout import BatchLayout
from k3jax.data.patches import Capacity
from k3jax.data.rows import Row
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.mesh import Degrees, make_mesh
from k3jax.training.state import Setup, TrainState
from k3jax.training.step import compute_gradients, evaluation_step, train_step

LENGTH, LR, ALONE = 32, 0.01, Degrees()
TARGETS = [0, 1, 7, LENGTH, 4, LENGTH, 0, 11]  # in each row
REAL = [0, 2, 8, LENGTH, 5, LENGTH, 3, 12]
DOCUMENTS = 8


def make_rows(padding_token=0, items=((),) * 8):
    rng = np.random.default_rng(0)
    tokens, targets = rng.integers(TINY.vocab_size, size=(2, 8, LENGTH), dtype=np.int32)
    tokens[3, :5] = 0  # real tokens that look like padding
    real, counted = (np.arange(LENGTH) < np.array(counts)[:, None] for counts in (REAL, TARGETS))
    weights = counted * rng.uniform(0.5, 2, tokens.shape).astype(np.float32)
    segment_ids = real.astype(np.int32)
    segment_ids[5, 9:] = 2
    return Row(*(np.where(real, x, padding_token) for x in (tokens, targets)), weights, segment_ids, items)


class Harness:
    def __init__(
        self, degrees=ALONE, micro_batches=1, rows=8, remat="layer", model=TINY, mtp=0, budget=None, **compute
    ):
        self.blueprint = Blueprint(model, Compute(**compute), mtp)
        mesh, groups = make_mesh(degrees, jax.devices()[: degrees.devices]), degrees.devices // degrees.context
        # Low enough that some heads are clipped and some are not.
        self.setup = Setup(self.blueprint, Optimizer(peak_lr=LR, max_logit=0.8), mesh, remat)
        each = -(-rows // (micro_batches * groups))
        patches = budget and Capacity.of(budget, LENGTH, each, degrees.context)
        self.layout = BatchLayout(LENGTH, micro_batches, each, groups, patches=patches, shards=degrees.context)

        def everything(state, batch):
            # Both parts trace the same gradient computation, which is compiled once.
            gradients = compute_gradients(self.setup, state, batch)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("k3jax.training.step.compute_gradients", lambda *_: gradients)
                return gradients, *train_step(self.setup, state, batch, LR)

        self._step, self._evaluate = jax.jit(everything), jax.jit(functools.partial(evaluation_step, self.setup))

    def inputs(self, rows=None, **changed):
        rows, arrays = rows or make_rows(), random_arrays(self.blueprint) | changed
        weights, biases = (
            {name: arrays[name] for name in part} for part in (self.blueprint.weights, self.blueprint.biases)
        )
        # Moments as in mid-run. From zero, AdamW takes signs, which magnifies the rounding of tiny gradients.
        moments = jax.tree.map(lambda x: x + 1e-6 if x.ndim else x, self.setup.optimizer.init(weights))
        state = jax.device_put(TrainState(weights, biases, moments), self.setup.shardings)
        return state, self.layout.gather(lambda row: Row(*(field[row] for field in rows)), range(8))

    def step(self, rows=None, **changed):
        return jax.device_get(self._step(*self.inputs(rows, **changed)))

    def evaluate(self, rows=None, **changed):
        """The weighted mean loss, and the layers' activity."""
        state, batch = self.inputs(rows, **changed)
        scores, activity = jax.device_get(self._evaluate(state.arrays, batch))
        return np.average(scores.losses, weights=batch.weights), activity


def assert_same_step(harness, plain, rows=None, **changed):
    expected_gradients, expected, expected_metrics = plain.step(rows, **changed)
    gradients, state, metrics = harness.step(rows, **changed)
    assert_close((gradients.weights, metrics), (expected_gradients.weights, expected_metrics), 1e-4)
    assert_close(gradients.statistics.max_logits, expected_gradients.statistics.max_logits, 1e-5)
    before = random_arrays(plain.blueprint) | changed
    moves = [{name: x - before[name] for name, x in s.weights.items()} for s in (state, expected)]
    assert_close(*moves, 2e-3)
    assert_close(state.biases, expected.biases, 1e-5)
    for name, (load, histogram) in gradients.statistics.routing.items():
        tokens = sum(REAL) - DOCUMENTS * name.startswith("mtp.")
        assert (histogram.sum(axis=-1) == tokens).all()
        assert (load.sum(axis=-1) == tokens * TINY.experts_per_token).all()
    return gradients
