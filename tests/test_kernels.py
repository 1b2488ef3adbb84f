"""Attention, the convolution, the residuals, the grouped product and the loss, against dense float64 versions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import TRITON, assert_close, in_float64, needs_toolchain, slow, temporary_bytes, with_gradients

from pallas_kernels import routing
from pallas_kernels.attention import causal_attention
from pallas_kernels.attention.bidirectional import bidirectional_attention
from pallas_kernels.attention.passes import Passes
from pallas_kernels.attention.xla import block_size
from pallas_kernels.convolution import convolve
from pallas_kernels.cross_entropy import cross_entropy, score_tokens
from pallas_kernels.grouped_matmul import grouped_matmul
from pallas_kernels.residuals import read_residuals


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


FORMS = [("xla", "float32", (12, 10), 1e-5), ("xla", "bfloat16", (12, 10), 1e-2)] + [
    pytest.param(*form, marks=needs_toolchain)
    for form in [
        ("triton", "float32", (12, 10), 1e-5),
        ("triton", "bfloat16", (192, 128), 1e-2),
        ("splash", "bfloat16", (192, 128), 1e-2),
    ]
]


@pytest.mark.parametrize(("backend", "dtype", "widths", "tolerance"), FORMS)
@pytest.mark.parametrize("lengths", [[[1]], [[5, 2], [7]], slow([[1, 2, 253, 257, 87], [600]])])
def test_attention(lengths, backend, dtype, widths, tolerance):
    documents = np.stack([np.repeat(np.arange(len(row)), row) for row in lengths])
    rows = documents.shape
    q, k, v = normal(*((*rows, 2, width) for width in (widths[0], *widths)), dtype=dtype)
    visible = np.tril(documents[:, :, None] == documents[:, None, :])[:, None]
    segment_ids = documents % 2  # an id may come again

    def logits(q, k):
        return jnp.where(visible, jnp.einsum("bqhd,bkhd->bhqk", q, k) / widths[0] ** 0.5, -jnp.inf)

    out, gradients = with_gradients(lambda *qkv: causal_attention(*qkv, segment_ids, backend, True)[0], q, k, v)
    dense, dense_gradients = in_float64(
        lambda q, k, v: jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits(q, k)), v), q, k, v
    )
    assert out.dtype == np.float32
    assert_close(out, dense, tolerance)
    compared = slice(None) if rows[1] > 1 else slice(2, None)  # with one key, q and k have no gradient
    assert_close(gradients[compared], dense_gradients[compared], tolerance)
    largest = logits(q.astype(np.float32), k.astype(np.float32)).max(axis=-1).mT
    scales_queries_first = backend == "splash"
    assert_close(
        causal_attention(q, k, v, segment_ids, backend, True)[1], largest, 1e-2 if scales_queries_first else 1e-5
    )


def test_padding_to_whole_blocks_does_not_change_their_size():
    """The keys are padded for the queries as given, and then cut into blocks for the padded ones."""
    for queries in range(1, 20_000):
        size = block_size(queries)
        assert block_size(queries + -queries % size) == size


@pytest.mark.parametrize(("backend", "dtype", "widths", "tolerance"), FORMS)
def test_attention_passes_over_earlier_keys(backend, dtype, widths, tolerance):
    q, k, v = normal((150, 2, widths[0]), (300, 2, widths[0]), (300, 2, widths[1]), dtype=dtype)
    passes, starts = Passes(backend, interpret=True), jnp.full(150, 170)
    d_out = jnp.asarray(np.random.default_rng(9).normal(size=(150, 2, widths[1])))

    def dense(q, k, v):
        return jnp.einsum(
            "hqk,khd->qhd", jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k[170:]) / widths[0] ** 0.5), v[170:]
        )

    @jax.jit
    def run(q, k, v):
        out, _, log_total = passes.forward(q, k, v, starts, causal=False)
        return out, passes.backward(q, k, v, starts, out, log_total, d_out, causal=False)

    assert_close(run(q, k, v), in_float64(dense, q, k, v), tolerance)


@pytest.mark.parametrize("backend", ["xla", slow("triton", marks=[needs_toolchain])])
def test_attention_never_reads_blocks_of_other_documents(backend):
    q, k, v = normal(*[(1, 1024, 2, 8)] * 3)
    v[:, :512] = np.nan  # would survive a zero weight
    ids = np.arange(1024)[None] // 512
    results = with_gradients(lambda *qkv: causal_attention(*qkv, ids, backend, True)[0], q, k, v)
    assert all(np.isfinite(x[:, 512:]).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize(("backend", "dtype", "widths", "tolerance"), FORMS)
def test_bidirectional_attention(backend, dtype, widths, tolerance):
    documents, width = np.repeat(np.arange(5), [1, 2, 257, 39, 1]), widths[1]
    q, k, v = normal(*[(len(documents), 2, width)] * 3, dtype=dtype)
    k[100:140] = q[100:140]  # so that a token's own key, which both passes count, outweighs the others

    def dense(q, k, v):
        logits = jnp.where(documents[:, None] == documents, jnp.einsum("qhd,khd->hqk", q, k) / width**0.5, -jnp.inf)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(logits), v)

    actual = with_gradients(lambda *qkv: bidirectional_attention(*qkv, documents % 2, backend, True), q, k, v)
    assert_close(actual, in_float64(dense, q, k, v), tolerance)


def test_bidirectional_attention_never_reads_blocks_of_other_documents():
    q, k, v = normal(*[(768, 2, 8)] * 3)
    v[:256] = v[512:] = np.nan
    results = with_gradients(lambda *qkv: bidirectional_attention(*qkv, np.arange(768) // 256), q, k, v)
    assert all(np.isfinite(x[256:512]).all() for x in jax.tree.leaves(results))


def test_attention_memory_is_linear():
    def memory(length):
        shape = jax.ShapeDtypeStruct((1, length, 2, 16), "float32")
        return temporary_bytes(jax.grad(lambda *qkv: causal_attention(*qkv)[0].sum(), (0, 1, 2)), *[shape] * 3)

    assert memory(65536) < 4.5 * memory(16384)


@pytest.mark.parametrize("backend", ["xla", TRITON])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(("length", "heads"), [(1, 2), (130, 2), slow(66, 104)])
def test_convolution(length, heads, dtype, tolerance, backend):
    """Documents start on and beside the edges of the kernel's runs. One row began before its first token."""
    arrays = *normal((2, length, heads, 5), (2, 3, heads, 5), dtype=dtype), *normal((4, heads, 5))
    tokens = np.arange(length)
    starts = [np.array(row)[np.searchsorted(row, tokens, side="right") - 1] for row in ([-2, 62, 65, 128], [0, 1, 64])]
    position = tokens - np.stack(starts)
    lag = tokens[:, None] - np.arange(-3, length)
    reads = (lag == np.arange(4)[::-1, None, None]) & (lag <= position[:, None, :, None])

    def dense(x, before, taps):
        return jax.nn.silu(jnp.einsum("bjts,bshk,jhk->bthk", reads, jnp.concatenate([before, x], axis=1), taps))

    actual = with_gradients(lambda *arrays: convolve(*arrays, position, backend, True), *arrays)
    assert_close(actual, in_float64(dense, *arrays), tolerance)


