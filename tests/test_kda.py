import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CHUNKED, TPU_KINDS, assert_close, needs_toolchain, slow, tpu_mesh, with_gradients
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.kda import kda, pallas_tpu
from pallas_kernels.kda.chunk import Head, run_chunk

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-3}
FORMS = [(backend, dtype) for backend in ("xla", "pallas_tpu") for dtype in ("float32", "bfloat16")]
FORMS += [pytest.param("triton", "float32", marks=needs_toolchain)]
FORMS += [slow("triton", dtype, marks=[needs_toolchain]) for dtype in ("bfloat16", "float16")]


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def make_inputs(keys="random", decay="mixed", shape=(2, 150, 3, 24), value_width=20, dtype="float32"):
    rng = np.random.default_rng(0)
    batch, length, heads, width = shape
    base, noise = unit(rng.normal(size=(batch, 1, heads, width))), unit(rng.normal(size=shape))
    k = {
        "random": noise,
        "identical": base + 0 * noise,
        "alternating": base * (-1.0) ** np.arange(length)[:, None, None],
        "correlated": unit(0.99**0.5 * base + 0.1 * noise),
    }[keys]
    by_channel = rng.choice([0, -0.02, -1, -3, -5], size=(heads, width))
    inputs = {
        "q": unit(rng.normal(size=shape)).astype(jnp.dtype(dtype)),
        "k": k.astype(jnp.dtype(dtype)),
        "v": rng.normal(size=(*shape[:3], value_width)).astype(jnp.dtype(dtype)),
        "log_decay": np.full(shape, by_channel if decay == "mixed" else decay, np.float32),
        "beta": rng.uniform(0.05 if keys == "random" else 0.98, 1, shape[:3]).astype(np.float32),
        "initial_state": rng.normal(size=(batch, heads, width, value_width)).astype(np.float32),
    }
    return inputs


@functools.partial(jax.jit, static_argnames=("backend", "interpret", "activate"))
def _differentiate(inputs, segment_ids, cotangents, backend, interpret, activate):
    def run(inputs):
        return kda(**inputs, segment_ids=segment_ids, backend=backend, interpret=interpret, activate=activate)

    (out, state), pullback = jax.vjp(run, inputs)
    (gradients,) = pullback((cotangents[0].astype(out.dtype), cotangents[1].astype(state.dtype)))
    return {"out": out, "state": state, **gradients}


def results(inputs, backend, segment_ids=None, interpret=True, activate=False, scale=1.0):
    """Outputs, final state and every gradient. The reference runs in float64."""
    rng = np.random.default_rng(1)
    cotangents = [scale * rng.normal(size=inputs[name].shape) for name in ("v", "initial_state")]
    if segment_ids is None:
        segment_ids = np.zeros(inputs["q"].shape[:2], np.int32)
    with jax.enable_x64(backend == "reference"):
        if backend == "reference":
            inputs = {name: x.astype(np.float64) for name, x in inputs.items()}
        return jax.device_get(_differentiate(inputs, segment_ids, cotangents, backend, interpret, activate))


def test_reference_is_the_recurrence():
    inputs = make_inputs(shape=(2, 9, 3, 5), value_width=4)
    segment_ids = np.array([[7, 7, 7, 2, 2, 7, 7, 7, 1], [0] * 9])
    q, k, v, log_decay, beta, states = (x.astype(np.float64) for x in inputs.values())
    out = np.zeros_like(v)
    for b, h, t in np.ndindex(2, 3, 9):
        if t and segment_ids[b, t] != segment_ids[b, t - 1]:
            states[b, h] = 0
        state = np.diag(np.exp(log_decay[b, t, h])) @ states[b, h]
        states[b, h] = state + beta[b, t, h] * np.outer(k[b, t, h], v[b, t, h] - state.T @ k[b, t, h])
        out[b, t, h] = states[b, h].T @ q[b, t, h]
    actual = results(inputs, "reference", segment_ids)
    assert_close((actual["out"], actual["state"]), (out, states), 1e-12)


@pytest.mark.parametrize(("backend", "dtype"), FORMS)
@pytest.mark.parametrize(
    ("keys", "decay"),
    [(keys, decay) for keys in ("identical", "alternating", "correlated") for decay in (0, -0.02)]
    + [("random", decay) for decay in (0, -1, -3, -5, "mixed")],
)
def test_hard_inputs_match_float64(keys, decay, backend, dtype):
    inputs = make_inputs(keys, decay, dtype=dtype)
    assert_close(results(inputs, backend), results(inputs, "reference"), TOLERANCES[dtype])


