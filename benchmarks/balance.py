"""Where a finished run's expert overload comes from, as multiples of uniform random routing's.

python -m benchmarks.balance runs/quickstart

The final model scores the last batches of each stage. Only the biases vary below, so nothing drifts.
"""

import argparse
from pathlib import Path
from typing import cast
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import k3jax
from k3jax.config.timeline import Phase
from k3jax.model import moe
from k3jax.model.decoder import Model, Rows
from k3jax.model.stacking import in_layer_order
from k3jax.optim.balancing import overload
from k3jax.optim.quantile_balancing import balance, margin_histogram
from k3jax.storage import Folder
from k3jax.training.job import Job, prepare_job
from k3jax.training.metrics import read_rows
from k3jax.training.workdir import read_run

BATCHES = 16


@jax.jit
def router_scores(model: Model, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """[layers, tokens, experts], which each router here returns in place of its counts."""
    route = moe.MoE.route

    def with_scores(layer: moe.MoE, scores: jax.Array, real: jax.Array) -> object:
        return *route(layer, scores, real)[:2], scores

    with mock.patch.object(moe.MoE, "route", with_scores):
        _, statistics = model.encode(model.embed(tokens), Rows.of(segment_ids, segment_ids > 0))
    return in_layer_order(model.config, cast(dict[str, jax.Array], statistics.routing))


def route(scores: np.ndarray, bias: np.ndarray, chosen: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch's overload in each layer, and the bias that Quantile Balancing takes from it."""
    biased = scores + bias[:, None]
    passed_over = np.sort(biased)[..., -chosen - 1, None]
    margins, real = jnp.asarray(passed_over - scores), jnp.ones(scores.shape[:2], bool)
    histogram = jax.vmap(margin_histogram)(margins, jnp.asarray(bias), real)
    loads = (biased > passed_over).sum(axis=1)
    return np.asarray(overload(loads)), np.asarray(balance(jnp.asarray(bias), histogram, chosen))


def analyse(job: Job, model: Model, phase: Phase, logged: list[float]) -> dict[str, object]:
    steps = range(phase.steps_before + 1, phase.last_step + 1)[-BATCHES:]
    batches = job.pipeline.training_batches(phase, steps, job.programs.layout(job.placement(phase)))
    joined = [[field.reshape(1, -1) for field in (batch.tokens, batch.segment_ids)] for batch in batches]
    pooled = np.concatenate([router_scores(model, *rows) for rows in joined], axis=1)
    layers, _, experts = pooled.shape
    chosen, rng = job.config.model.experts_per_token, np.random.default_rng(0)
    loads = rng.binomial(phase.batch_tokens, chosen / experts, (1000, layers * experts))
    uniform = loads.max(axis=1).mean() / loads.mean() - 1

    hindsight = np.zeros((layers, experts), np.float32)
    for _ in range(10):
        _, hindsight = route(pooled, hindsight, chosen)

    def by_step_and_layer(scores: np.ndarray, adapts: bool) -> np.ndarray:
        bias, overloads = hindsight, []
        for batch in np.split(scores, len(steps), axis=1):
            worst, following = route(batch, bias, chosen)
            bias = following if adapts else bias
            overloads.append(worst)
        return np.array(overloads[1:]) / uniform

    shuffled = by_step_and_layer(rng.permutation(pooled, axis=1), adapts=True)
    return {
        "stage": phase.stage.name,
        "rows a step": phase.rows,
        "uniform": uniform,
        "in training": np.mean(logged[len(logged) // 2 :]) / uniform,
        "one bias fitted in hindsight": by_step_and_layer(pooled, adapts=False).max(axis=1).mean(),
        "balancing, tokens shuffled, by layer": ", ".join(f"{x:.1f}" for x in shuffled.mean(axis=0)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    workdir = parser.parse_args().run
    run = read_run(Folder(workdir)) or parser.error(f"{workdir} holds no run")
    job, model = prepare_job(run.config), k3jax.load(workdir)
    rows = read_rows(Folder(workdir))
    logged = {
        phase: [row["max_violation"] for row in rows if row["stage"] == phase.stage.name and "loss" in row]
        for phase in job.timeline.phases
    }
    print(tabulate([analyse(job, model, phase, values) for phase, values in logged.items()], "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
