import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest
from helpers import assert_close, random_arrays
from tiny_run import TINY

from k3jax.config import PRESETS, Compute, Optimizer
from k3jax.model.blueprint import Blueprint
from k3jax.optim.balancing import next_bias, overload
from k3jax.optim.muon import make_optimizer
from k3jax.optim.qk_clip import clip_logits
from k3jax.optim.quantile_balancing import BINS, balance, margin_histogram
from k3jax.optim.schedule import learning_rate
from k3jax.parallel.mesh import Degrees, make_mesh
from k3jax.weights import Role


def on_one_device(config, roles):
    return make_optimizer(
        config, roles, "float32", dict.fromkeys(roles, jax.P()), make_mesh(Degrees(), jax.devices()[:1])
    )


def newton_schulz(matrix):
    x = matrix / np.linalg.norm(matrix)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x * 0.2 * max(matrix.shape) ** 0.5


def by_loop(momentum, role, by_head):
    if role is Role.HEADS and not by_head:
        return by_loop(momentum.reshape(*momentum.shape[:3], -1), Role.MATRIX, by_head).reshape(momentum.shape)
    out = np.zeros_like(momentum)
    for layer in np.ndindex(momentum.shape[:2]):
        blocks = {
            Role.HEADS: [(*layer, slice(None), head) for head in range(momentum.shape[-2])],
            Role.EXPERTS: [(*layer, expert) for expert in range(momentum.shape[2])],
        }.get(role, [layer])
        for block in blocks:
            out[block] = newton_schulz(momentum[block])
    return out


@pytest.mark.parametrize(("name", "by_head"), [("muon", True), ("muon", False), ("adamw", False)])
def test_stacked_updates_equal_a_loop_over_layers_experts_and_heads(name, by_head):
    # Names and ranks say nothing here: only the declared role can give the right result.
    roles = dict(zip(["norm", "embedding", "bias", "router", "matrix", "expert"], Role, strict=True))
    shapes = {role: (2, 3, 7, 4, 5) if role in (Role.HEADS, Role.EXPERTS) else (2, 3, 6, 9) for role in Role}
    rng = np.random.default_rng(0)
    weights = {key: rng.normal(size=shapes[role]).astype(np.float32) for key, role in roles.items()}
    optimizer = on_one_device(Optimizer(name=name, by_head=by_head, peak_lr=1), roles)
    state, first, second = optimizer.init(weights), dict.fromkeys(roles, 0), dict.fromkeys(roles, 0)

    for step, size in enumerate([1, 1e-3, 0.1], start=1):  # clipped, not clipped, clipped
        gradients = {key: (size * rng.normal(size=x.shape)).astype(np.float32) for key, x in weights.items()}
        direction, state = jax.jit(optimizer.update)(gradients, state, weights)
        norm = math.sqrt(sum(np.sum(x.astype(np.float64) ** 2) for x in gradients.values()))
        for key, role in roles.items():
            gradient = gradients[key].astype(np.float64) / max(norm, 1)
            if name == "adamw" or role in (Role.TABLE, Role.VECTOR):
                first[key] = 0.9 * first[key] + 0.1 * gradient
                second[key] = 0.95 * second[key] + 0.05 * gradient**2
                expected = first[key] / (1 - 0.9**step) / (np.sqrt(second[key] / (1 - 0.95**step)) + 1e-8)
            else:
                first[key] = 0.95 * first[key] + gradient
                expected = by_loop(0.95 * first[key] + gradient, role, by_head)
            assert_close(direction[key], expected + (0 if role is Role.VECTOR else 0.1) * weights[key], 1e-4)


def test_every_weight_declares_the_right_role():
    endings = {
        Role.HEADS: ("q.projection", "k.projection", "v.projection", "query_up", "key_up", "value_up"),
        Role.EXPERTS: ("experts.gate", "experts.up", "experts.down"),
        Role.ROUTER: ("router",),
        Role.TABLE: ("embedding", "head", "taps", "beta", "positions"),
        Role.VECTOR: ("gain", "mix.query", "log_decay_rate", "decay_bias"),
    }
    for name, weight in Blueprint(PRESETS["nano"].model, Compute(), mtp_weight=0.3).weights.items():
        assert weight.role is next((role for role in endings if name.endswith(endings[role])), Role.MATRIX), name


def test_an_idle_expert_gets_no_update():
    optimizer = on_one_device(Optimizer(peak_lr=1, weight_decay=0), {"w": Role.EXPERTS})
    gradients = {"w": np.stack([np.zeros((4, 5)), np.ones((4, 5))]).astype(np.float32)}
    direction, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)
    assert not direction["w"][0].any()
    assert direction["w"][1].all()