@pytest.mark.parametrize("backend", CHUNKED)
@pytest.mark.parametrize(("keys", "logit"), [("identical", -30), ("alternating", -5.5), ("correlated", -5.5)])
def test_bfloat16_at_full_width_on_similar_keys(backend, keys, logit):
    """Without an initial state, which would dilute the error of the one direction that is written."""
    inputs = make_inputs(keys, logit, shape=(1, 192, 6, 128), value_width=128, dtype="bfloat16")
    inputs["initial_state"] *= 0
    inputs["beta"][:] = 0.99
    assert_close(results(inputs, backend, activate=True), results(inputs, "reference", activate=True), 2e-2)


@pytest.mark.parametrize("backend", CHUNKED)
def test_beta_of_zero_and_one(backend):
    inputs = make_inputs()
    inputs["beta"] = np.random.default_rng(3).choice([0, 1e-6, 0.25, 1], (2, 150, 3)).astype(np.float32)
    assert_close(results(inputs, backend), results(inputs, "reference"), 1e-4)


@pytest.mark.slow
@needs_toolchain
@pytest.mark.parametrize("value_width", [20, 128])
def test_triton_spans_compose(value_width):
    """So few heads are cut into spans of 320, 320, 320 and 140 tokens."""
    from pallas_kernels.kda.triton import _Layout, _Options

    padded = np.zeros((2, 1152, 2, 32), np.float32)
    assert _Layout(_Options(False, 1, True), padded, padded).spans == 4
    inputs = make_inputs(decay=-0.002, shape=(2, 1100, 2, 24), value_width=value_width)
    inputs["beta"] *= 0.05
    segment_ids = np.searchsorted([319, 320, 321, 1090], np.arange(1100), side="right") * np.array([[0], [1]], np.int32)
    assert_close(results(inputs, "triton", segment_ids), results(inputs, "reference", segment_ids), 1e-4)


@pytest.mark.parametrize("backend", CHUNKED)
def test_tiny_gradients_survive_the_strongest_decay(backend):
    inputs = make_inputs(decay=-5)
    assert_close(results(inputs, backend, scale=1e-12), results(inputs, "reference", scale=1e-12), 1e-4)


@pytest.mark.parametrize(("backend", "dtype"), [form for form in FORMS if "bfloat16" not in str(form)])
@pytest.mark.parametrize("width", [24, slow(48), slow(72)])  # each is tuned differently
def test_packed_documents(backend, dtype, width):
    lengths = [[1, 2, 3, 15, 16, 17, 10, 63, 23], [64, 65, 1, 1, 19]]
    segment_ids = np.stack([np.repeat(np.arange(len(row)) % 2, row) for row in lengths]).astype(np.int32)
    inputs = make_inputs(decay=-0.02, shape=(2, 150, 3, width), dtype=dtype)
    assert_close(results(inputs, backend, segment_ids), results(inputs, "reference", segment_ids), TOLERANCES[dtype])


@pytest.mark.parametrize("backend", CHUNKED)
@pytest.mark.parametrize("width", [24, slow(128)])
def test_raw_projections_with_saturated_gates_and_zero_keys(backend, width):
    inputs = make_inputs(shape=(1, 70, 2, width))
    inputs["log_decay"] = np.random.default_rng(2).choice([-200, -4, 0, 200], (1, 70, 2, width)).astype(np.float32)
    inputs["q"] *= 3
    inputs["q"][:, 5:9] = inputs["k"][:, 7:12] = 0
    expected = results(inputs, "reference", activate=True)
    assert_close(results(inputs, backend, activate=True), expected, 1e-4)

    q, k, logits = (inputs[name].astype(np.float64) for name in ("q", "k", "log_decay"))
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    activated = inputs | {"q": q / width**0.5, "k": k, "log_decay": -5 / (1 + np.exp(-logits))}
    assert_close(expected["out"], results(activated, "reference")["out"], 1e-9)


def test_tpu_kernel_reads_no_fresh_or_foreign_memory():
    inputs = make_inputs(shape=(1, 65, 6, 8), value_width=6)
    checked = results(inputs, "pallas_tpu", interpret=pltpu.InterpretParams())
    assert_close(checked, results(inputs, "reference"), 1e-4)


