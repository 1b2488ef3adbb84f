"""The model against outputs and gradients of Moonshot's own code."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, relative_error, slow
from safetensors.numpy import load_file

import k3jax
from k3jax.config import PRESETS, Compute
from k3jax.data.patches import pack
from k3jax.hf.layout import placements
from k3jax.model.blueprint import Blueprint
from k3jax.model.decoder import Model, Rows
from k3jax.model.placeholders import expand, split_pictures
from k3jax.pretrained import blueprint_of
from k3jax.weight_sources import find_weights

GOLDEN = Path(__file__).parent / "data" / "golden"
EXPECTED = load_file(GOLDEN / "expected.safetensors")
TOKENS = EXPECTED["text.input_ids"]


@pytest.fixture(scope="module")
def loaded():
    return k3jax.load(GOLDEN)


def test_logits(loaded):
    assert_close(loaded(TOKENS), EXPECTED["text.logits"], 1e-4)


@pytest.mark.parametrize("kind", ["images", "video"])
def test_features_and_logits_with_pictures(loaded, kind):
    tokens, patches, grids = (EXPECTED[f"{kind}.{name}"] for name in ("input_ids", "patches", "grid_thw"))
    assert_close(k3jax.logits(loaded, tokens, patches=patches, grid_thw=grids), EXPECTED[f"{kind}.logits"], 1e-4)
    expanded, items = expand(tokens, split_pictures(patches, grids), 94)
    embedded = jax.jit(Model.embed)(loaded, expanded, pack(items, expanded.size))
    assert_close(embedded[expanded == 94], EXPECTED[f"{kind}.features"], 1e-4)


@pytest.mark.parametrize("remat", ["layer", slow("none")])
def test_loss_and_gradients(loaded, remat):
    blueprint = blueprint_of(find_weights(str(GOLDEN)), "float32")
    arrays = dict(zip(blueprint.variables, jax.tree.leaves(loaded), strict=True))

    def loss(arrays):
        model = blueprint.assemble(arrays)
        hidden, _ = model.encode(model.embed(TOKENS), Rows(0 * TOKENS, TOKENS >= 0), remat=remat)
        logits = hidden @ model.head[...]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()

    value, gradients = jax.device_get(jax.jit(jax.value_and_grad(loss))(arrays))
    assert_close(value, EXPECTED["text.loss"], 1e-4)
    known = {name.removeprefix("text.grad."): x for name, x in EXPECTED.items() if name.startswith("text.grad.")}
    places = [place for place in placements(blueprint) if place.released in known]
    assert {place.released for place in places} == set(known)
    for place in places:
        expected = place.form.arrange(known[place.released].reshape(-1, place.form.columns))
        assert relative_error(gradients[place.ours][place.where], expected) < 2e-3, place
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


def test_tokens_outside_the_vocabulary_are_refused(loaded):
    with pytest.raises(ValueError, match=r"\[0, 96\)"):
        loaded(np.array([[1, 96]]))