def test_qk_clip_brings_only_large_logits_down_to_the_threshold():
    blueprint = Blueprint(dataclasses.replace(TINY, layers=5), Compute())
    weights = random_arrays(blueprint)
    module = "stacks.2.attention"
    largest = np.array([[[400, 99, -500], [-np.inf, 100, 125]]], np.float32)
    clipped = clip_logits(weights, {module: largest}, 100)

    def logit_parts(arrays):
        queries, keys = (np.asarray(arrays[f"{module}.{part}"]) for part in ("query_up", "key_up"))
        return np.einsum("..ahd,..bhd->..abh".replace("..", "xy"), queries[..., :6], keys), queries[..., 6:].swapaxes(
            -1, -2
        )

    factor = np.array([[0.25, 1, 1], [1, 1, 0.8]])[None, :, None, None]
    assert_close(logit_parts(clipped), tuple(part * factor for part in logit_parts(weights)), 1e-6)
    assert_close(clipped[f"{module}.key_up"], weights[f"{module}.key_up"] * np.sqrt(factor).swapaxes(-1, -2), 1e-6)
    assert all(
        clipped[name] is weights[name]
        for name in weights
        if not name.endswith(("query_up", "key_up")) or module not in name
    )


def route(scores, bias, chosen):
    """Loads and margins."""
    ranked = np.argsort(-(scores + bias), axis=1)
    passed_over = np.take_along_axis(scores + bias, ranked[:, chosen : chosen + 1], axis=1)
    return np.bincount(ranked[:, :chosen].ravel(), minlength=len(bias)), (passed_over - scores).astype(np.float32)


def skewed_scores(rng, tokens, skew):
    return 1 / (1 + np.exp(-rng.normal(skew, 1, size=(tokens, len(skew)))))


@pytest.mark.parametrize(("tokens", "experts", "chosen"), [(1001, 7, 2), (4096, 32, 4), (5, 11, 3)])
def test_the_bias_is_the_exact_quantile_within_a_bin(tokens, experts, chosen):
    rng = np.random.default_rng(tokens)
    bias = rng.normal(0, 0.1, experts).astype(np.float32)
    _, margins = route(skewed_scores(rng, tokens, rng.normal(size=experts)), bias, chosen)
    histogram = margin_histogram(margins, bias, np.ones(tokens, bool))
    assert histogram.dtype == np.int32

    quantile = np.sort(margins, axis=0)[math.ceil(tokens * chosen / experts) - 1]
    new = np.asarray(balance(bias, histogram, chosen))
    # Centring moves all biases alike, so their errors, each within a bin, differ by at most two.
    assert np.ptp(new - quantile) <= 2 * (np.ptp(bias) + 2) / BINS
    assert abs(new.mean()) < 1e-6


def test_the_quantile_is_interpolated_inside_its_bin_without_overflow():
    histogram = np.zeros((4, BINS), np.int32)
    histogram[:, 500] = 2 * 10**9
    histogram[0, [100, 500]] = 10**9
    # The target is 1.5e9: half way through expert 0's upper bin, and three quarters through the others'.
    expected = -1 + (500 + np.array([0.5, 0.75, 0.75, 0.75])) * 0.002
    np.testing.assert_allclose(balance(np.zeros(4, np.float32), histogram, 3), expected - expected.mean(), atol=1e-6)


def test_one_step_balances_a_skewed_router_of_896_experts():
    rng = np.random.default_rng(0)
    skew, bias = rng.normal(0, 0.4, 896), np.zeros(896, np.float32)
    load, margins = route(skewed_scores(rng, 32768, skew), bias, 16)
    assert overload(load) > 5
    bias = np.asarray(balance(bias, margin_histogram(margins, bias, np.ones(32768, bool)), 16))
    assert overload(route(skewed_scores(rng, 32768, skew), bias, 16)[0]) < 0.3


def test_a_step_without_tokens_keeps_the_bias():
    bias = np.array([[0.3, -0.1, 0.5]], np.float32)
    np.testing.assert_array_equal(balance(bias, np.zeros((1, 3, BINS), np.int32), 1), bias)
    assert overload(np.zeros((1, 3), np.int32)) == 0


@pytest.mark.parametrize(
    ("rule", "moves"), [("sign", [[0.25, 0, -0.25], [0.25, 0.25, -0.25], [0, 0, 0]]), ("none", np.zeros((3, 3)))]
)
def test_the_rules_that_quantile_balancing_is_compared_with(rule, moves):
    bias, load = np.arange(9, dtype=np.float32).reshape(3, 3), np.array([[1, 5, 9], [0, 33, 67], [0, 0, 0]])
    config = Optimizer(peak_lr=1, balancing=rule, sign_step=0.25)
    np.testing.assert_array_equal(next_bias(config, bias, load, np.ones((3, 3, BINS), np.int32), 1), bias + moves)
    np.testing.assert_allclose(overload(load), [0.8, 1.01, 0], atol=1e-6)


def test_the_schedule_warms_up_and_ends_on_its_floor():
    rates = [learning_rate(Optimizer(peak_lr=2.0), tokens, 10_000) for tokens in range(10_001)]
    assert [rates[tokens] for tokens in (50, 100, 5050, 10_000)] == pytest.approx([1, 2, 1.1, 0.2])
    assert all(later < earlier for earlier, later in itertools.pairwise(rates[100:]))
