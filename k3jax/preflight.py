"""Mistakes in a config's data and tasks that show without JAX. Opening the data finds them too, but seconds later."""

from dataclasses import replace

from curricula import K3_STAGES
from k3jax.config import Config, Stage
from k3jax.config.evidence import Code
from k3jax.tokenizers import Bytes

INSTRUCTION_BYTES = 8  # more than any built-in text task has


def check_inputs(config: Config) -> None:
    check_paths(config)
    for stage in config.stages:
        if stage not in K3_STAGES:  # those are known to work
            _try_text_tasks(stage)


def check_paths(config: Config) -> None:
    from k3jax.corpus.inputs import local_matches  # --help needs none of these

    for pattern in config.data.all_paths:
        if "://" not in pattern:
            local_matches(pattern)


def _try_text_tasks(stage: Stage) -> None:
    """The built-in ones, which are quick. With another tokenizer, only their instruction may be shorter."""
    from k3jax.evidence.course import Course
    from k3jax.evidence.setter import WITH_PICTURES, TooShortError

    tasks = tuple(
        task
        for task in stage.evidence.tasks
        if task.weight and not isinstance(task.kind, Code) and (task.kind or task.name) not in WITH_PICTURES
    )
    try:
        if tasks:
            Course(replace(stage, evidence=replace(stage.evidence, tasks=tasks)), Bytes(), seed=0)
    except TooShortError as error:
        if error.window - error.length > INSTRUCTION_BYTES:
            raise
