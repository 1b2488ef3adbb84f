"""The panels in their order, set into the template."""

import dataclasses
import datetime
from collections.abc import Sequence

import jinja2

from k3jax.reporting import accuracy, curves, held_out, layers
from k3jax.reporting.drawing import LOOKS, draw_key, styled
from k3jax.reporting.history import History
from k3jax.reporting.panel import Panel, View
from k3jax.reporting.summary import settings, summarise

PANELS = (
    curves.loss,
    accuracy.accuracy_map,
    accuracy.accuracy_by_length,
    layers.horizons,
    layers.residual_weights,
    layers.expert_load,
    curves.overload_by_layer,
    curves.worst_overload,
    curves.throughput,
    curves.utilisation,
    curves.held_out_loss,
    held_out.by_position,
    held_out.by_source,
    curves.learning_rate,
    curves.gradient_norm,
    curves.max_logit,
)


def render(histories: Sequence[History]) -> str:
    """From after the opening of `<html>`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("k3jax.reporting", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with styled():
        panels = [_say_once(make(histories)) for make in PANELS]
        keys = [draw_key(look) for look in LOOKS[: len(histories)]]
    differing, shared = settings(histories)
    return environment.get_template("page.html").render(
        runs=list(map(summarise, histories)),
        keys=keys,
        panels=panels,
        differing=differing,
        shared=shared,
        written=f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC",
    )


def _say_once(panel: Panel) -> Panel:
    """If no run has anything to show, and all for the same reason."""
    if any(view.chart or view.table or view.note != panel.views[0].note for view in panel.views):
        return panel
    return dataclasses.replace(panel, views=[View(note=panel.views[0].note)])
