"""The panels of what each layer did on held-out text, by the newest evaluation that looked."""

from collections.abc import Callable, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.colors import LogNorm

from k3jax.evaluation.results import Evaluation, Probes
from k3jax.reporting import drawing
from k3jax.reporting.drawing import FAINT, LOOKS, add_colour_bar, as_svg, new_axes
from k3jax.reporting.history import History
from k3jax.reporting.panel import Panel, View

NOT_EVALUATED = "No evaluation has measured it yet. One comes at each stage's end."
LEAST_WEIGHT = 1e-3


def expert_load(histories: Sequence[History]) -> Panel:
    how = "Each layer's experts on held-out text, busiest first. White is an even share, red more, and blue less."

    def draw(_run: int, _evaluation: Evaluation, probes: Probes) -> Markup:
        loads = -np.sort(-np.array([layer.load for layer in probes.experts]))
        axes = new_axes("experts, from the busiest", "layer", right=0.7)
        extent = 0.5, loads.shape[1] + 0.5, probes.experts[0].layer - 0.5, probes.experts[-1].layer + 0.5
        image = axes.imshow(loads.clip(1 / 4), "RdBu_r", LogNorm(1 / 4, 4), extent=extent)
        axes.locator_params(integer=True, min_n_ticks=1)
        add_colour_bar(axes, image, "load over the mean").set_ticks([0.25, 0.5, 1, 2, 4], ["≤¼", "½", "1", "2", "≥4"])
        return as_svg(axes.figure)

    return Panel("Expert load by layer", how, _views(histories, lambda probes: probes.experts, draw))


def horizons(histories: Sequence[History]) -> Panel:
    how = (
        "The tokens over which a channel's decay shrinks a memory to 1/e: each layer's median, middle half, and 5% to "
        "95%. The dashed line is the longest row trained on. Gaps are MLA layers."
    )
    shown = [evaluation for evaluation in map(_probed, histories) if evaluation and evaluation.probes]
    spans = [tokens for found in shown if found.probes for layer in found.probes.horizons for tokens in layer.tokens]
    spans += [evaluation.trained_length or 1 for evaluation in shown]

    def draw(run: int, evaluation: Evaluation, probes: Probes) -> Markup:
        axes, look = new_axes("layer", "horizon, in tokens"), LOOKS[run]
        layers, depth = [layer.layer for layer in probes.horizons], histories[run].run.config.model.layers
        lowest, low, median, high, highest = np.array([layer.tokens for layer in probes.horizons]).T
        width = min(9, 170 / depth)
        axes.vlines(layers, lowest, highest, look.colour, linewidth=min(1, width / 2), alpha=0.6)
        axes.vlines(layers, low, high, look.colour, linewidth=width, alpha=0.6)
        axes.plot(layers, median, "o", color=drawing.INK, markersize=min(4, width), markeredgewidth=0)
        if evaluation.trained_length:
            axes.axhline(evaluation.trained_length, color=FAINT, linestyle="--", linewidth=0.9)
        axes.locator_params("x", integer=True)
        axes.set(
            yscale="log", xlim=(-0.5 - depth / 50, depth - 0.5), ylim=(max(min(spans), 0.1) / 1.5, 1.5 * max(spans))
        )
        axes.grid(axis="y")
        drawing.label_logarithmic(axes.yaxis)
        return as_svg(axes.figure)

    return Panel("KDA's memory horizons", how, _views(histories, lambda probes: probes.horizons, draw))


def residual_weights(histories: Sequence[History]) -> Panel:
    how = (
        "A column is the mean mixture of the embedding and the blocks that a layer's attention, then its MLP, reads. "
        "Blocks are not normalised, so a small weight can matter."
    )

    def draw(_run: int, _evaluation: Evaluation, probes: Probes) -> Markup:
        blocks, mixes = max(len(mix.blocks) for mix in probes.mixes), len(probes.mixes)
        weights = np.array(
            [[mix.embedding, *mix.blocks, *[np.nan] * (blocks - len(mix.blocks)), mix.running] for mix in probes.mixes]
        )
        axes = new_axes("layer that reads", "block that is read", right=0.7)
        extent = -0.5, mixes / 2 - 0.5, -0.5, blocks + 1.5
        image = axes.imshow(weights.T.clip(LEAST_WEIGHT), "viridis", LogNorm(LEAST_WEIGHT, 1), extent=extent)
        named = range(1, blocks + 1, -(-blocks // 10) or 1)
        axes.set_yticks([0, *named, blocks + 1], ["emb.", *map(str, named), "open"])
        axes.locator_params("x", integer=True)
        if mixes <= 11:
            depth = mixes // 2
            axes.set_xticks([*range(depth), depth - 0.25], [*map(str, range(depth)), "head"])
            axes.vlines(np.arange(depth) + 0.5, *extent[2:], "white", linewidth=1.2)
            for (mix, source), weight in np.ma.ndenumerate(np.ma.masked_invalid(weights)):
                text = f"{weight:.{3 if weight < 0.01 else 2}f}".strip("0").rstrip(".") or "0"
                ink = "black" if weight > 0.05 else "white"
                axes.text(mix / 2 - 0.25, source, text, color=ink, ha="center", va="center", size=6.5)
        add_colour_bar(axes, image, "weight").set_ticks([LEAST_WEIGHT, 0.01, 0.1, 1], ["≤.001", ".01", ".1", "1"])
        return as_svg(axes.figure)

    views = [
        view._replace(note="This run has plain residuals.") if history.run.config.model.residuals == "plain" else view
        for history, view in zip(histories, _views(histories, lambda probes: probes.mixes, draw), strict=True)
    ]
    return Panel("Attention-residual weights", how, views)


def _probed(history: History) -> Evaluation | None:
    return next((evaluation for evaluation in reversed(history.evaluations) if evaluation.probes), None)


def _views(
    histories: Sequence[History],
    part: Callable[[Probes], Sequence[object]],
    draw: Callable[[int, Evaluation, Probes], Markup],
) -> list[View]:
    def view(run: int, evaluation: Evaluation | None) -> View:
        if not (evaluation and (probes := evaluation.probes) and part(probes)):
            return View(run, note=NOT_EVALUATED)
        note = f"Step {evaluation.step:,}, on {probes.tokens:,} tokens in rows of {probes.length:,}."
        return View(run, draw(run, evaluation, probes), note=note)

    return [view(run, _probed(history)) for run, history in enumerate(histories)]