@pytest.mark.parametrize("backend", CHUNKED)
def test_a_single_token_without_options(backend):
    inputs = make_inputs(shape=(2, 1, 3, 8))
    del inputs["initial_state"]
    assert_close(kda(**inputs, backend=backend, interpret=True), kda(**inputs, backend="reference"), 1e-5)


def test_slow_decay_keeps_its_precision_over_64k_tokens():
    inputs = make_inputs(decay=np.log(0.9999), shape=(1, 65536, 1, 8), value_width=4)
    inputs["beta"] *= 1e-5
    assert_close(results(inputs, "xla"), results(inputs, "reference"), 1e-4)


@pytest.mark.parametrize("kind", TPU_KINDS)
def test_default_backend_on_a_tpu_lowers_at_full_size(kind):
    def loss(q, k, v, log_decay, beta, segment_ids):
        out, state = kda(q, k, v, log_decay, beta, segment_ids, activate=True)
        return out.astype(jnp.float32).sum() + state.sum()

    shape = (1, 8192, 96, 128)
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for dtype in ("bfloat16",) * 3 + ("float32",)]
    arguments += [jax.ShapeDtypeStruct(shape[:3], "float32"), jax.ShapeDtypeStruct(shape[:2], "int32")]
    with jax.sharding.use_abstract_mesh(tpu_mesh(kind)):
        traced = jax.jit(jax.grad(loss, range(5))).trace(*arguments)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == text.count("bytes_accessed") == 2


@pytest.mark.parametrize(
    ("kind", "expected"),
    list(zip(["TPU v4", *TPU_KINDS], [(2, 2, 8), (4, 2, 64), (4, 2, 32), (8, 4, 64), (8, 4, 32)], strict=True)),
)
def test_the_tpu_kernel_fills_the_matrix_unit_within_its_vmem_budget(kind, expected):
    with jax.sharding.use_abstract_mesh(tpu_mesh(kind)):
        heads, together, budget = pallas_tpu.tune(96, 128, 128)
    assert (heads, together, budget // 2**20) == expected
    assert heads * pallas_tpu.vmem_per_head(128, 128) <= budget


def test_the_vmem_estimate_covers_all_that_the_backward_kernel_keeps():
    wide, row = np.zeros((64, 128), np.float32), np.zeros((1, 64), np.float32)
    head = Head(np.zeros((128, 128), np.float32), wide, wide, wide, wide, row)
    pullback = jax.eval_shape(lambda: jax.vjp(lambda heads: run_chunk(heads, row, activate=True), [head])[1])
    kept = sum(4 * max(x.shape[0], 8) * max(x.shape[1], 128) for x in jax.tree.leaves(pullback) if x.ndim == 2)
    blocks = 2 * (9 * wide.nbytes + 3 * head.state.nbytes)
    assert kept + blocks < pallas_tpu.vmem_per_head(128, 128)


@pytest.mark.parametrize("together", [2, 4])
def test_heads_side_by_side_equal_heads_alone(together):
    rng = np.random.default_rng(0)
    shapes = [(6, 10), (32, 10), (32, 10), (32, 6), (32, 10), (1, 32)]
    heads = [Head(*(rng.uniform(size=shape).astype(np.float32) for shape in shapes)) for _ in range(together)]

    def run(sets):
        results = [result for own in sets for result in run_chunk(own, np.zeros((1, 32)), activate=True)]
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(results)])

    assert_close(
        with_gradients(lambda all: run([all]), heads), with_gradients(lambda all: run([[h] for h in all]), heads), 1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "fast"}, "choose from triton, pallas_tpu, xla, reference"),
        ({"backend": "pallas_tpu"}, "needs a TPU"),
        ({"backend": "triton"}, "needs a GPU or interpret mode, not a CPU"),
        ({"backend": "triton", "interpret": True, **make_inputs(value_width=129)}, "widths up to 128, not 24 and 129"),
        (
            {"backend": "pallas_tpu", "interpret": True, **make_inputs(dtype="float16")},
            "bfloat16 or float32, not float16",
        ),
        ({"beta": np.zeros((2, 150, 1), np.float32)}, r"beta has shape \(2, 150, 1\).*needs \(2, 150, 3\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        kda(**make_inputs() | change)
