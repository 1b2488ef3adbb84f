"""Shows a row that a run trains or is evaluated on, with its evidence, questions and pictures marked."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from k3jax.config.flags import ConfigParser, whole_number
from k3jax.config.timeline import Phase, Timeline
from k3jax.errors import UserError, run_command, suggest
from k3jax.preflight import check_inputs
from k3jax.preset_choice import inherited_preset, preset_for_devices
from k3jax.storage import Folder
from k3jax.training.workdir import read_run

if TYPE_CHECKING:
    from k3jax.data.pipeline import Pipeline
    from k3jax.evidence.scatter import Sample


def show(arguments: Sequence[str]) -> None:
    parser = ConfigParser("show", __doc__, "the run's own, or else nano")
    parser.add_data_flag()
    add, whole = parser.add_argument, whole_number(0)
    add("--stage", metavar="NAME", help="by default the last that the config runs")
    add("--row", metavar="N", type=whole, default=0, help="from the stage's start; by default 0, which has evidence")
    add("--task", metavar="NAME", help="go on to the first row with this task")
    add("--evaluation", action="store_true", help="a row of held-out questions, in place of one for training")
    add("--lines", metavar="N", type=whole, default=12, help="the most in each list; 12 by default")
    add("--pictures", metavar="DIR", type=Path, help="a new folder for the row's pictures, as PNG files")
    flags = parser.read_flags(arguments)
    config = parser.read_config(flags, preset_for_devices, inherited_preset, check_inputs)
    names = [stage.name for stage in config.stages]
    name = flags.stage or config.until or names[-1]
    if flags.pictures and flags.pictures.exists() and (flags.pictures.is_file() or any(flags.pictures.iterdir())):
        raise UserError(f"--pictures should name a new or empty folder (got {flags.pictures})")
    # Slow to import, so only once the flags are right.
    from k3jax.evidence.view import describe_row, save_pictures
    from k3jax.training.fitting import load_data

    config, pipeline, _ = load_data(config, read_run(Folder(config.workdir)))
    phase = Timeline(config).phases[names.index(name)]
    number, sample = _find_row(pipeline, phase, flags)
    step = "evaluation" if flags.evaluation else f"step {phase.steps_before + number // phase.rows + 1:,}"
    print(f"Stage {name}, row {number:,} ({step}): {describe_row(sample, pipeline.tokenizer, flags.lines)}")
    if flags.pictures:
        save_pictures(sample.row, flags.pictures)
        print(f"\n{flags.pictures} has the {len(sample.row.items):,} pictures, named by their positions.")
    elif sample.row.items:
        print("\nTo see the pictures, add --pictures=DIR.")


def _find_row(pipeline: "Pipeline", phase: Phase, flags: argparse.Namespace) -> tuple[int, "Sample"]:
    from k3jax.evidence.scatter import Sample

    stage, task, rows = phase.stage, flags.task, phase.steps * phase.rows
    course = pipeline.courses[stage]
    if task not in (None, *course.tasks):
        raise UserError(f"--task names no task of stage {stage.name} (got {task!r}); {suggest(task, course.tasks)}")
    if flags.evaluation:
        turns = range(flags.row, flags.row + len(course.tasks))
        number = next(number for number in turns if task in (None, course.evaluation_task(number)))
        return number, course.held_out_sample(pipeline.held_out, number, stage.seq_len)
    for number in range(flags.row, rows if task is None or stage.evidence.share else 0):
        if task in (None, course.training_task(number)) and (text := pipeline.background(phase, number)):
            return number, course.training_sample(text, number)
        if task is None:
            return number, Sample("", pipeline.training_row(phase, number), (), (), {})
    wanted = f"none from {flags.row:,} on has the task {task}; try --evaluation" if task else "--row counts from 0"
    raise UserError(f"stage {stage.name} has {rows:,} row{'s' * (rows > 1)}, and {wanted}")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"  # leave this machine's accelerators to whoever is using them
    sys.exit(run_command(show, sys.argv[1:]))
