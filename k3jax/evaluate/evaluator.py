"""An evaluation from start to end: open the data, place each length, read the weights, measure, and save."""

import dataclasses
import sys
from contextlib import closing

import jax
from msgspec import structs

from k3jax.config import ModelConfig
from k3jax.config.timeline import Timeline
from k3jax.data.held_out import HeldOut
from k3jax.data.lines import Line
from k3jax.data.pipeline import Pipeline
from k3jax.errors import UserError
from k3jax.evaluate.live import read_newest, save
from k3jax.evaluate.placing import place_lengths
from k3jax.evaluate.request import Request
from k3jax.evaluate.subject import Subject
from k3jax.evaluation.layers import describe_layers
from k3jax.evaluation.results import Evaluation
from k3jax.evaluation.saved import merge
from k3jax.evaluation.scorer import Scorer
from k3jax.evaluation.tasks import task_accuracy
from k3jax.evaluation.text import loss_by_position, loss_by_source
from k3jax.evidence.course import Course
from k3jax.evidence.setter import TooShortError
from k3jax.parallel.hosts import check_same_on_all_hosts, is_leader, on_all_hosts, on_leader, wait_for_hosts
from k3jax.training.fitting import Loaded, load_data
from k3jax.weight_sources import find_weights

EACH_HOST_S_OWN = ("data", "tokenizer")  # their fingerprints are compared instead


def run_evaluation(name: str, request: Request) -> Evaluation:
    check_same_on_all_hosts({f"--{key}": value for key, value in vars(request).items() if key not in EACH_HOST_S_OWN})
    subject = Subject.of(on_leader(lambda: find_weights(name)), request)
    on_all_hosts(subject.check_data)
    config, pipeline, fingerprint = _load_data(subject)
    exam, courses, parts = _Exam(subject, pipeline), list(pipeline.courses.values()), []
    rows = [exam.rows(stage.seq_len, course) for stage, course in pipeline.courses.items()]
    placements, programs = place_lengths(config, rows)
    with closing(programs):
        step, arrays = read_newest(name, subject.source, programs.setup(placements[0]).abstract_state.arrays)
        for placement, course in zip(placements, courses, strict=True):
            _say(f"Evaluating rows of {placement.seq_len:,} tokens on {placement.degrees}.")
            for key, sharding in programs.setup(placement).shardings.arrays.items():  # never two copies of all
                arrays[key] = jax.block_until_ready(jax.device_put(arrays[key], sharding))
            wait_for_hosts()
            parts.append(exam.measure(programs.scorer(placement, arrays), course, config.model))
    if step is None:
        return merge(parts)
    trained_length = max(Timeline(subject.config).lengths_until(step))
    found = structs.replace(merge(parts), step=step, stage=subject.stage.name, trained_length=trained_length)
    if request.save and (difference := subject.difference_from_run(fingerprint)):
        _say(f"Not saved in the run: {difference}.")
    elif request.save:
        on_leader(lambda: save(found, subject.source))
    return found


class _Exam:
    """What is measured at each length."""

    def __init__(self, subject: Subject, pipeline: Pipeline) -> None:
        self._request, self._defaults, texts = subject.request, subject.config.evaluation, pipeline.texts
        if self._request.all_text:
            texts = {name: t._replace(held_out=[*map(Line.of, pipeline.sources[name])]) for name, t in texts.items()}
        self._held_out = HeldOut(subject.config, texts, pipeline.tokenizer)
        self._tokens = self._request.text_tokens or self._defaults.text_tokens
        self._sample = self._held_out.windows(self._tokens)

    def rows(self, length: int, course: Course) -> int:
        """Of one measurement, for the choice of a mesh."""
        if "evidence" in self._request.parts:
            return course.evaluation_rows(self._questions(course)) // len(course.tasks)
        return self._sample.rows(length)

    def measure(self, scorer: Scorer, course: Course, model: ModelConfig) -> Evaluation:
        parts, length, found = self._request.parts, scorer.layout.seq_len, Evaluation()
        if "text" in parts:
            text, activity = loss_by_source(scorer, self._sample)
            found = Evaluation(text=text, probes=describe_layers(activity, model, length))
        if "positions" in parts:
            found.positions.extend(loss_by_position(scorer, self._held_out.whole_rows(self._tokens, length)))
        for task in course.tasks if "evidence" in parts else ():
            found.evidence.append(task_accuracy(scorer, self._held_out, course, task, self._questions(course)))
        return found

    def _questions(self, course: Course) -> int:
        """Of all tasks together."""
        return self._request.questions * len(course.tasks) if self._request.questions else self._defaults.questions


def _load_data(subject: Subject) -> Loaded:
    try:
        return load_data(subject.as_stages(), subject.source.run, _say)
    except TooShortError as error:
        if subject.request.lengths or len(subject.lengths) == 1:
            raise UserError(f"the task {error.task}: {error.need}; raise --lengths, or lower --facts") from None
        _say(f"Rows of {error.length:,} tokens are left out: they are too short for the task {error.task}.")
        return _load_data(dataclasses.replace(subject, lengths=tuple(n for n in subject.lengths if n != error.length)))


def _say(message: str) -> None:
    if is_leader():
        print(message, file=sys.stderr, flush=True)
