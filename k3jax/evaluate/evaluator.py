"""An evaluation from start to end: open the data, place each length, read the weights, measure, and save."""

import dataclasses
import sys
from contextlib import closing
from typing import Any

import jax
from msgspec import structs

from k3jax.config.timeline import Timeline
from k3jax.data.held_out import HeldOut
from k3jax.errors import UserError, warn
from k3jax.evaluate.placing import EvaluationPlanner
from k3jax.evaluate.request import Request
from k3jax.evaluate.subject import Subject
from k3jax.evaluation.layers import describe_layers
from k3jax.evaluation.results import Evaluation
from k3jax.evaluation.saved import as_file
from k3jax.evaluation.tasks import task_accuracy
from k3jax.evaluation.text import loss_by_position, loss_by_source
from k3jax.evidence.setter import TooShortError
from k3jax.model.blueprint import Arrays, Blueprint, with_dtype
from k3jax.parallel.hosts import check_same_on_all_hosts, is_leader, on_leader, wait_for_hosts
from k3jax.parallel.mesh import order_devices
from k3jax.pretrained import read_step
from k3jax.sources import WeightSource, find_weights
from k3jax.storage import Folder, brief
from k3jax.training.fitting import Loaded, load_data
from k3jax.training.hardware import present_cluster
from k3jax.training.kernels import check_kernels
from k3jax.training.programs import Programs
from k3jax.training.workdir import read_run

READ_ATTEMPTS = 3


def run_evaluation(name: str, request: Request) -> Evaluation:
    check_same_on_all_hosts({f"--{option}": value for option, value in vars(request).items()})
    subject = Subject.of(on_leader(lambda: find_weights(name)), request)
    loaded = _load_data(subject)
    evaluation = _measure(name, subject, loaded)
    if request.save and subject.source.run:
        on_leader(lambda: _save(evaluation, subject, loaded.fingerprint))
    return evaluation


def _say(message: str) -> None:
    if is_leader():
        print(message, file=sys.stderr, flush=True)


def _load_data(subject: Subject) -> Loaded:
    try:
        return load_data(subject.as_stages(), subject.source.run, _say)
    except TooShortError as error:
        if subject.request.lengths or len(subject.lengths) == 1:
            raise UserError(f"the task {error.task}: {error.need}; raise --lengths, or lower --facts") from None
        _say(f"Rows of {error.length:,} tokens are left out: they are too short for the task {error.task}.")
        return _load_data(dataclasses.replace(subject, lengths=tuple(n for n in subject.lengths if n != error.length)))


def _measure(name: str, subject: Subject, loaded: Loaded) -> Evaluation:
    request, (config, pipeline, _), defaults = subject.request, loaded, subject.config.evaluation
    texts = pipeline.texts
    if request.all_text:
        texts = {n: t._replace(held_out=[*t.held_out, *(shelf.line for shelf in t.shelves)]) for n, t in texts.items()}
    held_out, tokens = HeldOut(subject.config, texts, pipeline.tokenizer), request.text_tokens or defaults.text_tokens
    sample, courses = held_out.windows(tokens), list(pipeline.courses.values())
    tasks = courses[0].tasks if "evidence" in request.parts else ()
    questions = request.questions * len(courses[0].tasks) if request.questions else defaults.questions

    phases = [
        dataclasses.replace(
            phase, rows=course.evaluation_rows(questions) // len(tasks) if tasks else sample.rows(phase.stage.seq_len)
        )
        for phase, course in zip(Timeline(config).phases, courses, strict=True)
    ]
    blueprint = Blueprint(config.model, check_kernels(config.model, with_dtype(config.compute)))
    planner = EvaluationPlanner(config, blueprint, present_cluster())
    devices = order_devices(jax.devices(), planner.place(phases[-1]).degrees)
    with closing(Programs(blueprint, config.optimizer, devices)) as programs:
        placements = [planner.place(phase, programs) for phase in reversed(phases)][::-1]
        step, arrays = _read(name, subject.source, programs.setup(placements[0]).abstract_state.arrays)
        found = Evaluation()
        for placement, course in zip(placements, courses, strict=True):
            length = placement.seq_len
            _say(f"Evaluating rows of {length:,} tokens on {placement.degrees}.")
            for key, sharding in programs.setup(placement).shardings.arrays.items():
                arrays[key] = jax.block_until_ready(jax.device_put(arrays[key], sharding))
            scorer = programs.scorer(placement, arrays)
            wait_for_hosts()
            if "text" in request.parts:
                losses, activity = loss_by_source(scorer, sample)
                found = structs.replace(found, probes=describe_layers(activity, config.model, length))
                found.text.extend(losses)
            if "positions" in request.parts:
                found.positions.extend(loss_by_position(scorer, held_out.whole_rows(tokens, length)))
            found.evidence.extend(task_accuracy(scorer, held_out, course, task, questions) for task in tasks)
    if step is None:
        return found
    trained_length = max(Timeline(subject.config).lengths_until(step))
    return structs.replace(found, step=step, stage=subject.stage.name, trained_length=trained_length)


def _read(
    name: str, source: WeightSource, abstract: dict[str, Any], attempts: int = READ_ATTEMPTS
) -> tuple[int | None, Arrays]:
    """A live run deletes old checkpoints. So they are listed anew, and the newest of the same stage is read."""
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
    return _read(name, source, abstract, attempts - 1)


def _save(evaluation: Evaluation, subject: Subject, fingerprint: str) -> None:
    """Only what can stand beside the run's own figures. A failure must not cost the user the result."""
    request, run, step, workdir = subject.request, subject.source.run, evaluation.step, Folder(subject.source.folder)
    assert run
    assert step
    own_stage = Timeline(run.config).phase_at(step).stage.name
    if fingerprint != run.corpus_fingerprint or request.all_text:
        return _say("Not saved in the run: this is not the held-out text that it was trained with.")
    if request.facts or request.symbols or subject.stage.name != own_stage:
        return _say(f"Not saved in the run: the tasks do not have the settings of its stage {own_stage}.")
    try:
        now = read_run(workdir)
        if not now or any(entry["step"] < step for entry in now.history[len(run.history) :]):
            return _say(f"Not saved in the run: it has gone back from step {step}.")
        workdir.write(*as_file(evaluation))
    except (UserError, OSError) as error:
        warn(f"the result is not saved in the run: {brief(error)}")
