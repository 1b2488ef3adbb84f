"""Every mesh against one device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, needs_toolchain, random_arrays, slow, with_gradients
from stepping import Harness, assert_same_step
from tiny_run import TINY

from k3jax.config import Compute
from k3jax.model.kda import KDA
from k3jax.model.mla import MLA
from k3jax.model.moe import Experts
from k3jax.parallel import context_mla, matrices
from k3jax.parallel.context import local_starts
from k3jax.parallel.context_kda import kda_across_shards
from k3jax.parallel.experts import exchange
from k3jax.parallel.mesh import CONTEXT, EXPERT, Degrees, make_mesh
from k3jax.weights import Initializer
from pallas_kernels.kda import kda

MODEL = dataclasses.replace(TINY, layers=2, residual_block=1, experts=48, expert_width=40)
BY_TOKEN = jax.P(None, CONTEXT)


@pytest.fixture(scope="module")
def plain():
    return Harness(remat="none", model=MODEL)


@pytest.mark.parametrize(
    ("degrees", "micro_batches"),
    [
        slow(Degrees(replica=8), 1),
        slow(Degrees(fsdp=8), 1),
        slow(Degrees(context=8), 1),
        slow(Degrees(expert=8), 1),
        slow(Degrees(replica=2, fsdp=4), 1),
        slow(Degrees(replica=2, context=4), 1),
        slow(Degrees(replica=2, expert=4), 1),
        slow(Degrees(fsdp=4, context=2), 1),
        slow(Degrees(fsdp=4, expert=2), 1),
        slow(Degrees(context=8, expert=2), 1),
        slow(Degrees(context=2, expert=3), 1),
        slow(Degrees(replica=2, fsdp=2, context=2), 1),
        slow(Degrees(replica=2, fsdp=2, expert=2), 1),
        slow(Degrees(replica=2, context=4, expert=4), 1),
        slow(Degrees(fsdp=2, context=2, expert=4), 1),
        (Degrees(replica=2, fsdp=2, context=2, expert=2), 2),
    ],
    ids=str,
)
def test_every_combination_of_axes_gives_the_step_of_one_device(plain, degrees, micro_batches):
    rows = 8 + 8 * (micro_batches > 1)  # the second micro-batch is then all padding
    harness = Harness(degrees, micro_batches, rows, "layer" if degrees.devices == 6 else "none", MODEL)
    assert_same_step(harness, plain)

    # All tokens go to two experts of one device, and one head's logits spike.
    bias, queries = np.zeros((1, 1, 48), np.float32), random_arrays(plain.blueprint)["stacks.1.attention.query_up"]
    bias[..., 40:42] = 5
    spiky = queries * np.array([20, 1, 1], np.float32)[:, None]
    changed = {"stacks.1.ffn.bias": bias, "stacks.1.attention.query_up": spiky}
    gradients = assert_same_step(harness, plain, **changed)
    used = np.flatnonzero(abs(gradients.weights["stacks.1.ffn.experts.up"][0, 0]).sum(axis=(1, 2)))
    assert used.tolist() == [40, 41]


@pytest.mark.parametrize("reach", [13, 2], ids=["some unrouted", "more rounds than are kept"])
def test_the_exchange_gives_each_expert_s_output_and_gradients(reach):
    rng, by_device = np.random.default_rng(0), jax.P(EXPERT)
    weights, x = rng.normal(size=(12, 5, 5)).astype(np.float32), rng.normal(size=(56, 5)).astype(np.float32)
    choices = rng.integers(reach, size=(56, 2))

    def apply(weights, rows, experts):
        return jnp.tanh(jnp.einsum("mi,mio->mo", rows, weights.at[experts].get(mode="fill", fill_value=0)))

    def alone(weights, x):
        return apply(weights, jnp.repeat(x, 2, axis=0), jnp.ravel(choices)).reshape(56, 2, 5)

    mesh, on_each = make_mesh(Degrees(expert=4), jax.devices()[:4]), functools.partial(exchange, apply, 3)
    shared = jax.shard_map(on_each, mesh=mesh, in_specs=by_device, out_specs=by_device, check_vma=False)
    actual = with_gradients(lambda weights, x: shared(weights, x, choices), weights, x)
    assert_close(actual, with_gradients(alone, weights, x), 1e-5)


def test_the_exchange_keeps_the_weights_gradients_in_float32_when_rows_are_bfloat16():
    rng, by_device, experts = np.random.default_rng(0), jax.P(EXPERT), Experts(MODEL, Initializer(jax.random.key(0), 1))
    x = rng.normal(size=(56, MODEL.latent_width)).astype(jnp.bfloat16)
    choices, shares = rng.integers(MODEL.experts, size=(56, 2)), rng.random((56, 2), np.float32)

    def alone(experts, x, choices=choices, shares=shares):
        return experts(x, choices, shares, Compute())

    mesh = make_mesh(Degrees(expert=4), jax.devices()[:4])
    shared = jax.shard_map(alone, mesh=mesh, in_specs=by_device, out_specs=by_device, check_vma=False)
    actual = with_gradients(lambda experts, x: shared(experts, x, choices, shares), experts, x)
    assert_close(actual, with_gradients(alone, experts, x), 1e-5)


def across(context, function, out_specs=BY_TOKEN):
    """`function` of (whole weights, inputs by token, starts), on a row cut into shards."""

    def on_each(weights, inputs, segment_ids):
        return function(weights, inputs, local_starts(segment_ids))

    mesh = make_mesh(Degrees(context=context), jax.devices()[:context])
    return jax.shard_map(
        on_each, mesh=mesh, in_specs=(jax.P(), BY_TOKEN, BY_TOKEN), out_specs=out_specs, check_vma=False
    )


# With shards of 12: boundaries on, before and after an edge, and a document over shards 4 to 7.
EDGES = np.searchsorted([12, 23, 37, 48, 50], np.arange(96), side="right").astype(np.int32)[None] % 2


def layer_results(layer, context, compute, segment_ids=EDGES, dtype="float32"):
    def apply(layer, x, starts):
        out = layer(x, starts, compute)
        return jnp.concatenate(out, axis=-1, dtype=jnp.float32) if isinstance(out, tuple) else out

    x = np.random.default_rng(0).normal(size=(*segment_ids.shape, TINY.width)).astype(jnp.dtype(dtype))
    return with_gradients(lambda layer, x: across(context, apply)(layer, x, segment_ids), layer, x)


@functools.cache
def slow_kda():
    layer = KDA(TINY, Initializer(jax.random.key(0), 0.2))
    layer.decay_bias[...] = jnp.repeat(jnp.array([-5.0, -7, -9]), TINY.kda_head_width)
    return layer, layer_results(layer, 1, Compute(kda_backend="reference"))


@pytest.mark.parametrize(
    ("context", "backend"),
    [slow(2, "xla"), (3, "xla"), slow(4, "pallas_tpu"), slow(8, "xla"), slow(8, "triton", marks=[needs_toolchain])],
)
def test_a_kda_layer_across_shards(context, backend):
    layer, expected = slow_kda()
    actual = layer_results(layer, context, Compute(kda_backend=backend, interpret=True))
    assert_close(actual, expected, 1e-4)
    by_head = [
        [np.split(results[1][0].decay_bias[...], 3), list(results[1][0].beta[...].T)] for results in (actual, expected)
    ]
    assert_close(*by_head, 1e-4)


@pytest.mark.slow
def test_slow_decay_keeps_its_precision_across_shards():
    rng, shape = np.random.default_rng(0), (1, 65536, 1, 8)
    q, k, v = (rng.normal(size=shape).astype(np.float32) / 8**0.5 for _ in range(3))
    inputs = q, k, v, np.full(shape, np.log(0.9999), np.float32), np.full(shape[:3], 1e-5, np.float32)
    sharded = across(8, lambda _, inputs, starts: kda_across_shards(kda, inputs, starts))
    actual = with_gradients(lambda *inputs: sharded((), inputs, np.zeros(shape[:2], np.int32)), *inputs)
    with jax.enable_x64():
        expected = with_gradients(lambda *x: kda(*x, backend="reference")[0], *(x.astype(np.float64) for x in inputs))
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("segment_ids", [EDGES, 0 * EDGES], ids=["packed", "one document"])
@pytest.mark.parametrize(
    ("context", "backend"), [(2, "xla"), slow(3, "xla"), slow(8, "xla"), slow(4, "triton", marks=[needs_toolchain])]
)
def test_an_mla_layer_across_more_shards_than_heads(context, backend, segment_ids, monkeypatch):
    monkeypatch.setattr(context_mla, "MAX_BLOCK", 12)  # so that two shards have four blocks each
    layer = MLA(TINY, Initializer(jax.random.key(0), 0.5))
    actual = layer_results(layer, context, Compute(attention_backend=backend, interpret=True), segment_ids)
    assert_close(actual, layer_results(layer, 1, Compute(), segment_ids), 1e-4)


@pytest.mark.slow
@needs_toolchain
def test_an_mla_layer_across_shards_with_the_tpu_kernel():
    model = dataclasses.replace(TINY, heads=1, content_key_width=48, shared_key_width=16, value_width=64)
    layer = MLA(model, Initializer(jax.random.key(0), 0.3))
    actual = layer_results(layer, 2, Compute(attention_backend="splash", interpret=True), dtype="bfloat16")
    assert_close(actual, layer_results(layer, 1, Compute(), dtype="bfloat16"), 2e-2)


@pytest.mark.parametrize("context", [2, 8])
def test_shards_do_equal_attention_work_on_one_document(context, monkeypatch):
    work, forward = np.zeros(context), context_mla.Passes.forward

    def counted(passes, q, k, *rest, causal):
        pairs = len(q) * len(k) / (2 if causal else 1)
        jax.debug.callback(lambda shard: np.add.at(work, int(shard), pairs), jax.lax.axis_index(CONTEXT))
        return forward(passes, q, k, *rest, causal=causal)

    monkeypatch.setattr(context_mla.Passes, "forward", counted)
    run = across(context, lambda layer, x, starts: layer(x, starts, Compute())[0])
    jax.block_until_ready(jax.jit(run)(MLA(TINY, Initializer(jax.random.key(0), 0.2)), np.ones((1, 96, 24)), 0 * EDGES))
    assert work.tolist() == [96**2 / 2 / context] * context


@pytest.mark.parametrize("elements", [2**26, 100])  # one round for all, or several for each stack
def test_each_matrix_goes_whole_to_one_device(elements, monkeypatch):
    monkeypatch.setattr(matrices, "ROUND_ELEMENTS", elements)
    rng, seen = np.random.default_rng(0), []
    shapes = {"a": (3, 5, 8, 6), "b": (2, 6, 8), "heads": (4, 3, 5), "experts": (5, 4, 6, 10)}
    stacks = {name: rng.uniform(1, 2, shape).astype(np.float32) for name, shape in shapes.items()}
    both = ("fsdp", "expert")
    specs = {
        "a": jax.P(None, None, both),
        "b": jax.P(None, None, both),
        "heads": jax.P("fsdp"),
        "experts": jax.P(None, "expert", "fsdp"),
    }
    axes = {name: (-3, -1) if name == "heads" else (-2, -1) for name in shapes}

    def divide_by_sum(x):
        jax.debug.callback(lambda sums: seen.extend(sums[sums > 0]), x.sum(axis=(1, 2)))
        return x / x.sum(axis=(1, 2), keepdims=True)

    mesh = make_mesh(Degrees(replica=2, fsdp=2, expert=2), jax.devices())
    actual = jax.device_get(jax.jit(lambda x: matrices.map_matrices(divide_by_sum, x, axes, specs, mesh))(stacks))
    assert_close(actual, {name: x / x.sum(axis=axes[name], keepdims=True) for name, x in stacks.items()}, 1e-6)
    assert len(seen) == 15 + 2 + 3 + 20
