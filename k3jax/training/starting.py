"""The state that a job starts from: a checkpoint of its own, another run's weights, or new ones."""

from collections.abc import Sequence

from k3jax.config import Config
from k3jax.training import checkpoints
from k3jax.training.job import Job
from k3jax.training.state import Setup, TrainState
from k3jax.training.workdir import find_saved


def first_state(job: Job, steps: Sequence[int]) -> tuple[int, TrainState]:
    """From the first of these checkpoints that is sound, or from the run's start if there are none. With its step."""

    def setup_at(step: int) -> Setup:
        return job.programs.setup(job.placement(job.timeline.phase_at(step)))

    def restore(step: int) -> TrainState:
        abstract = setup_at(step).abstract_state
        return checkpoints.from_items(checkpoints.load(job.workdir, step, checkpoints.to_items(abstract)), abstract)

    if steps:
        return checkpoints.first_sound(steps, restore)
    start, source = job.timeline.start, job.config.start.weights
    setup = setup_at(start)
    if source is None:
        return start, setup.initialize(job.config.seed)
    return start, setup.adopt(checkpoints.load_weights(source, checkpoints.to_items(setup.abstract_state)["model"]))


def check_weights(config: Config) -> None:
    """Raises now what reading `start.weights` would, as far as that shows without reading any values."""
    if config.start.weights:
        find_saved(config.start.weights)
