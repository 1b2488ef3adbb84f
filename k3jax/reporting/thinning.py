"""Any number of logged steps, as a few hundred points that keep every extreme."""

from typing import NamedTuple

import numpy as np

from k3jax.reporting.history import History

POINTS, FEWEST_POINTS = 200, 50  # and one more for each stage
STEPS_A_POINT = 8  # between those, so that a short run's mean is smooth too


class Thinned(NamedTuple):
    """A point stands for neighbouring steps of one stage."""

    tokens: np.ndarray  # their mean
    last_tokens: np.ndarray
    stage: np.ndarray  # its number
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def thin(history: History, column: str) -> Thinned | None:
    """None if no step has a value. A column may hold a vector for each step."""
    values = history.steps[column]
    if not (present := np.isfinite(values).all(axis=tuple(range(1, values.ndim)))).any():
        return None
    values, tokens, steps = values[present], history.steps["tokens"][present], history.steps["step"][present]
    stages = np.searchsorted([phase.last_step for phase in history.timeline.phases], steps)
    points = np.clip(len(tokens) // STEPS_A_POINT, FEWEST_POINTS, POINTS)
    bins = np.floor((tokens - tokens.min()) / (np.ptp(tokens) + 1) * points)
    starts = np.flatnonzero(np.r_[True, (np.diff(bins) != 0) | (np.diff(stages) != 0)])
    sizes = np.diff(np.r_[starts, len(tokens)])
    return Thinned(
        tokens=np.add.reduceat(tokens, starts) / sizes,
        last_tokens=tokens[starts + sizes - 1],
        stage=stages[starts],
        mean=(np.add.reduceat(values, starts).T / sizes).T,
        low=np.minimum.reduceat(values, starts),
        high=np.maximum.reduceat(values, starts),
    )
