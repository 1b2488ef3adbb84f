"""The panels of the evidence tasks. Each length is shown as the newest evaluation of it found it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.colors import to_hex

from k3jax.evaluation.results import DepthAccuracy, TaskAccuracy
from k3jax.reporting.drawing import FAINT, LOOKS, as_svg, length_name, new_axes
from k3jax.reporting.history import History
from k3jax.reporting.layers import NOT_EVALUATED
from k3jax.reporting.panel import Cell, Panel, Table, View


class AtLength(NamedTuple):
    length: int
    step: int
    is_beyond_training: bool
    tasks: list[TaskAccuracy]


class Pooled(NamedTuple):
    accuracy: float
    chance: float
    questions: int
    interval: tuple[float, float] | None  # only a single task has one


def accuracy_map(histories: Sequence[History]) -> Panel:
    how = (
        "The percentage of evidence questions answered, by the row's length and the depth of their earliest evidence, "
        "from 0 (the row's start) to 100. White is chance, and dark blue all correct."
    )
    views, runs = [], list(map(_newest_by_length, histories))
    if any(found.is_beyond_training for lengths in runs for found in lengths):
        how += " Lengths with * are past those trained on."
    for run, lengths in enumerate(runs):
        names = sorted({task.task for found in lengths for task in found.tasks})
        if not names:
            views.append(View(run, note=NOT_EVALUATED))
            continue
        by_task = [_map(lengths, [name], caption=name) for name in names if len(names) > 1]
        note = f"All {len(names)} tasks together." if by_task else f"The task is {names[0]}."
        if len({found.step for found in lengths}) == 1:
            note = f"Step {lengths[0].step:,}. {note}"
        views.append(View(run, table=_map(lengths, names), note=note, more=by_task))
    return Panel("Accuracy by length and depth", how, views)


def accuracy_by_length(histories: Sequence[History]) -> Panel:
    title = "Evidence accuracy by length"
    how = (
        "A line joins the lengths measured on a run's newest weights; hollow markers are from earlier steps. "
        "A single task has its 95% intervals. Grey dashes are chance."
    )
    if not any(runs := list(map(_newest_by_length, histories))):
        return Panel(title, how, [View(note=NOT_EVALUATED)])
    axes = new_axes("length of the row, in tokens", "accuracy")
    for lengths, look in zip(runs, LOOKS, strict=False):
        pooled, newest = [_pool(found.tasks) for found in lengths], max((found.step for found in lengths), default=0)
        x, y = np.array([found.length for found in lengths]), np.array([pool.accuracy for pool in pooled])
        is_new = np.array([found.step == newest for found in lengths], bool)
        axes.plot(x, [pool.chance for pool in pooled], "_--", color=FAINT, linewidth=0.8)
        low, high = np.reshape([pool.interval or (np.nan, np.nan) for pool in pooled], (-1, 2)).T
        axes.vlines(x, low, high, look.colour, linewidth=0.8)
        axes.plot(x[is_new], y[is_new], **look.line())
        axes.plot(x[~is_new], y[~is_new], **look.hollow())
    ticks = sorted({found.length for lengths in runs for found in lengths})
    axes.set(xscale="log", ylim=(0, 1.04))
    axes.set_xticks(ticks[:: -(-len(ticks) // 7)])
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(length_name)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(axis="y")
    return Panel(title, how, [View(chart=as_svg(axes.figure))])


def _newest_by_length(history: History) -> list[AtLength]:
    found: dict[int, AtLength] = {}
    for evaluation in history.evaluations:
        for length in {task.length for task in evaluation.evidence}:
            tasks = [task for task in evaluation.evidence if task.length == length]
            is_beyond_training = length > (evaluation.trained_length or length)
            found[length] = AtLength(length, evaluation.step or 0, is_beyond_training, tasks)
    return [found[length] for length in sorted(found)]


def _map(lengths: Sequence[AtLength], names: Sequence[str], caption: str = "") -> Table:
    parts = sorted({(part.start, part.stop) for found in lengths for task in found.tasks for part in task.depths})
    rows, steps_differ = [], len({found.step for found in lengths}) > 1
    for found in lengths:
        if tasks := [task for task in found.tasks if task.task in names]:
            depths = ([part for task in tasks for part in task.depths if part.start == start] for start, _ in parts)
            details = [f"step {found.step:,}"] * steps_differ
            details += [f"{len(tasks)} of {len(names)} tasks"] * (len(tasks) < len(names))
            name = Cell(length_name(found.length) + "*" * found.is_beyond_training, "\n".join(details))
            rows.append([name, *map(_cell, depths), _cell(tasks), Cell(f"{100 * _pool(tasks).chance:.0f}")])
    spans = [f"{100 * start:.0f}\N{EN DASH}{100 * stop:.0f}" for start, stop in parts]
    return Table(["length", *spans, "all", "chance"], rows, caption)


def _cell(measured: Sequence[TaskAccuracy | DepthAccuracy]) -> Cell:
    if not measured:
        return Cell("\N{EN DASH}", hint="no question")
    accuracy, chance, questions, interval = _pool(measured)
    gain = max(accuracy - chance, 0) / (1 - chance) if chance < 1 else 0.0
    within = f", 95% interval {interval[0]:.1%} to {interval[1]:.1%}" if interval else ""
    hint = f"{accuracy:.1%} of {questions:,} questions{within}; chance {chance:.1%}"
    return Cell(f"{100 * accuracy:.0f}", hint=hint, colour=to_hex(colormaps["Blues"](0.9 * gain)), is_dark=gain > 0.7)


def _pool(measured: Sequence[TaskAccuracy | DepthAccuracy]) -> Pooled:
    """Every question counts the same."""
    questions, low, high = [part.questions for part in measured], measured[0].accuracy.low, measured[0].accuracy.high
    accuracy, chance = np.average([(part.accuracy.value, part.chance) for part in measured], 0, questions).tolist()
    interval = None if measured[1:] or low is None or high is None else (low, high)
    return Pooled(accuracy, chance, sum(questions), interval)
