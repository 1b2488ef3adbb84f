import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CHUNKED, assert_close, in_float64, random_arrays, temporary_bytes, with_gradients
from tiny_run import TINY

from k3jax.config import Compute
from k3jax.model.attn_res import Mix, Stream
from k3jax.model.basics import RMSNorm
from k3jax.model.blueprint import Blueprint
from k3jax.model.kda import KDA
from k3jax.model.layer import Rows
from k3jax.model.moe import MoE
from k3jax.model.stacking import in_layer_order, lay_out, unrolled_scan, walk, walk_rematerialised
from k3jax.training.hardware import largest_preset
from k3jax.weights import Initializer
from pallas_kernels.documents import document_starts

LENGTHS = [1, 2, 3, 15, 16, 17, 63, 64, 65]  # around the chunks of both backends


def packed_and_separate(run, weights, inputs):
    """`run` on one packed row, and on a row for each document, of which the same positions are kept."""
    document = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    position = np.concatenate([np.arange(length) for length in LENGTHS])

    def separately(weights):
        rows = (
            jnp.zeros((len(LENGTHS), max(LENGTHS), *inputs.shape[1:]), inputs.dtype).at[document, position].set(inputs)
        )
        return run(weights, rows, np.zeros(rows.shape[:2], np.int32))[document, position]

    packed = with_gradients(lambda weights: run(weights, inputs[None], document[None] % 2)[0], weights)
    return packed, with_gradients(separately, weights)


@pytest.mark.parametrize("backend", CHUNKED)
def test_packed_equals_separate_through_the_kda_layer(backend):
    layer = KDA(TINY, Initializer(jax.random.key(0), 0.2))
    x = np.random.default_rng(0).normal(size=(sum(LENGTHS), TINY.width)).astype(np.float32)
    compute = Compute(kda_backend=backend, interpret=True)
    assert_close(*packed_and_separate(lambda layer, x, ids: layer(x, document_starts(ids), compute), layer, x), 1e-4)


@pytest.mark.slow
def test_packed_equals_separate_through_the_model():
    blueprint = Blueprint(TINY, Compute())
    tokens = np.random.default_rng(0).integers(TINY.vocab_size, size=sum(LENGTHS), dtype=np.int32)
    results = packed_and_separate(
        lambda arrays, *row: blueprint.assemble(arrays)(*row), random_arrays(blueprint), tokens
    )
    assert_close(*results, 1e-4)


def test_bfloat16_follows_float32():
    exact, rounded = (Blueprint(TINY, Compute(dtype=dtype)) for dtype in ("float32", "bfloat16"))
    arrays, tokens = random_arrays(exact), np.random.default_rng(0).integers(TINY.vocab_size, size=(2, 50))
    expected, actual = (np.asarray(blueprint.assemble(arrays)(tokens)) for blueprint in (exact, rounded))
    # The median, since rounding sends a few tokens to another expert.
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert 1e-4 < np.median(errors) < 3e-2


@pytest.mark.parametrize("bias", [np.linspace(-0.1, 0.1, 7), np.array([0, 9, 0, 0, 0, 8, 0])])
def test_experts_match_a_dense_layer_under_any_routing(bias):
    moe = MoE(TINY, Initializer(jax.random.key(0), 0.3))
    moe.bias[...] = bias.astype(np.float32)
    x = np.random.default_rng(0).normal(size=(2, 41, TINY.width)).astype(np.float32)

    def act(a, u):
        return 4 * jnp.tanh(a / 4) * jax.nn.sigmoid(a) * 25 * jnp.tanh(u / 25)

    def dense(moe, x):
        scores = jax.nn.sigmoid(x @ moe.router[...])
        biased = scores + bias
        shares = jnp.where(biased >= jnp.sort(biased)[..., -2:-1], scores, 0)
        z, experts, shared = x @ moe.down[...], moe.experts, moe.shared
        hidden = act(*(jnp.einsum("btl,elh->bteh", z, w[...]) for w in (experts.gate, experts.up)))
        u = jnp.einsum("bte,bteh,ehl->btl", shares / shares.sum(-1, keepdims=True), hidden, experts.down[...])
        normed = u / jnp.sqrt(jnp.mean(u * u, -1, keepdims=True) + 1e-5) * moe.norm.gain[...]
        return normed @ moe.up[...] + act(x @ shared.gate[...], x @ shared.up[...]) @ shared.down[...]

    real = np.ones((2, 41), bool)
    actual = with_gradients(lambda moe, x: moe(x, real, Compute())[0], moe, x)
    assert_close(actual, in_float64(dense, moe, x), 1e-4)
    idle = np.asarray(moe(x, real, Compute())[1].load) == 0
    assert idle.sum() == (5 if bias.max() > 1 else 0)
    assert not any(gradient[0:][idle].any() for gradient in jax.tree.leaves(actual[1][0].experts))


