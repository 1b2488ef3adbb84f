"""The panels whose axis is the tokens trained on."""

from collections.abc import Callable, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.colors import LogNorm

from k3jax.reporting.drawing import LOOKS, NARROW, WIDE, add_colour_bar, as_svg, new_axes, short
from k3jax.reporting.history import History
from k3jax.reporting.panel import Panel, View
from k3jax.reporting.thinning import POINTS, Thinned, thin
from k3jax.reporting.token_axis import draw_curves, first_tokens, lay_out_tokens, make_logarithmic, name_stages

NO_STEP = "No step has logged it yet."
TOKENS = "tokens trained on"


def loss(histories: Sequence[History]) -> Panel:
    how = (
        "The line is the mean over neighbouring logged steps, and the band their whole range, so a spike shows. "
        "Filled markers end the stages, which are named above. Hollow ones are the loss on plain held-out text; "
        "training also weights the answers of evidence rows, so the two may differ."
    )
    if len({tuple((p.stage.name, p.tokens) for p in history.timeline.phases) for history in histories}) > 1:
        how += " The shaded stages are those of the first run."
    if any(map(_failures, histories)):
        how += " Crosses along the top are steps that were not finite."
    if not any(curves := [thin(history, "loss") for history in histories]):
        return Panel("Loss", how, [View(note=NO_STEP)])
    narrow, wide = (_draw_loss(histories, curves, size) for size in (NARROW, WIDE))
    return Panel("Loss", how, [View(chart=narrow, wide_chart=wide)])


def held_out_loss(histories: Sequence[History]) -> Panel:
    title, how = "Held-out loss by stage", "On the same plain text at each stage's end, in rows of that stage's length."
    if not any(runs := list(map(_held_out, histories))):
        return Panel(title, how, [View(note="No stage has ended yet.")])
    axes = new_axes(TOKENS, "nats a token")
    for points, look in zip(runs, LOOKS, strict=False):
        axes.plot(*np.reshape(points, (-1, 2)).T, clip_on=False, **look.line())
    lay_out_tokens(axes, histories)
    return Panel(title, how, [View(chart=as_svg(axes.figure))])


def throughput(histories: Sequence[History]) -> Panel:
    how = "Of all devices together, without compilation and evaluation. Longer rows cost more attention a token."
    return Panel("Throughput", how, [_view(histories, "tokens_per_s", "tokens a second", short)])


def utilisation(histories: Sequence[History]) -> Panel:
    how = "The FLOPs of the model's forward and backward pass, without recomputation"
    known, rated = (
        [np.isfinite(history.steps[name]).any() for history in histories] for name in ("mfu", "flops_per_s")
    )
    if not any(known):
        how += ". MFU needs a device's peak, unknown for a CPU or an unlisted chip: give it as logging.peak_flops."
        view = _view(histories, "flops_per_s", "FLOPs a second", ticker.EngFormatter(sep=""))
        return Panel("FLOP rate (no MFU)", how, [view])
    how += ", as a share of the devices' peak." + " Runs whose peak is unknown are left out." * (known != rated)
    view = _view(histories, "mfu", "MFU", lambda share, _: f"{100 * share:.3g}%")
    return Panel("Model FLOPs utilisation", how, [view])


def gradient_norm(histories: Sequence[History]) -> Panel:
    how = "Of all weights together, before it is clipped to optimizer.max_grad_norm."
    return Panel("Gradient norm", how, [_view(histories, "grad_norm", "norm")])


def max_logit(histories: Sequence[History]) -> Panel:
    how = "Of any MLA head. QK-clip scales a head down once this passes optimizer.max_logit."
    return Panel("Largest attention logit", how, [_view(histories, "max_logit", "logit")])


def learning_rate(histories: Sequence[History]) -> Panel:
    how = "As applied. One schedule spans all stages, wherever the run stops."
    return Panel("Learning rate", how, [_view(histories, "lr", "rate", _name_rate)])


def worst_overload(histories: Sequence[History]) -> Panel:
    how = "The busiest expert of any layer in a step: 0 is a perfect balance, and 1 is twice the mean load."
    return Panel("Worst expert overload", how, [_view(histories, "max_violation", "load over the mean, minus 1")])


def overload_by_layer(histories: Sequence[History]) -> Panel:
    how = "Each layer's busiest expert, at its worst among neighbouring steps. A dark stripe is a layer out of balance."
    if any(history.run.config.mtp_weight for history in histories):
        how += " Multi-token prediction's layer is on top."
    curves = [thin(history, "overload_by_layer") for history in histories]
    worst = np.concatenate([[], *(curve.high.ravel() for curve in curves if curve)])
    least = max(worst.min(initial=0.1), 0.01)
    norm = LogNorm(least, worst.max(initial=3))  # the same for all runs

    def draw(history: History, curve: Thinned) -> Markup:
        axes, layers = new_axes(TOKENS, "layer", right=0.7), curve.high.shape[1]
        edges = np.r_[first_tokens(history.timeline), curve.last_tokens], np.arange(layers + 1) + 0.5
        image = axes.pcolormesh(*edges, np.maximum(curve.high.T, least), norm=norm, cmap="magma_r", rasterized=True)
        axes.xaxis.set_major_formatter(short)
        axes.locator_params("x", nbins=4)
        axes.locator_params("y", integer=True, min_n_ticks=1)
        add_colour_bar(axes, image, "load over the mean, minus 1")
        return as_svg(axes.figure)

    views = [
        View(run, draw(history, curve)) if curve else View(run, note=NO_STEP)
        for run, (history, curve) in enumerate(zip(histories, curves, strict=True))
    ]
    return Panel("Overload by layer", how, views)


def _view(histories: Sequence[History], column: str, unit: str, linear: Callable[..., str] | None = None) -> View:
    """With `linear` to name its ticks, the axis starts at 0. Otherwise it is logarithmic."""
    if not any(curves := [thin(history, column) for history in histories]):
        return View(note=NO_STEP)
    axes = new_axes(TOKENS, unit)
    draw_curves(axes, histories, curves)
    if linear:
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax or 1)
        axes.yaxis.set_major_formatter(linear)
    else:
        make_logarithmic(axes)
    return View(chart=as_svg(axes.figure))


def _draw_loss(histories: Sequence[History], curves: Sequence[Thinned | None], size: tuple[float, float]) -> Markup:
    axes = new_axes(TOKENS, "nats a token (log scale)", size, top=0.34)
    along_top = axes.get_xaxis_transform()
    for history, look in zip(histories, LOOKS, strict=False):
        axes.plot(*np.reshape(_held_out(history), (-1, 2)).T, markersize=6, zorder=4, clip_on=False, **look.hollow())
        failed = np.array(_failures(history), float)
        failed = failed[np.unique(failed // (failed.max(initial=1) / POINTS), return_index=True)[1]]
        axes.plot(failed, np.full_like(failed, 0.97), "x", color=look.colour, transform=along_top, clip_on=False)
    draw_curves(axes, histories, curves)
    make_logarithmic(axes)
    name_stages(axes, histories[0].timeline, inches=size[0] * axes.get_position().width)
    return as_svg(axes.figure)


def _name_rate(rate: float, _position: object) -> str:
    return np.format_float_scientific(rate, precision=2, trim="-", exp_digits=1) if rate else "0"


def _held_out(history: History) -> list[tuple[int, float]]:
    return [(row.tokens, row.val_loss) for row in history.stage_ends if row.val_loss is not None]


def _failures(history: History) -> list[int]:
    """The tokens at each step that was not finite."""
    return [row.tokens for row in history.skipped if row.skipped == "not finite"]
