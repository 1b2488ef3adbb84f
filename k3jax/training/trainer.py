"""A stage's steps and its evaluation. After each step the hosts agree on whether to save, and whether to stop."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from k3jax.config.timeline import Phase
from k3jax.data.batch import Batch
from k3jax.errors import Diverged, Stopped
from k3jax.evaluation.saved import as_file
from k3jax.optim.schedule import learning_rate
from k3jax.parallel.hosts import highest_on_any_host, wait_for_hosts
from k3jax.planning.chips import find_chip
from k3jax.training.evaluation import as_metrics, evaluate_stage
from k3jax.training.job import Job
from k3jax.training.metrics import Row
from k3jax.training.profiler import Profiler
from k3jax.training.programs import trace_training
from k3jax.training.progress import Progress, say
from k3jax.training.state import TrainState
from k3jax.training.store import Store
from k3jax.training.supervisor import Supervisor


@dataclass
class Trainer:
    job: Job
    skipped: tuple[range, ...]
    last_step: int
    store: Store
    progress: Progress
    supervisor: Supervisor
    profiler: Profiler
    non_finite_steps: int = 0  # in a row

    def run_steps(self, phase: Phase, steps: range, state: TrainState) -> TrainState:
        job, config, placement = self.job, self.job.config, self.job.placement(phase)
        job.programs.compile(trace_training, placement).result()
        wait_for_hosts()
        self.supervisor.has_work_to_save = True
        batches = self._batches(phase, steps)
        batch, seconds = next(batches, None), job.choices[phase].estimate.seconds
        timed_steps, timed_at = 0, time.perf_counter()

        for step in steps:
            self.profiler.before(step)
            if step == steps.start:  # it also connects the devices
                self.supervisor.expect_setup(f"step {step}", seconds)
            else:
                self.supervisor.expect_step(f"step {step}", seconds)
            lr, metrics = learning_rate(config.optimizer, phase.tokens_after(step), job.timeline.tokens), None
            if batch and not self._skips(step):
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state, metrics = job.programs.train(placement, state, batch, lr)
                timed_steps += 1
                batch = next(batches, None)  # while the devices work
            measured = self._read(phase, step, metrics)

            signal, overdue = highest_on_any_host(self.supervisor.signal, self.store.save_is_overdue())
            # While steps fail, a save would only push a good checkpoint out.
            due = (overdue or step % config.checkpoint.every_steps == 0) and not self.non_finite_steps
            saves = due or signal or step == steps[-1]
            if measured and (saves or step % config.logging.every_steps == 0 or step == steps.start):
                seconds = (time.perf_counter() - timed_at) / timed_steps
                timed_steps, timed_at = 0, time.perf_counter()
                row = self._record(phase, step, measured | {"lr": lr} | self._speed(phase, seconds))
                self.progress.show_step(row, seconds_left=seconds * self._work_left(phase, step))
            if saves:
                self.supervisor.expect_setup(f"saving step {step}")
                self.store.save(step, phase.tokens_after(step), state)
            if self.profiler.ends_at(step):
                self.profiler.close()
            if signal and step < self.last_step:
                raise Stopped(step, signal)
        return state

    def evaluate(self, phase: Phase, state: TrainState) -> None:
        say(f"Evaluating stage {phase.stage.name}.")
        programs, placement = self.job.programs, self.job.evaluation_placement(phase)
        self.supervisor.expect_setup(f"compiling the evaluation of stage {phase.stage.name}")
        scorer = programs.scorer(placement, state.arrays, lambda: self._supervise_evaluation(phase))
        evaluation = evaluate_stage(self.job, phase, scorer)
        self.store.write(*as_file(evaluation))  # first, since the row says that the stage is evaluated
        self.progress.show_evaluation(self._record(phase, phase.last_step, as_metrics(evaluation)))
        self.store.sync_log()

    def _skips(self, step: int) -> bool:
        return any(step in skipped for skipped in self.skipped)

    def _batches(self, phase: Phase, steps: range) -> Iterator[Batch]:
        """None is built for a skipped step, so that a run can get past a row that cannot be built."""
        ends = {end for skipped in self.skipped for end in (skipped.start, skipped.stop) if end in steps}
        for start, stop in itertools.pairwise(sorted({steps.start, *ends, steps.stop})):
            if not self._skips(start):
                yield from self.job.training_batches(phase, range(start, stop))

    def _read(self, phase: Phase, step: int, metrics: dict[str, jax.Array] | None) -> dict[str, Any] | None:
        """Waits for the step. One that changed nothing is logged here, and gives None."""
        if metrics is None:
            self._record(phase, step, {"skipped": "on request"})
            return None
        measured = {name: np.asarray(value).tolist() for name, value in jax.device_get(metrics).items()}
        if measured.pop("finite"):
            self.non_finite_steps = 0
            return measured
        self.non_finite_steps += 1
        self._record(phase, step, {"skipped": "not finite"})
        found = f"loss {measured['loss']:g}, gradient norm {measured['grad_norm']:g}"
        say(f"Step {step} changed nothing: {found}.")
        if self.non_finite_steps >= self.job.config.limits.non_finite_steps:
            raise Diverged(
                f"training diverged: {self.non_finite_steps} steps in a row up to step {step} were not finite "
                f"({found}); use --go_back_to=STEP with --skip_steps=FIRST-LAST or a lower --optimizer.peak_lr"
            )
        return None

    def _speed(self, phase: Phase, seconds: float) -> dict[str, float]:
        """The planner's rates for a CPU or an unknown chip are guesses, so they give no MFU."""
        rate, chip = self.job.step_flops(phase) / seconds, find_chip(jax.devices()[0].device_kind)
        peak = self.job.config.logging.peak_flops or (chip.flops if chip else None)
        mfu = {"mfu": rate / (peak * jax.device_count())} if peak else {}
        return {"tokens_per_s": phase.batch_tokens / seconds, "flops_per_s": rate} | mfu

    def _supervise_evaluation(self, phase: Phase) -> None:
        """The stage is already saved, so its evaluation can be left to the next job."""
        self.supervisor.expect_setup(f"evaluating stage {phase.stage.name}", self.job.choices[phase].estimate.seconds)
        self.store.is_saving()  # raises if that save has failed
        if signal := highest_on_any_host(self.supervisor.signal)[0]:
            raise Stopped(phase.last_step, signal)

    def _record(self, phase: Phase, step: int, values: dict[str, Any]) -> Row:
        stage = phase.stage
        row = {"step": step, "stage": stage.name, "seq_len": stage.seq_len, "tokens": phase.tokens_after(step)} | values
        self.store.log(row)
        return row

    def _work_left(self, phase: Phase, step: int) -> float:
        """In steps of this phase."""
        remaining = self.job.timeline.between(step, self.last_step)
        return sum(self.job.work(*rest) for rest in remaining.items()) / self.job.choices[phase].estimate.seconds