@pytest.mark.parametrize("layers", [2, 3, 4, 5, 6, 7, 8, 9, 13, 14, 93])
def test_every_layer_runs_once_and_in_order(layers):
    layout = lay_out(dataclasses.replace(TINY, layers=layers))
    assert len(layout) <= 7
    kinds = [np.full(np.shape(place.layers), place.is_mla) for place in layout]
    visited = []

    def visit(carry, layer):
        visited.append(layer)
        return carry, layer[0]

    _, numbers = walk(visit, None, kinds, layout, unrolled_scan)
    assert visited == [(n, n % 4 == 3 or n == layers - 1) for n in range(layers)]
    assert [x.tolist() for x in numbers] == [[list(run) for run in place.layers] for place in layout]


def test_stacked_values_come_out_in_the_order_of_the_layers():
    model = dataclasses.replace(TINY, layers=14)
    stacked = {f"stacks.{i}.ffn.bias": np.array(place.layers)[..., None] for i, place in enumerate(lay_out(model))}
    assert in_layer_order(model, {"mtp.ffn.bias": np.array([14])} | stacked).tolist() == [[n] for n in range(15)]


@pytest.mark.parametrize("remat", ["none", "layer"])
def test_plain_residuals_add_every_update_to_one_sum(remat):
    config = dataclasses.replace(TINY, layers=3, residual_block=2, residuals="plain")
    blueprint, rows = Blueprint(config, Compute()), Rows.of(np.zeros((1, 9), np.int32), np.ones((1, 9), bool))
    embedded = np.random.default_rng(0).normal(size=(1, 9, config.width)).astype(np.float32)
    model = blueprint.assemble(random_arrays(blueprint))
    assert not [name for name in blueprint.variables if "mix" in name]

    def by_hand(x):
        for stack in model.stacks:
            layer = jax.tree.map(lambda weight: weight[0, 0], stack)
            update = layer.attention(layer.attention_norm(x), rows.starts, blueprint.compute)
            x += update if isinstance(layer.attention, KDA) else update[0]
            ahead = layer.ffn_norm(x)
            x += layer.ffn(ahead, rows.real, blueprint.compute)[0] if isinstance(layer.ffn, MoE) else layer.ffn(ahead)
        return model.final_norm(x)

    actual = with_gradients(lambda x: model.encode(x, rows, remat=remat)[0], embedded)
    assert_close(actual, with_gradients(by_hand, embedded), 1e-4)


def test_rematerialisation_keeps_about_one_activation_a_layer():
    blocks, x = 4, np.zeros((1, 4096, 24), np.float32)

    def memory(layers):
        layout, size = lay_out(dataclasses.replace(TINY, layers=layers)), layers // blocks

        def apply(_, stream, layer):
            number, matrix = layer
            stream = stream.store(number // size, when=number % size == 0)
            x, stream = Mix(24)(RMSNorm(24), stream, -(-number // size), Compute())
            return stream.add(jnp.tanh(x @ matrix), anew=number % size == 0), None

        def loss(stacks, x):
            stream, _ = walk_rematerialised(apply, None, Stream.of(x, blocks), stacks, layout)
            return stream.partial.sum()

        return temporary_bytes(jax.grad(loss), [np.zeros((*np.shape(p.layers), 24, 24), np.float32) for p in layout], x)

    # Keeping the block sums for every layer would make this five.
    assert 0.9 < (memory(96) - memory(32)) / 64 / x.nbytes < 1.5


def test_new_weights_start_as_specified():
    blueprint = Blueprint(dataclasses.replace(TINY, layers=4, init_std=0.02), Compute())
    arrays = jax.device_get(jax.jit(blueprint.initialize)(jax.random.key(0)))
    for name, array in arrays.items():
        kind = name.split(".")[-1]
        if kind in ("query", "log_decay_rate", "bias", "gain"):
            assert (array == (kind == "gain")).all(), name
        elif kind == "decay_bias":
            assert 1e-3 <= np.log1p(np.exp(array)).min() < np.log1p(np.exp(array)).max() <= 0.1
        elif kind != "taps":
            assert array.std() == pytest.approx(0.02, rel=0.25), name
    random = [layer.ravel()[0] for name, x in arrays.items() if name.endswith(("gate", "up")) for layer in x[0]]
    assert len(set(random)) == len(random)


@pytest.mark.parametrize(
    ("gibibytes", "preset"), [(2, "nano"), (15, "small"), (60, "small"), (8 * 60, "medium"), (128 * 60, "large")]
)
def test_the_default_preset_is_the_largest_that_fits(gibibytes, preset):
    assert largest_preset(gibibytes * 2**30) == preset
