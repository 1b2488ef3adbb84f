"""The comparisons. Each trains what it needs, and returns a table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

import curricula
from benchmarks.ablations.runs import Arm, Lab, Run, side_by_side
from benchmarks.ablations.trigram import trigram_loss
from k3jax.train import parse_command
from k3jax.training.fitting import load_data

TEXT, MANY_EXPERTS = (Arm(Path(__file__).with_name(name)) for name in ("text.py", "many_experts.py"))
QUICKSTART = Arm(Path(curricula.__file__).with_name("quickstart.py"))
CURRICULA = {
    "The curriculum": QUICKSTART,
    "Windows of at most 512": QUICKSTART.but("stages.2k.seq_len", 512).but("stages.8k.seq_len", 512),
    "No evidence rows past 512": QUICKSTART.but("stages.2k.evidence.share", 0).but("stages.8k.evidence.share", 0),
    "No evidence rows at all": QUICKSTART.but("evidence_rows", False),
}
RATE = "optimizer.peak_lr"


def loss(lab: Lab) -> str:
    """Attention residuals and per-head Muon against their alternatives, each at its best learning rate."""
    arms = {
        "The recipe": (TEXT, 0.016),
        "Plain residuals": (TEXT.but("model.residuals", "plain"), 0.016),
        "Whole-matrix Muon": (TEXT.but("optimizer.by_head", False), 0.016),
        "AdamW": (TEXT.but("optimizer.name", "adamw"), 0.004),
    }

    def measure(name: str) -> tuple[np.ndarray, str]:
        arm, tried = lab.tune(arms[name][0], RATE, arms[name][1], 2, lambda run: run.loss)
        return np.array([run.loss for run in lab.repeat(arm)]), _tried(tried, ".3f")

    results = side_by_side(measure, arms)
    rows = [
        [name, tried, _spread(losses, ".3f"), _spread(losses - results[0][0], "+z.3f") if number else ""]
        for number, (name, (losses, tried)) in enumerate(zip(arms, results, strict=True))
    ]
    return _table(["", "Loss by peak rate, seed 0", "Loss at the best", "Minus the recipe's, seed by seed"], rows)


def balancing(lab: Lab) -> str:
    """Quantile Balancing against the sign rule and against none, with 16 experts."""
    return _compare_balancing(lab, TEXT.but(RATE, 0.016), lab.seeds)


def many_experts(lab: Lab) -> str:
    """The same with 896 experts, and one seed."""
    return _compare_balancing(lab, MANY_EXPERTS, [0])


def curriculum(lab: Lab) -> str:
    """Recall by length after the quickstart's curriculum, and after as many tokens without one of its parts."""

    def measure(run: Run) -> list[float]:
        rows = *lab.recall(run, [512, 2048, 8192], questions=256), *lab.recall(run, [32768], questions=64)
        return [row.accuracy.value for row in rows]

    def describe(name: str) -> list[str]:
        runs = lab.repeat(CURRICULA[name])
        recalls = np.array(side_by_side(measure, runs)).T
        return [name, *(_spread(100 * recall, ".0f") for recall in recalls), _spread([run.loss for run in runs], ".3f")]

    pipeline = load_data(parse_command([f"--config={QUICKSTART.config}", *lab.data_flags])[0])[1]
    rows = [*side_by_side(describe, CURRICULA), ["A trigram table", "", "", "", "", f"{trigram_loss(pipeline):.3f}"]]
    return _table(["", "Recall at 512, %", "2,048", "8,192", "32,768", "Loss"], rows)


def reach(lab: Lab) -> str:
    """How far the quickstart's model, with seed 0, recalls past the 8,192 tokens that it was trained on."""
    run, questions = lab.train(QUICKSTART), {8192: 512, 16384: 256, 32768: 128, 65536: 96, 131072: 32}
    found = side_by_side(lambda length: lab.recall(run, [length], questions[length])[0], questions)
    rows = [
        [
            f"{x.length:,}",
            x.questions,
            *(f"{p:.0%}" for p in (x.accuracy.value, x.accuracy.low, x.accuracy.high, x.chance)),
        ]
        for x in found
    ]
    return _table(["Tokens", "Questions", "Recall", "95% interval, from", "to", "Chance"], rows)


def _compare_balancing(lab: Lab, quantile: Arm, seeds: Sequence[int]) -> str:
    def overloads(run: Run) -> np.ndarray:
        return np.array([row["max_violation"] for row in run.steps])

    def describe(rule: str) -> list[str]:
        arm, tried = quantile if rule == "quantile" else quantile.but("optimizer.balancing", rule), ""
        if rule == "sign":
            arm, costs = lab.tune(arm, "optimizer.sign_step", 0.01, 10**0.5, lambda run: overloads(run).mean())
            tried = _tried(costs, ".2f")
        runs = side_by_side(lambda seed: lab.train(arm, seed), seeds)
        by_step = np.array([overloads(run) for run in runs])
        parts = [_spread(part.mean(axis=1), ".2f") for part in np.split(by_step, [20, 100], axis=1)]
        return [rule, tried, *parts, _spread([run.loss for run in runs], ".3f")]

    header = ["", "Mean overload by step size, seed 0", "Overload in steps 1-20", "21-100", "Later", "Loss"]
    return _table(header, side_by_side(describe, ["quantile", "sign", "none"]))


def _spread(values: Sequence[float] | np.ndarray, style: str) -> str:
    """The mean over the seeds, and their range."""
    mean, low, high = (format(x, style) for x in (np.mean(values), np.min(values), np.max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def _tried(costs: dict[float, float], style: str) -> str:
    cells = {value: f"{value:g}: {cost:{style}}" for value, cost in costs.items()}
    return ", ".join(f"**{cell}**" if costs[value] == min(costs.values()) else cell for value, cell in cells.items())


def _table(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    return tabulate(rows, header, "github", disable_numparse=True)