@pytest.mark.parametrize("backend", ["xla", TRITON])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(
    ("finished", "size"), [(0, 1), (1, 1), (9, 1), (3, 2e-3)]
)  # at the last, the norm's epsilon matters
def test_reading_residuals(finished, size, dtype, tolerance, backend, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("pallas_kernels.residuals.triton.WARPS_A_CORE", 1)  # so that a program takes two tokens
    blocks, partial = ((size * x).astype(x.dtype) for x in normal((3, 2, 70, 24), (2, 70, 24), dtype=dtype))
    query, gain = normal((24,), (24,))

    def unit(x):
        return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5)

    def dense(blocks, partial, query, gain):
        sources = jnp.concatenate([blocks[:finished], partial[None]])
        return (
            unit(jnp.sum(jax.nn.softmax(unit(sources) @ query, axis=0)[..., None] * sources, axis=0)) * gain,
            blocks,
            partial,
        )

    def joined(read):
        """What is handed on has a gradient of the same size as the mixture's."""
        return lambda *arrays: (lambda x, blocks, partial: jnp.vstack([x[None], blocks / size, partial[None] / size]))(
            *read(*arrays)
        )

    arrays = blocks, partial, query / 3, gain
    actual = with_gradients(
        joined(lambda b, p, *vectors: read_residuals(b, p, finished, *vectors, backend, True)), *arrays
    )
    assert_close(actual, in_float64(joined(dense), *arrays), tolerance)


