"""The switches that take a part out of the recipe, and the studies' own tools."""

import collections
import math
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny_run
from helpers import assert_close, random_arrays
from running import TEXT, checkpoint, metrics, train

import k3jax
from benchmarks.ablations import studies
from benchmarks.ablations.runs import Arm, Lab
from benchmarks.ablations.trigram import DISCOUNT, trigram_loss
from k3jax.config import Compute, Optimizer
from k3jax.config.timeline import Timeline
from k3jax.convert import convert
from k3jax.errors import UserError
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.mesh import Degrees, make_mesh
from k3jax.train import parse_command
from k3jax.training.fitting import load_data
from k3jax.training.state import Setup

TINY_RUN = Path(tiny_run.__file__)


def load(tmp_path, *flags):
    (tmp_path / "text.txt").write_text(TEXT)
    return load_data(parse_command([f"--config={TINY_RUN}", f"--data={tmp_path / 'text.txt'}", *flags])[0])[:2]


def test_a_run_with_every_switch_says_so_and_is_served_but_not_exported(home, tmp_path):
    switches = "model.residuals=plain", "optimizer.by_head=False", "optimizer.balancing=sign", "evidence_rows=False"
    output = train(home, tmp_path / "run", "--optimizer.sign_step=0.25", *(f"--{x}" for x in switches)).stdout
    assert ", ".join(switches) in output
    weights = checkpoint(tmp_path / "run")["model"]
    assert not [name for name in weights if "mix" in name]
    steps = weights["stacks.1.ffn.bias"] / 0.25
    assert (steps == steps.round()).all()
    assert 1 <= abs(steps).max() <= 12
    assert all(row["evidence_questions"] >= 8 for row in metrics(tmp_path / "run") if "val_loss" in row)

    prompt, model = list(b"plain"), k3jax.load(tmp_path / "run")
    (tokens,) = k3jax.generate(tmp_path / "run", ["plain"], max_tokens=4, temperature=0).tokens
    assert list(tokens) == model([prompt + list(tokens)])[0, len(prompt) - 1 : -1, :256].argmax(axis=1).tolist()
    with pytest.raises(UserError, match=r"has model\.residuals=plain, which the released layout cannot describe"):
        convert([str(tmp_path / "run"), str(tmp_path / "exported")])
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("wanted", [True, False])
def test_without_evidence_rows_no_stage_has_a_symbol(tmp_path, wanted):
    config, pipeline = load(tmp_path, f"--evidence_rows={wanted}")
    for phase in Timeline(config).phases:
        rows = [pipeline.training_row(phase, row).tokens for row in range(phase.steps * phase.rows)]
        assert np.isin(rows, pipeline.tokenizer.reserved).any() == wanted


def test_whole_matrix_muon_on_a_mesh_equals_one_device():
    def direction(degrees):
        blueprint, mesh = Blueprint(tiny_run.TINY, Compute()), make_mesh(degrees, jax.devices()[: degrees.devices])
        setup = Setup(blueprint, Optimizer(peak_lr=1, by_head=False), mesh, "none")
        weights = {name: x for name, x in random_arrays(blueprint).items() if name in blueprint.weights}
        weights = jax.device_put(weights, setup.shardings.weights)
        return jax.device_get(jax.jit(lambda x: setup.optimizer.update(x, setup.optimizer.init(x), x)[0])(weights))

    assert_close(direction(Degrees(replica=2, fsdp=4)), direction(Degrees()), 1e-4)


def test_the_trigram_table_equals_a_loop(tmp_path):
    _, pipeline = load(tmp_path)
    end, size = pipeline.tokenizer.end_of_document, pipeline.tokenizer.vocab_size

    def trigrams(tokens):
        return [(tokens[at - 2], tokens[at - 1], tokens[at]) for at in range(1, len(tokens)) if tokens[at - 1] != end]

    tables = {3: collections.Counter()}
    for shelf in pipeline.shelves:
        tables[3].update(trigrams(shelf.line.read(0, shelf.line.tokens).tolist()))
    for order in (2, 1):
        tables[order] = collections.Counter(gram[1:] for gram in tables[order + 1])

    def chance(gram):
        if not gram:
            return 1 / size
        after = {other[-1]: count for other, count in tables[len(gram)].items() if other[:-1] == gram[:-1]}
        kept = max(after.get(gram[-1], 0) - DISCOUNT, 0) + DISCOUNT * len(after) * chance(gram[1:])
        return kept / sum(after.values()) if after else chance(gram[1:])

    row = pipeline.scored.row(0, pipeline.scored.tokens)
    scored = [(row.tokens[at - 1], row.tokens[at], row.targets[at]) for at in np.flatnonzero(row.weights)]
    assert sum(chance((*scored[5][:2], token)) for token in range(size)) == pytest.approx(1)
    expected = sum(-math.log(chance(gram)) * count for gram, count in collections.Counter(scored).items())
    assert trigram_loss(pipeline) == pytest.approx(expected / len(scored))


@pytest.mark.parametrize("arm", [studies.TEXT, studies.MANY_EXPERTS, *studies.CURRICULA.values()], ids=str)
def test_the_arms_of_a_study_train_on_equal_tokens(arm):
    def tokens(settings):
        flags = [f"--config={arm.config}", *(f"--{name}={value}" for name, value in settings.items())]
        return Timeline(parse_command(flags)[0]).tokens

    assert tokens(arm.settings) == pytest.approx(tokens({}), rel=0.005)


@pytest.mark.slow
def test_tuning_walks_to_the_best_value_and_trains_each_once(home, tmp_path, capsys):
    lab, arm = Lab(tmp_path, [str(home / "text.txt")], seeds=1), Arm(TINY_RUN, {"until": "short"})
    best, costs = lab.tune(arm, studies.RATE, 0.01, 2, lambda run: abs(max(row["lr"] for row in run.steps) - 0.02))
    assert (best.settings[studies.RATE], list(costs)) == (0.02, [0.005, 0.01, 0.02, 0.04])
    (run,) = lab.repeat(best)
    assert run.loss == metrics(run.workdir)[-1]["val_loss"]
    for _ in range(2):
        assert [(row.length, row.questions) for row in lab.recall(run, [16, 64], questions=8)] == [(16, 8), (64, 8)]
    commands = [line.split()[0] for line in capsys.readouterr().err.splitlines()]
    assert commands == ["k3jax.train"] * 4 + ["k3jax.evaluate"]
