"""A job from start to end: check, resume, then each stage's steps and evaluation."""

import dataclasses
import functools
import re
from contextlib import ExitStack, closing

import jax

from k3jax.config import Config
from k3jax.config.checks import check_sizes
from k3jax.config.loading import flatten
from k3jax.config.timeline import Phase
from k3jax.errors import Diverged, warn
from k3jax.parallel.hosts import check_same_on_all_hosts, is_leader, on_leader, wait_for_hosts
from k3jax.storage import Folder
from k3jax.training.compile_cache import cache_compilations
from k3jax.training.describe import describe, describe_start, facts
from k3jax.training.fitting import load_data
from k3jax.training.job import Job, prepare_job
from k3jax.training.last_page import leave_report
from k3jax.training.lease import wait_until_free
from k3jax.training.metrics import is_evaluated
from k3jax.training.profiler import Profiler
from k3jax.training.programs import trace_evaluation, trace_training
from k3jax.training.progress import Progress, say
from k3jax.training.resuming import Request, check_corpus, plan_resumption
from k3jax.training.starting import check_weights, find_first_weights, first_state
from k3jax.training.store import Store
from k3jax.training.supervisor import Supervisor
from k3jax.training.trainer import Trainer
from k3jax.training.wandb_mirror import WandbMirror, check_installed
from k3jax.training.workdir import FORMAT_VERSION, read_contents

EACH_HOST_S_OWN = re.compile(r"data\.(.*paths|cache|tokenizer)")  # their fingerprints are compared instead


def train(config: Config, request: Request) -> None:
    """Continues from whatever the work directory holds, until the stage `config.until` is done."""
    try:
        has_worked = _train(config, request)
    except Diverged:
        leave_report(config)
        wait_for_hosts()  # the first to exit would take the others with it
        raise
    if has_worked:  # never after a signal: that time belongs to the save
        leave_report(config)


def _train(config: Config, request: Request) -> bool:
    with ExitStack() as stack:
        supervisor = stack.enter_context(closing(Supervisor(config.limits)))
        versions = {"jax's version": jax.__version__, "k3jax's format version": FORMAT_VERSION}
        settings = {name: value for name, value in flatten(config).items() if not EACH_HOST_S_OWN.fullmatch(name)}
        check_same_on_all_hosts(settings | vars(request) | versions)
        check_sizes(config)
        on_leader(lambda: check_installed(config.logging))

        # Until the store opens, only caches are written, so a refusal leaves the run as it was.
        workdir = Folder(config.workdir)
        free_version = on_leader(lambda: wait_until_free(workdir, say))
        contents = on_leader(lambda: read_contents(workdir))
        weights = None if contents.steps else config.start.weights
        source = None if weights is None else on_leader(lambda: find_first_weights(weights))
        config, pipeline, fingerprint = load_data(config, contents.run, functools.partial(_say_and_allow, supervisor))
        supervisor.expect_setup("starting")
        resumption = plan_resumption(contents, config, request)
        check_corpus(config.workdir, contents.run, fingerprint)
        if source:
            check_weights(source, config)
        stack.enter_context(cache_compilations(workdir))
        job = prepare_job(config, pipeline, done=max(resumption.steps, default=0))
        stack.enter_context(closing(job.programs))
        say(describe(job))

        last_step = min(job.timeline.goal, request.stop_after_steps or job.timeline.goal)
        expected = max(resumption.steps, default=job.timeline.start)
        _plan_work(job, expected, last_step)  # compiles while the checkpoint loads
        if contents.newest > expected and not resumption.goes_back and is_leader():
            warn(f"the checkpoint of step {contents.newest} is missing or incomplete; falling back to step {expected}")
        start, state = first_state(job, resumption.steps, source)
        remaining = _plan_work(job, start, last_step)
        if not remaining and start == max(contents.steps, default=start):
            say(f"Nothing to do: {workdir} is already at step {start}.")
            return False

        run = resumption.record(config, fingerprint, pipeline.tokenizer.record, start)
        run = dataclasses.replace(run, facts=facts(job))
        mirror = stack.enter_context(WandbMirror(workdir, config.logging))  # it ends after the last save
        store = stack.enter_context(closing(Store(workdir, run, job.timeline, mirror.log)))
        store.open(free_version, contents, start, pipeline.tokenizer)
        say(describe_start(config, resumption, start))
        progress = stack.enter_context(closing(Progress(start, last_step)))
        profiler = stack.enter_context(closing(Profiler(store, request.profile_steps)))
        stack.callback(supervisor.expect_setup, "the last save")
        trainer = Trainer(job, run.skipped, last_step, store, progress, supervisor, profiler)
        placement = job.placement(job.timeline.phase_at(start))
        for phase, steps in remaining.items():
            supervisor.expect_setup(f"preparing stage {phase.stage.name}")
            state, placement = job.programs.reshard(placement, job.placement(phase), state), job.placement(phase)
            if steps:
                state = trainer.run_steps(phase, steps, state)
            if phase.ends_with(steps):
                trainer.evaluate(phase, state)
    say(f"Saved step {max(start, last_step)} in {workdir}.")
    return True


def _say_and_allow(supervisor: Supervisor, preparing: str) -> None:
    say(preparing)
    supervisor.expect_setup("preparing the data", usual_seconds=24 * 3600)


def _plan_work(job: Job, start: int, last_step: int) -> dict[Phase, range]:
    """The steps left of each phase. Their programs start to compile."""
    remaining = job.timeline.between(start, last_step)
    # A stage is saved before its evaluation, so a crash may have come between the two.
    phase = job.timeline.phase_at(start)
    if phase.last_step == start and not on_leader(lambda: is_evaluated(job.workdir, start)):
        remaining = {phase: range(start + 1, start + 1)} | remaining
    for phase, steps in remaining.items():
        if steps:
            job.programs.compile(trace_training, job.placement(phase))
        if phase.ends_with(steps):
            job.programs.compile(trace_evaluation, job.evaluation_placement(phase))
    return remaining
