"""A run made ready and checked, before anything is allocated or written."""

from collections.abc import Iterable
from dataclasses import dataclass

from k3jax.config import Config
from k3jax.config.timeline import Phase, Timeline
from k3jax.data.batch import Batch
from k3jax.data.pipeline import Pipeline
from k3jax.model.blueprint import Blueprint, with_dtype
from k3jax.parallel.placement import Placement
from k3jax.planning.planner import Choice
from k3jax.storage import Folder
from k3jax.training.fitting import load_data
from k3jax.training.kernels import check_kernels
from k3jax.training.placing import for_evaluation, place_stages
from k3jax.training.programs import Programs


@dataclass(frozen=True)
class Job:
    config: Config
    workdir: Folder
    timeline: Timeline
    pipeline: Pipeline
    blueprint: Blueprint
    choices: dict[Phase, Choice]
    programs: Programs

    def placement(self, phase: Phase) -> Placement:
        return self.choices[phase].estimate.placement

    def evaluation_placement(self, phase: Phase) -> Placement:
        return for_evaluation(self.config, phase, self.placement(phase))

    def training_batches(self, phase: Phase, steps: range) -> Iterable[Batch]:
        """On the devices."""
        placement = self.placement(phase)
        batches = self.pipeline.training_batches(phase, steps, self.programs.layout(placement))
        return (self.programs.place(placement, batch) for batch in batches)

    def step_flops(self, phase: Phase) -> int:
        return phase.batch_tokens * self.blueprint.flops_per_token(phase.stage.seq_len)

    def work(self, phase: Phase, steps: range) -> float:
        """The estimated seconds of these steps, and of the evaluation if they end the phase."""
        evaluation = self.pipeline.evaluation_tokens(phase.stage) / phase.batch_tokens / 3
        return (len(steps) + evaluation * phase.ends_with(steps)) * self.choices[phase].estimate.seconds


def prepare_job(config: Config, pipeline: Pipeline | None = None, done: int = 0) -> Job:
    """Raises UserError for whatever would stop any stage after step `done`. A pipeline comes with its fitted config."""
    if not pipeline:
        config, pipeline, _ = load_data(config)
    timeline = Timeline(config)
    blueprint = Blueprint(config.model, check_kernels(config.model, with_dtype(config.compute)), config.mtp_weight)
    choices, programs = place_stages(config, blueprint, timeline, done)
    return Job(config, Folder(config.workdir), timeline, pipeline, blueprint, choices, programs)
