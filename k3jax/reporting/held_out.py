"""The panels of the loss on held-out text."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import astuple

from k3jax.evaluation.results import Measured
from k3jax.reporting.drawing import LOOKS, as_svg, label_logarithmic, length_name, new_axes
from k3jax.reporting.history import History
from k3jax.reporting.layers import NOT_EVALUATED
from k3jax.reporting.panel import Cell, Panel, Table, View


def by_source(histories: Sequence[History]) -> Panel:
    how = "By the newest evaluation, with 95% intervals. Bits a byte can be compared between tokenizers."
    views = []
    for run, history in enumerate(histories):
        if not (evaluation := next((found for found in reversed(history.evaluations) if found.text), None)):
            views.append(View(run, note=NOT_EVALUATED))
            continue
        rows = [
            [Cell(text.source or "all"), Cell(length_name(text.length)), _cell(text.loss), _cell(text.bits_per_byte)]
            for text in evaluation.text
        ]
        table = Table(["source", "row length", "nats a token", "bits a byte"], rows)
        views.append(View(run, table=table, note=f"Step {evaluation.step:,}."))
    return Panel("Held-out loss by source", how, views)


def by_position(histories: Sequence[History]) -> Panel:
    title = "Held-out loss by position"
    how = "By how much of its document a prediction could read, with 95% intervals. It falls while more context helps."
    newest = [next((found for found in reversed(run.evaluations) if found.positions), None) for run in histories]
    if not any(newest):
        return Panel(title, how, [View(note="python -m k3jax.evaluate measures it.")])
    axes = new_axes("tokens of context", "nats a token")
    for evaluation, look in zip(newest, LOOKS, strict=False):
        if evaluation:
            longest = max(span.length for span in evaluation.positions)
            spans = [span for span in evaluation.positions if span.length == longest]
            context, loss, low, high = np.array([(span.last, *astuple(span.loss)) for span in spans], float).T
            axes.plot(context, loss, markersize=3.5, **look.line())
            axes.vlines(context, low, high, look.colour, linewidth=0.8)
    axes.set_xscale("log")
    label_logarithmic(axes.xaxis)
    axes.grid(axis="y")
    steps = ", ".join(f"{evaluation.step:,}" if evaluation else "none" for evaluation in newest)
    note = f"The runs' steps: {steps}." if histories[1:] else f"Step {steps}."
    return Panel(title, how, [View(chart=as_svg(axes.figure), note=note)])


def _cell(measured: Measured | None) -> Cell:
    if measured is None:
        return Cell("")
    return Cell(f"{measured.value:.3f}", "" if measured.low is None else f"{measured.low:.3f} to {measured.high:.3f}")
