"""The state that a job starts from: a checkpoint of its own, weights from elsewhere, or new ones."""

import operator
from collections.abc import Iterable, Sequence

import jax

from k3jax.config import Compute, Config
from k3jax.errors import warn
from k3jax.hf.layout import placements
from k3jax.hf.reading import Release
from k3jax.model.blueprint import MTP, VISION, Arrays, Blueprint, check_shapes
from k3jax.parallel.hosts import is_leader
from k3jax.pretrained import read_weights, stored_blueprint
from k3jax.training import checkpoints
from k3jax.training.hardware import compiler_options
from k3jax.training.job import Job
from k3jax.training.progress import say
from k3jax.training.state import Setup, TrainState
from k3jax.weight_sources import WeightSource, find_weights

# What either the run or its first weights may lack, by how its variables' names begin.
OPTIONAL_PARTS = {VISION: "vision tower", MTP: "multi-token prediction"}
# These change what the weights compute, but none of their shapes.
SHAPELESS_SETTINGS = ("residual_block", "experts_per_token", "vision.heads")


def find_first_weights(name: str) -> WeightSource:
    """Raises now what reading them would, as far as their files' headers show it."""
    source = find_weights(name)
    if not source.run:
        Release(source.folder, stored_blueprint(source))
    return source


def check_weights(source: WeightSource, config: Config) -> None:
    """Refuses a missing, extra or reshaped weight."""
    stored, own = stored_blueprint(source), Blueprint(config.model, Compute(), config.mtp_weight)
    unshared = tuple(_parts(stored.variables) ^ _parts(own.variables))

    def shapes(blueprint: Blueprint) -> dict[str, tuple[int, ...]]:
        """Under the names that the source has for them."""
        if source.run:
            return {name: v.shape for name, v in blueprint.variables.items() if not name.startswith(unshared)}
        return {p.released: p.form.released for p in placements(blueprint) if not p.ours.startswith(unshared)}

    check_shapes(shapes(stored), shapes(own), source.folder)


def first_state(job: Job, steps: Sequence[int], source: WeightSource | None) -> tuple[int, TrainState]:
    """From the first of these checkpoints that is sound, or from the run's start if there are none. With its step."""

    def setup_at(step: int) -> Setup:
        return job.programs.setup(job.placement(job.timeline.phase_at(step)))

    def restore(step: int) -> TrainState:
        abstract = setup_at(step).abstract_state
        return checkpoints.from_items(checkpoints.load(job.workdir, step, checkpoints.to_items(abstract)), abstract)

    if steps:
        return checkpoints.first_sound(steps, restore)
    setup = setup_at(job.timeline.start)
    if source is None:
        return job.timeline.start, setup.initialize(job.config.seed)
    return job.timeline.start, setup.adopt(first_weights(setup, source, job.config.seed))


def first_weights(setup: Setup, source: WeightSource, seed: int) -> Arrays:
    """A part that the source lacks starts as it would in a new run."""
    stored, abstract = stored_blueprint(source).variables, checkpoints.to_items(setup.abstract_state)["model"]
    for part in sorted(_parts(stored) - _parts(abstract)):
        say(f"This run has no {OPTIONAL_PARTS[part]}, so that of {source.folder} is left out.")
    for part in sorted(_parts(abstract) - _parts(stored)):
        say(f"{source.folder} has no {OPTIONAL_PARTS[part]}, so this run's starts afresh.")
    models = source.model, setup.blueprint.config
    for name in SHAPELESS_SETTINGS:
        if name.startswith(VISION) and not all(model.vision for model in models):
            continue
        theirs, ours = map(operator.attrgetter(name), models)
        if theirs != ours and is_leader():
            warn(f"model.{name} is {theirs} in {source.folder} and {ours} here, so its weights compute something else")

    arrays = read_weights(source, {name: like for name, like in abstract.items() if name in stored})
    if fresh := {name: like.sharding for name, like in abstract.items() if name not in stored}:

        def create(key: jax.Array) -> Arrays:
            return {name: array for name, array in setup.blueprint.initialize(key).items() if name in fresh}

        arrays |= jax.jit(create, out_shardings=fresh, compiler_options=compiler_options())(jax.random.key(seed))
    return arrays


def _parts(names: Iterable[str]) -> set[str]:
    return {part for name in names for part in OPTIONAL_PARTS if name.startswith(part)}
