"""Steps with pictures and multi-token prediction: against a plain model of both, and on meshes against one device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_arrays
from stepping import LENGTH, Harness, assert_same_step, make_rows
from tiny_run import TINY

import k3jax
from k3jax.config import Compute, PatchBudget
from k3jax.config.model import VisionConfig
from k3jax.data.images import Picture
from k3jax.data.layout import BatchLayout
from k3jax.data.patches import Capacity, pack
from k3jax.data.rows import Item, empty_row
from k3jax.model.blueprint import Blueprint
from k3jax.model.decoder import Rows
from k3jax.model.vision import Vision
from k3jax.parallel.mesh import Degrees

TOWER = VisionConfig(width=16, layers=2, heads=3, head_width=4, mlp_width=22, table_side=5, placeholder=388)
MODEL = dataclasses.replace(TINY, layers=2, residual_block=1, experts=6, vision=TOWER)
MTP_WEIGHT = 0.3


def picture(*grid):
    return Picture(np.random.default_rng(grid).integers(256, size=(*grid, 3, 14, 14), dtype=np.uint8), (0, 0))


# Cut by a row's start, by its end and by shards. On one device they fill more than a window.
CLIP, IMAGE = picture(4, 6, 6), picture(1, 4, 10)
ITEMS = {2: [(-7, IMAGE)], 3: [(-5, CLIP), (7, CLIP), (27, CLIP)], 5: [(0, picture(1, 2, 2)), (14, IMAGE), (25, IMAGE)]}
ROWS = make_rows(items=[tuple(Item(*item) for item in ITEMS.get(row, ())) for row in range(8)])
OPTIONS = {"model": MODEL, "mtp": MTP_WEIGHT, "budget": PatchBudget(row=432, item=144, frames=4)}


@pytest.fixture(scope="module")
def plain():
    return Harness(remat="none", **OPTIONS)


def norm(x, gain, epsilon):
    return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon) * gain


def features(arrays, picture):
    """One picture alone, with dense attention, complex rotations and JAX's own resizing."""
    w = {name.removeprefix("vision."): x for name, x in arrays.items()}
    (frames, rows, columns), width = picture.grid, TOWER.width
    x = (picture.patches.reshape(*picture.grid, -1) / 255 - 0.5) / 0.5 @ w["embedding"]
    x += jax.image.resize(w["positions"], (rows, columns, width), "bilinear", antialias=False)
    times = np.arange(frames)[:, None] * 1e4 ** (-np.arange(width // 2) / (width // 2))
    x += (frames > 1) * np.hstack([np.sin(times), np.cos(times)])[:, None, None]
    _, row, column = np.indices(picture.grid).reshape(3, -1)
    x, turn = x.reshape(-1, width), np.exp(1j * np.stack([column, row], axis=1))[:, None]  # a head has two pairs
    for layer in range(TOWER.layers):
        block = {name.removeprefix("blocks."): x[layer] for name, x in w.items() if name.startswith("blocks.")}
        q, k, v = (norm(x, block["attention_norm.gain"], 2**-23) @ block["qkv"]).reshape(-1, 3, 3, 4).swapaxes(0, 1)
        q, k = ((u[..., ::2] + 1j * u[..., 1::2]) * turn for u in (q, k))
        shares = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k.conj()).real / 2)
        x += jnp.einsum("hqk,khd->qhd", shares, v).reshape(len(x), -1) @ block["out"]
        x += jax.nn.gelu(norm(x, block["mlp_norm.gain"], 2**-23) @ block["up"]) @ block["down"]
    x = norm(x, w["final_norm.gain"], 2**-23).reshape(frames, rows // 2, 2, columns // 2, 2, width).mean(axis=0)
    x = jax.nn.gelu(x.swapaxes(1, 2).reshape(picture.tokens, -1) @ w["projector.hidden"], approximate=False)
    return norm(x @ w["projector.out"], w["projector.norm.gain"], 1e-5)


def plain_losses(blueprint, arrays):
    """Multi-token prediction as it is usually put: position t reads token t + 1 and predicts token t + 2."""
    model, ids, embedded = blueprint.assemble(arrays), ROWS.segment_ids, arrays["embedding"][ROWS.tokens]
    known = {item.grid: features(arrays, item) for item in (CLIP, IMAGE, picture(1, 2, 2))}
    for row, items in ITEMS.items():
        for start, item in items:
            first, stop = max(start, 0), min(start + item.tokens, LENGTH)
            embedded = embedded.at[row, first:stop].set(known[item.grid][first - start : stop - start])
    hidden, _ = model.encode(embedded, Rows.of(ids, ids > 0), remat="none")

    mtp, ahead = model.mtp, np.where(ids[:, 1:] == ids[:, :-1], ids[:, 1:], 0)
    x = jnp.concatenate([mtp.hidden_norm(hidden[:, :-1]), mtp.embedding_norm(embedded[:, 1:])], -1) @ mtp.merge[...]
    x += mtp.attention(mtp.attention_norm(x), Rows.of(ahead, ahead > 0).starts, blueprint.compute)[0]
    x += mtp.ffn(mtp.ffn_norm(x), ahead > 0, blueprint.compute)[0]

    def mean(states, targets, weights):
        losses = optax.softmax_cross_entropy_with_integer_labels(states @ arrays["head"], targets)
        return jnp.sum(losses * weights) / weights.sum()

    loss = mean(hidden, ROWS.targets, ROWS.weights)
    mtp_loss = mean(mtp.final_norm(x), ROWS.targets[:, 1:], ROWS.weights[:, 1:] * (ahead > 0))
    return loss + MTP_WEIGHT * mtp_loss, {"loss": loss, "mtp_loss": mtp_loss}


def test_the_losses_and_gradients_are_those_of_a_plain_model(plain):
    arrays = random_arrays(plain.blueprint)
    expected, losses = jax.jit(jax.grad(lambda arrays: plain_losses(plain.blueprint, arrays), has_aux=True))(arrays)
    gradients, _, metrics = plain.step(ROWS)
    assert_close({name: metrics[name] for name in losses}, losses, 1e-5)
    assert_close(gradients.weights, {name: expected[name] for name in gradients.weights}, 1e-4)
    assert all(x.any() for name, x in gradients.weights.items() if name.startswith(("vision.", "mtp.")))
    assert_close(plain.evaluate(ROWS)[0], losses["loss"], 1e-5)


@pytest.mark.slow
def test_a_mesh_with_accumulation_gives_the_step_of_one_device(plain):
    assert_same_step(Harness(Degrees(fsdp=2, context=4, expert=2), micro_batches=2, **OPTIONS), plain, ROWS)


def test_a_batch_without_pictures_gives_the_tower_no_gradient(plain):
    gradients, _, metrics = plain.step()
    assert metrics["finite"]
    assert not any(x.any() for name, x in gradients.weights.items() if name.startswith("vision."))


def test_multi_token_prediction_takes_nothing_from_another_document(plain):
    """Row 5's second document starts at 9."""

    def step(counted, changed=slice(0)):
        tokens, weights = ROWS.tokens.copy(), np.zeros_like(ROWS.weights)
        tokens[5, changed], weights[5, counted] = 77, 1
        return plain.step(ROWS._replace(tokens=tokens, weights=weights))[2]

    assert step(9)["loss"] > step(9)["mtp_loss"] == 0
    assert step(slice(9, None), slice(9))["mtp_loss"] == pytest.approx(step(slice(9, None))["mtp_loss"], rel=1e-6)
    assert step(10, 9)["mtp_loss"] != pytest.approx(step(10)["mtp_loss"], rel=1e-3)


def test_multi_token_prediction_gets_qk_clip_and_quantile_balancing(plain):
    arrays = random_arrays(plain.blueprint)
    spiky = arrays["mtp.attention.query_up"] * np.array([1e-3, 100, 1e-3], np.float32)[:, None]
    gradients, state, metrics = plain.step(ROWS, **{"mtp.attention.query_up": spiky})
    before, after = (np.linalg.norm(x["mtp.attention.key_up"], axis=(0, 2)) for x in (arrays, state.weights))
    assert gradients.statistics.max_logits["mtp.attention"][1] == metrics["max_logit"] > 50
    np.testing.assert_allclose(after / before, [1, (0.8 / metrics["max_logit"]) ** 0.5, 1], rtol=0.02)

    def overload(bias):
        load = plain.step(ROWS, **{"mtp.ffn.bias": bias})[0].statistics.routing["mtp.ffn.bias"].load
        return load.max() / load.mean() - 1

    assert overload(plain.step(ROWS)[1].biases["mtp.ffn.bias"]) < overload(arrays["mtp.ffn.bias"]) / 2


@pytest.mark.parametrize(("pictures", "windows"), [(0, 0), (3, 1), (4, 2), (10, 4)])
def test_the_tower_runs_only_over_the_pictures_that_are_there(pictures, windows, monkeypatch):
    calls, blueprint = [], Blueprint(MODEL, Compute())

    def count(_, window, *__):
        jax.debug.callback(lambda quads: calls.append(quads), jnp.count_nonzero(window.grids[:, 0]))
        return jnp.zeros((len(window.grids), MODEL.width))

    monkeypatch.setattr(Vision, "__call__", count)
    row = empty_row(100)._replace(items=[Item(9 * number, CLIP) for number in range(pictures)])
    patches = BatchLayout(100, 1, 1, 1, patches=Capacity(2**15, 144)).gather(lambda _: row, range(1)).patches
    blueprint.assemble(random_arrays(blueprint)).embed(row.tokens, jax.tree.map(lambda x: x[0, 0], patches))
    jax.effects_barrier()
    assert (len(calls), sum(calls)) == (windows, pictures * 36)


@pytest.mark.parametrize("seed", range(40))
def test_no_picture_is_dropped_on_any_layout(seed):
    """Rows are solid with clips, and the budget is the least that they allow."""
    rng = np.random.default_rng(seed)
    shards, each, frames = (int(rng.choice(choices)) for choices in ([1, 2, 3, 4, 6, 12], [1, 2, 5], [1, 4]))
    rows = []
    for _ in range(each):
        items, start = [], -int(rng.integers(6))
        while start < 24:
            items.append(Item(start, picture(frames, 2, 2 * int(rng.integers(6 if start < 0 else 1, 8)))))
            start += items[-1].picture.tokens
        rows.append(empty_row(24)._replace(items=items))
    sizes = [[np.prod(item.picture.grid) for item in row.items] for row in rows]
    capacity = Capacity.of(
        PatchBudget(row=max(map(sum, sizes)), item=max(map(max, sizes)), frames=frames), 24, each, shards
    )

    def gather(own_shards):
        layout = BatchLayout(24, 1, each, 1, patches=capacity, shards=shards, own_shards=own_shards)
        return layout.gather(rows.__getitem__, range(each)).patches

    patches = gather(None)
    for grids, positions in zip(*(np.split(x[0, 0], shards) for x in (patches.grids, patches.positions)), strict=True):
        assert positions[(grids[:, 0] > 0) & (positions >= 0)].tolist() == list(range(24 * each // shards))
    np.testing.assert_array_equal(gather((shards - 1,)).pixels, np.split(patches.pixels, shards, axis=2)[-1])


@pytest.mark.parametrize(
    ("capacity", "message"),
    [(None, "no budget"), (Capacity(1000, 140), "140 for one"), (Capacity(200, 144), "after 144 others")],
)
def test_pictures_past_the_budget_are_refused(capacity, message):
    row = empty_row(20)._replace(items=(Item(0, CLIP), Item(9, CLIP)))
    with pytest.raises(ValueError, match=message):
        BatchLayout(20, 1, 1, 1, patches=capacity).gather(lambda _: row, range(1))


def test_similar_sizes_share_a_program():
    packed = [pack([[Item(0, picture(*grid))]], 20) for grid in [(1, 6, 6), (3, 2, 10), (1, 8, 8)]]
    assert len({str(jax.tree.map(np.shape, patches)) for patches in packed}) == 1


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"tokens": [[1, 2]]}, "1 placeholders"),
        ({"tokens": [[388, 1], [1, 2]]}, r"equally long, not \[11, 2\]"),
        ({"grid_thw": [[1, 8, 5]]}, "even sides"),
        ({"grid_thw": [[5, 2, 4]]}, "1 to 4 frames"),
        ({"grid_thw": [[1, 4, 4]]}, r"\(16, 3, 14, 14\)"),
        ({"grid_thw": None}, "together"),
        ({"patches": np.zeros((40, 3, 14, 14), np.float32)}, "unscaled uint8"),
    ],
)
def test_logits_names_what_is_wrong_with_its_pictures(plain, changed, message):
    right = {"tokens": [[388, 1]], "patches": IMAGE.patches.reshape(-1, 3, 14, 14), "grid_thw": [IMAGE.grid]}
    with pytest.raises(ValueError, match=message):
        k3jax.logits(plain.blueprint.assemble(random_arrays(plain.blueprint)), **right | changed)