def test_shapes_that_would_broadcast_are_refused():
    x, before, taps, blocks = normal((2, 5, 3, 4), (2, 3, 3, 4), (4, 3, 4), (6, 2, 5, 4))
    with pytest.raises(ValueError, match=r"position has shape \(1, 5\)"):
        convolve(x, before, taps, np.zeros((1, 5), np.int32))
    with pytest.raises(ValueError, match=r"taps has shape \(4, 1, 4\)"):
        convolve(x, before, taps[:, :1], np.zeros((2, 5), np.int32))
    with pytest.raises(ValueError, match=r"blocks has shape \(6, 1, 5, 4\)"):
        read_residuals(blocks[:, :1], blocks[0], 1, *taps[0, :2])


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(203, [40, 0, 1, 145, 17]), (203, [0, 0, 203, 0, 0]), (203, [0, 0, 0, 16, 150]), (3, [1, 0, 0, 2, 0])],
)
def test_grouped_matmul(rows, sizes):
    x, weights = normal((rows, 12), (5, 12, 7))
    owner = np.searchsorted(np.cumsum(sizes), np.arange(rows), side="right")[:, None] == np.arange(5)
    actual = with_gradients(lambda x, w: grouped_matmul(x, w, jnp.array(sizes)), x, weights)
    assert_close(actual, in_float64(lambda x, w: jnp.einsum("me,md,edn->mn", owner, x, w), x, weights), 1e-5)
    assert not actual[1][1][np.array(sizes) == 0].any()


@needs_toolchain
def test_the_tpu_grouped_matmul_when_interpreted(monkeypatch):
    from jax._src import tpu_info

    from pallas_kernels.grouped_matmul import tokamax

    on_tpu = tokamax._on_tpu
    monkeypatch.setattr(tokamax, "_on_tpu", lambda *arguments: on_tpu(*arguments).replace(interpret=True))
    monkeypatch.setitem(
        tpu_info.registry, "cpu", lambda: tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V5P, 1)
    )
    (x,), (weights,), sizes = normal((700, 128), dtype="bfloat16"), normal((4, 128, 256)), jnp.array([0, 530, 0, 99])
    actual = with_gradients(lambda x, w: tokamax.grouped_matmul_tokamax(x, w, sizes, "megablox"), x, weights)
    assert_close(actual, with_gradients(lambda x, w: grouped_matmul(x, w, sizes), x, weights), 1e-3)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_each_form_of_the_routing_operations(platform, monkeypatch):
    monkeypatch.setattr(routing, "target_platform", lambda: platform)
    rng = np.random.default_rng(0)
    scores, counted = rng.integers(-4, 5, (1500, 13)).astype(np.float32), rng.random(1500) < 0.7  # with many ties
    values, indices = routing.top_k(scores, 5)
    np.testing.assert_array_equal(indices, np.argsort(-scores, axis=1, kind="stable")[:, :5])
    np.testing.assert_array_equal(values, -np.sort(-scores, axis=1)[:, :5])
    np.testing.assert_array_equal(routing.pick(scores, indices), values)
    np.testing.assert_array_equal(routing.count(indices, 13, counted), np.bincount(indices[counted].ravel()))
    bins = rng.integers(1000, size=(1500, 3), dtype=np.int32) * np.array([1, 1, 0], np.int32)
    expected = [np.bincount(column, minlength=1000) for column in bins[counted].T]
    np.testing.assert_array_equal(routing.histograms(jnp.array(bins), 1000, counted), expected)
    order = rng.permutation(99)
    np.testing.assert_array_equal(routing.invert_permutation(jnp.array(order))[order], np.arange(99))


def test_cross_entropy():
    hidden, head, weights = normal((700, 12), (12, 4001), (700,))  # three blocks, the last one padded
    targets = np.random.default_rng(1).integers(4001, size=700)

    def losses(hidden, head):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head, targets)

    expected = in_float64(lambda *arrays: jnp.sum(losses(*arrays) * abs(weights)), hidden, head)
    assert_close(
        with_gradients(lambda *arrays: cross_entropy(*arrays, targets, abs(weights))[0], hidden, head), expected, 1e-5
    )
    assert_close(cross_entropy(hidden, head, targets, abs(weights)), (expected[0], losses(hidden, head)), 1e-5)
    np.testing.assert_array_equal(score_tokens(hidden, head, targets)[1], (hidden @ head).argmax(axis=1))


def test_cross_entropy_never_holds_all_logits():
    tokens, vocabulary = 32768, 8192
    shapes = [((tokens, 16), "float32"), ((16, vocabulary), "float32"), ((tokens,), "int32"), ((tokens,), "float32")]
    memory = temporary_bytes(
        jax.grad(cross_entropy, (0, 1), has_aux=True), *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    assert memory < tokens * vocabulary * 4 / 32
