"""Draws the runs' curves over the tokens trained on, with the first run's stages behind them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from k3jax.config.timeline import Timeline
from k3jax.reporting.drawing import FAINT, LOOKS, SHADE, label_logarithmic, short
from k3jax.reporting.history import History
from k3jax.reporting.thinning import Thinned

LETTER_INCHES = 0.075


def draw_curves(axes: Axes, histories: Sequence[History], curves: Sequence[Thinned | None]) -> None:
    for curve, look in zip(curves, LOOKS, strict=False):
        if curve:
            alpha = 0.3 if len(curves) == 1 else 0.16
            axes.fill_between(curve.tokens, curve.low, curve.high, color=look.colour, alpha=alpha, linewidth=0.7)
            ends = np.flatnonzero(np.r_[np.diff(curve.stage), 1]).tolist()
            axes.plot(curve.tokens, curve.mean, markevery=ends, clip_on=False, **look.line())
    lay_out_tokens(axes, histories)


def lay_out_tokens(axes: Axes, histories: Sequence[History]) -> None:
    first = min(first_tokens(history.timeline) for history in histories)
    axes.set_xlim(first, max(first + 1, *(history.phase.tokens_after(history.last_step) for history in histories)))
    for phase in histories[0].timeline.phases[1::2]:
        axes.axvspan(phase.tokens_before, phase.tokens_after(phase.last_step), color=SHADE, linewidth=0, zorder=0)
    axes.xaxis.set_major_formatter(short)
    axes.grid(axis="y")


def make_logarithmic(axes: Axes) -> None:
    """Unless a value is 0, which that axis cannot show."""
    if axes.dataLim.ymin > 0:
        axes.set_yscale("log")
        label_logarithmic(axes.yaxis)


def name_stages(axes: Axes, timeline: Timeline, inches: float) -> None:
    """From the right, where stages are short. A name gives way to the next, and points back at its stage."""
    (first, last), room = axes.get_xlim(), 1.02
    for phase in reversed(timeline.phases):
        start, stop = np.clip([phase.tokens_before, phase.tokens_after(phase.last_step)], first, last)
        name = phase.stage.name if len(phase.stage.name) <= 12 else f"{phase.stage.name[:11]}…"
        middle, width = ((start + stop) / 2 - first) / (last - first), (len(name) + 1) * LETTER_INCHES / inches
        if start < stop and (place := min(middle, room - width / 2)) > -0.1:
            axes.text(place, 1.065, name, transform=axes.transAxes, ha="center")
            axes.plot([middle, place], [1, 1.045], transform=axes.transAxes, color=FAINT, linewidth=0.6, clip_on=False)
            room = place - width / 2


def first_tokens(timeline: Timeline) -> int:
    return timeline.phase_at(0).tokens_before
