"""The whole training step, with accumulation and each kernel, against one device and one micro-batch."""

import math

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, needs_toolchain, random_arrays, slow
from stepping import Harness, assert_same_step, make_rows
from tiny_run import TINY

from k3jax.data.rows import PADDING
from k3jax.model.decoder import Rows
from k3jax.parallel.mesh import Degrees


@pytest.fixture(scope="module")
def plain():
    return Harness(remat="none")


def test_the_loss_is_the_weighted_mean_over_all_targets(plain):
    rows, arrays = make_rows(), random_arrays(plain.blueprint)

    def loss(arrays):
        logits = plain.blueprint.assemble(arrays)(rows.tokens, rows.segment_ids)
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, rows.targets) * rows.weights
        ).sum() / rows.weights.sum()

    expected, gradients = jax.jit(jax.value_and_grad(loss))(arrays)
    actual, _, metrics = plain.step()
    assert_close(
        (metrics["loss"], actual.weights), (expected, {name: gradients[name] for name in actual.weights}), 1e-4
    )
    assert_close(plain.evaluate()[0], expected, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 4, "rows": 12},  # with more padding
        {"kda_backend": "pallas_tpu", "interpret": True, "remat": "offload"},
        slow(
            {f"{name}_backend": "triton" for name in ("kda", "convolution", "residuals", "attention")}
            | {"interpret": True},
            marks=[needs_toolchain],
        ),
    ],
    ids=str,
)
def test_any_accumulation_and_kernel_gives_the_same_step(plain, options):
    assert_same_step(Harness(**options), plain)


def test_the_clip_follows_the_largest_logit_of_any_row(plain):
    """With the test above: one row, so one shard of one micro-batch, sets each head's clip."""
    rows, arrays = make_rows(), random_arrays(plain.blueprint)
    encode = jax.jit(
        lambda model, tokens, ids: model.encode(model.embed(tokens), Rows.of(ids, ids != PADDING))[1].max_logits
    )
    model, name = plain.blueprint.assemble(arrays), "stacks.2.attention"
    by_row = np.stack([encode(model, rows.tokens[i : i + 1], rows.segment_ids[i : i + 1])[name] for i in range(8)])
    gradients, state, _ = plain.step()
    assert_close(gradients.statistics.max_logits[name], by_row.max(axis=0), 1e-5)

    spiky = arrays[f"{name}.query_up"] * np.array([100, 1e-3, 1e-3], np.float32)[:, None]
    gradients, state, _ = plain.step(**{f"{name}.query_up": spiky})
    shrink = np.linalg.norm(state.weights[f"{name}.key_up"][0, 0], axis=(0, 2)) / np.linalg.norm(
        arrays[f"{name}.key_up"][0, 0], axis=(0, 2)
    )
    spike = gradients.statistics.max_logits[name][0, 0, 0]
    assert spike > 50
    np.testing.assert_allclose(shrink, [(0.8 / spike) ** 0.5, 1, 1], rtol=0.02)


def test_padding_tokens_change_nothing(plain):
    (gradients, *rest), (other_gradients, *other_rest) = plain.step(), plain.step(make_rows(padding_token=123))
    assert_close((gradients, rest[0].biases), (other_gradients, other_rest[0].biases), 0)


def test_a_batch_of_padding_stays_finite_and_keeps_the_bias(plain):
    rows = make_rows()
    gradients, state, metrics = plain.step(rows._replace(weights=0 * rows.weights, segment_ids=0 * rows.segment_ids))
    assert metrics["loss"] == metrics["grad_norm"] == metrics["max_violation"] == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, gradients.weights)))
    arrays = random_arrays(plain.blueprint)
    assert all((bias == arrays[name]).all() for name, bias in state.biases.items())


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_step_that_is_not_finite_changes_nothing(plain, poison):
    rows = make_rows()
    # The last leaves the loss finite, and overflows only the gradient's norm.
    head = random_arrays(plain.blueprint)["head"].copy()
    head[3, 5] = poison
    _, state, metrics = plain.step(rows, head=head)
    assert not metrics["finite"]
    assert np.isfinite(metrics["loss"]) == np.isfinite(poison)
    np.testing.assert_equal(jax.tree.leaves(state), jax.device_get(jax.tree.leaves(plain.inputs(rows, head=head)[0])))
    assert plain.step()[2]["finite"]


def test_a_zero_head_scores_the_log_of_the_vocabulary(plain):
    head = np.zeros((TINY.width, TINY.vocab_size), np.float32)
    assert plain.step(head=head)[2]["loss"] == pytest.approx(math.log(TINY.vocab_size), rel=1e-6)
    assert plain.evaluate(head=head)[0] == pytest.approx(math.log(TINY.vocab_size), rel=1e-6)


@pytest.mark.slow
def test_a_bfloat16_step_keeps_its_state_in_float32_and_the_bias_out_of_the_optimiser(plain):
    gradients, state, metrics = Harness(Degrees(fsdp=2), dtype="bfloat16").step()
    assert metrics["loss"] == pytest.approx(plain.step()[2]["loss"], rel=1e-2)
    assert {str(x.dtype) for x in jax.tree.leaves((state, gradients.weights)) if x.ndim} == {"float32"}
    assert {str(x.dtype) for x in jax.tree.leaves(gradients.statistics.routing)} == {"int32"}
    assert len(state.biases) == 2
    trained = str(jax.tree.structure((state.optimizer, gradients.weights)))
    assert "ffn.router" in trained
    assert "ffn.bias" not in trained


@pytest.mark.slow
def test_weights_and_moments_are_created_sharded_with_the_same_values(plain):
    sharded = Harness(Degrees(fsdp=4)).setup.initialize(seed=3)
    assert_close(sharded, plain.setup.initialize(seed=3), 1e-6)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(sharded))
    assert held < 0.3 * sum(leaf.nbytes for leaf in jax.tree.leaves(sharded))
