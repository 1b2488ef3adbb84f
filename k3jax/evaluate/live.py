"""Reads from a run, and adds to it, while it may be training. Neither takes its lease."""

from typing import Any

from k3jax.config.timeline import Timeline
from k3jax.errors import UserError, warn
from k3jax.evaluation.results import Evaluation
from k3jax.evaluation.saved import as_file
from k3jax.model.blueprint import Arrays
from k3jax.parallel.hosts import on_leader
from k3jax.pretrained import read_step
from k3jax.storage import Folder, brief
from k3jax.training.workdir import read_run
from k3jax.weight_sources import WeightSource, find_weights

READ_ATTEMPTS = 3


def read_newest(
    name: str, source: WeightSource, abstract: dict[str, Any], attempts: int = READ_ATTEMPTS
) -> tuple[int | None, Arrays]:
    """A run deletes old checkpoints. So they are listed anew, and the newest of the same stage is read."""
    if not source.run:
        return read_step(source, abstract)
    timeline = Timeline(source.run.config)

    def steps() -> tuple[int, ...]:
        saved = on_leader(lambda: find_weights(name)).steps
        return tuple(step for step in saved if timeline.phase_at(step) == timeline.phase_at(source.steps[0]))

    if not (listed := steps()):
        raise UserError(f"the run in {source.folder} has just gone back to an earlier stage; start again")
    try:
        return read_step(source._replace(steps=listed), abstract)
    except (UserError, OSError):
        if attempts == 1 or listed[0] in steps():
            raise
    return read_newest(name, source, abstract, attempts - 1)


def save(evaluation: Evaluation, source: WeightSource) -> None:
    """A failure must not cost the user the result, so it is only a warning."""
    workdir, known = Folder(source.folder), len(source.run.history) if source.run else 0
    try:
        now = read_run(workdir)
        if not now or any(entry["step"] < evaluation.step for entry in now.history[known:]):
            raise UserError(f"it has gone back from step {evaluation.step}")
        workdir.write(*as_file(evaluation))
    except (UserError, OSError) as error:
        warn(f"the result is not saved in the run: {brief(error)}")
