"""Work directories of any size with made-up numbers, as the report reads them."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from k3jax.config import PRESETS, Config
from k3jax.config.loading import read_config_file, resolve
from k3jax.config.timeline import Phase, Timeline
from k3jax.evaluation import results
from k3jax.evaluation.saved import as_file
from k3jax.storage import Folder
from k3jax.training.workdir import Run, write_newest, write_run


def make_run(
    path: Path,
    file: str = "quickstart.py",
    preset: str = "nano",
    settings: Mapping[str, Any] | None = None,
    until: int | None = None,
    tasks: Sequence[str] = ("recall",),
    sources: Sequence[str] = (),
    change: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Config:
    """The logged steps up to `until`, whose rows `change` may edit, and each stage's evaluation."""
    config = dataclasses.replace(read_config_file(file), workdir=str(path), preset=preset)
    config = resolve(config, PRESETS[preset], settings or {})
    workdir, timeline, rng = Folder(path), Timeline(config), np.random.default_rng(config.seed)
    write_run(workdir, Run(config, "fingerprint"))
    layers = config.model.layers - 1 + (config.mtp_weight > 0)
    drawn = rng.uniform(0.05, 0.3, (97, layers)).astype(np.float32) * rng.uniform(1, 2, layers)
    overloads = [msgspec.Raw(json.dumps(row)) for row in drawn.tolist()]
    with (path / "metrics.jsonl").open("wb") as stream:
        for phase, steps in timeline.between(0, timeline.steps if until is None else until).items():
            for step in [step for step in steps if step % config.logging.every_steps == 0 or step == steps[-1]]:
                place = {"step": step, "stage": phase.stage.name, "seq_len": phase.stage.seq_len}
                place["tokens"], noise = phase.tokens_after(step), 1 + 0.02 * rng.normal()
                row = place | {
                    "loss": (1.2 + 5 * step**-0.3) * noise,
                    "lr": 2e-4,
                    "grad_norm": 0.5 * noise,
                    "max_logit": 9.0,
                }
                row |= {"max_violation": 0.6 * noise, "overload_by_layer": overloads[step % 97]}
                row |= {
                    "tokens_per_s": 4e7 * phase.stage.seq_len**-0.3 * noise,
                    "flops_per_s": 3e17,
                    "mfu": 0.3 * noise,
                }
                stream.write(msgspec.json.encode(change(row) if change else row) + b"\n")
            if phase.ends_with(steps):
                scores = {"val_loss": 1.25 + 5 * step**-0.3, "evidence_accuracy": 0.75, "evidence_chance": 0.125}
                stream.write(msgspec.json.encode(place | scores) + b"\n")
                workdir.write(*as_file(evaluation(config, phase, [phase.stage.seq_len], tasks, sources)))
                write_newest(workdir, step)
    return config


def evaluation(
    config: Config,
    phase: Phase,
    lengths: Sequence[int],
    tasks: Sequence[str] = ("recall",),
    sources: Sequence[str] = (),
) -> results.Evaluation:
    """The nth task has 100n questions a depth, and a share of (depth + 1) / 5 / n right, for depths from 0 to 4."""
    model, rng = config.model, np.random.default_rng(config.seed)

    def about(value: float) -> results.Measured:
        return results.Measured(value, value * 0.95, min(value * 1.05, max(value, 1)))

    def accuracy(n: int, task: str, length: int) -> results.TaskAccuracy:
        depths = [results.DepthAccuracy(d / 5, (d + 1) / 5, about((d + 1) / 5 / n), 0.1, 100 * n) for d in range(5)]
        return results.TaskAccuracy(task, length, about(0.6 / n), 0.1, None, 500 * n, 50, depths)

    def mix(layer: int, sublayer: str) -> results.MixWeights:
        weights = rng.dirichlet(np.ones(2 + min(layer, model.layers - 1) // model.residual_block)).tolist()
        return results.MixWeights(
            None if sublayer == "final" else layer, sublayer, weights[0], weights[1:-1], weights[-1]
        )

    mixes = [mix(n, part) for n in range(model.layers) for part in ("attention", "mlp")] + [mix(model.layers, "final")]
    probes = results.Probes(
        lengths[0],
        65536,
        [results.ExpertLoad(n, rng.lognormal(0, 0.4, model.experts).tolist()) for n in range(1, model.layers)],
        [
            results.Horizons(n, np.sort(rng.lognormal(4, 2, 5) + 1).tolist())
            for n in range(model.layers)
            if n not in model.mla_layers
        ],
        mixes if model.residuals == "attention" else [],
    )
    ends = [2**n for n in range(lengths[-1].bit_length())] if lengths[1:] else []
    return results.Evaluation(
        step=phase.last_step,
        stage=phase.stage.name,
        trained_length=phase.stage.seq_len,
        text=[results.TextLoss(lengths[0], name, about(1.7), about(2.4), 999, 999, 9) for name in (None, *sources)],
        positions=[results.PositionLoss(lengths[-1], end // 2 + 1, end, about(1.5 + end**-0.5), 9, 9) for end in ends],
        evidence=[accuracy(n, task, length) for n, task in enumerate(tasks, 1) for length in lengths],
        probes=probes,
    )
