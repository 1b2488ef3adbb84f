"""The model against outputs and gradients of Moonshot's own code."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, relative_error
from safetensors.numpy import load_file, save_file

import k3jax
from k3jax.config import PRESETS, Compute
from k3jax.data.patches import pack
from k3jax.errors import UserError
from k3jax.hf.layout import placements
from k3jax.hf.reading import read_arrays, read_config
from k3jax.model.blueprint import Blueprint
from k3jax.model.decoder import Model, Rows
from k3jax.model.placeholders import expand, split_pictures

GOLDEN = Path(__file__).parent / "data" / "golden"
EXPECTED = load_file(GOLDEN / "expected.safetensors")
TOKENS = EXPECTED["text.input_ids"]


def test_logits():
    assert_close(k3jax.load(GOLDEN)(TOKENS), EXPECTED["text.logits"], 1e-4)


@pytest.mark.parametrize("kind", ["images", "video"])
def test_features_and_logits_with_pictures(kind):
    model = k3jax.load(GOLDEN)
    tokens, patches, grids = (EXPECTED[f"{kind}.{name}"] for name in ("input_ids", "patches", "grid_thw"))
    assert_close(k3jax.logits(model, tokens, patches=patches, grid_thw=grids), EXPECTED[f"{kind}.logits"], 1e-4)
    expanded, items = expand(tokens, split_pictures(patches, grids), 94)
    embedded = jax.jit(Model.embed)(model, expanded, pack(items, expanded.size))
    assert_close(embedded[expanded == 94], EXPECTED[f"{kind}.features"], 1e-4)


@pytest.mark.parametrize("remat", ["layer", "none"])
def test_loss_and_gradients(remat):
    blueprint = Blueprint(read_config(GOLDEN / "config.json"), Compute())

    def loss(arrays):
        model = blueprint.assemble(arrays)
        hidden, _ = model.encode(model.embed(TOKENS), Rows(0 * TOKENS, TOKENS >= 0), remat=remat)
        logits = hidden @ model.head[...]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()

    value, gradients = jax.device_get(jax.jit(jax.value_and_grad(loss))(read_arrays(GOLDEN, blueprint)))
    assert_close(value, EXPECTED["text.loss"], 1e-4)
    known = {name.removeprefix("text.grad."): x for name, x in EXPECTED.items() if name.startswith("text.grad.")}
    places = [place for place in placements(blueprint) if place.released in known]
    assert {place.released for place in places} == set(known)
    for place in places:
        assert relative_error(gradients[place.ours][place.where], place.convert(known[place.released])) < 2e-3, place
    assert not any(gradients[name].any() for name in blueprint.biases)


def test_k3_has_the_released_parameter_counts():
    blueprint = Blueprint(PRESETS["k3"].model, Compute(), PRESETS["k3"].mtp_weight)
    assert blueprint.text_parameters == 2_779_484_476_000
    assert blueprint.count("vision.projector.") == 46_144_512
    assert blueprint.count("vision.") == 401_214_464 + 46_144_512
    assert blueprint.parameters == 2_779_484_476_000 + 401_214_464 + 46_144_512
    assert blueprint.routed_parameters == 2_722_740_830_208
    assert blueprint.active_parameters == 104_189_612_640
    assert len(blueprint.config.mla_layers) == 24


NAME = "language_model.model.layers.5.self_attn.b_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(NAME), rf"{NAME}: .* has no such weight, but the model has \(2, 48\)"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].reshape(48, 2)}), rf"{NAME}: .*\(48, 2\).*\(2, 48\)"),
        (lambda tensors: tensors.update({NAME + "2": tensors[NAME]}), rf"{NAME}2: .*\(2, 48\).*no such weight"),
    ],
)
def test_a_missing_reshaped_or_extra_tensor_is_named(tmp_path, damage, message):
    shutil.copy(GOLDEN / "config.json", tmp_path)
    tensors = load_file(GOLDEN / "model.safetensors")
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        k3jax.load(tmp_path)


def test_a_config_with_other_mathematics_is_refused(tmp_path):
    config = json.loads((GOLDEN / "config.json").read_text())
    config["text_config"]["routed_scaling_factor"] = 2.5
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"routed_scaling_factor to 2\.5"):
        k3jax.load(tmp_path)


def test_tokens_outside_the_vocabulary_are_refused():
    with pytest.raises(ValueError, match=r"\[0, 96\)"):
        k3jax.load(GOLDEN)(np.array([[1, 96]]))
