"""A run made ready and checked, before anything is allocated or written."""

from collections.abc import Iterable
from dataclasses import dataclass

from k3jax.config import PRESETS, Config
from k3jax.config.timeline import Phase, Timeline
from k3jax.data.batch import Batch
from k3jax.data.corpus import Corpus, make_corpus
from k3jax.data.files import read_documents
from k3jax.data.pipeline import Pipeline
from k3jax.errors import UserError
from k3jax.evidence.course import Course
from k3jax.model.blueprint import Blueprint, with_dtype
from k3jax.parallel.placement import Placement
from k3jax.planning.planner import Choice
from k3jax.storage import Folder
from k3jax.tokenizers import Bytes
from k3jax.training.kernels import check_kernels
from k3jax.training.placing import for_evaluation, place_stages
from k3jax.training.programs import Programs
from k3jax.training.workdir import OWN_FILES

MAX_BATCH_TOKENS = 2**31 - 1  # routing counts are 32-bit


@dataclass(frozen=True)
class Job:
    config: Config
    workdir: Folder
    timeline: Timeline
    corpus: Corpus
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


def prepare_job(config: Config, corpus: Corpus | None = None, done: int = 0) -> Job:
    """Raises UserError for whatever would stop any stage after step `done`."""
    corpus, timeline = corpus or read_corpus(config), Timeline(config)
    blueprint = Blueprint(config.model, check_kernels(config.model, with_dtype(config.compute)), config.mtp_weight)
    choices, programs = place_stages(config, blueprint, timeline, done)
    pipeline = Pipeline(config, timeline, corpus)
    return Job(config, Folder(config.workdir), timeline, corpus, pipeline, blueprint, choices, programs)


def read_corpus(config: Config) -> Corpus:
    """After the checks of the data's settings, which take no time."""
    if not config.data.paths and config.preset and PRESETS[config.preset].needs_data:
        raise UserError(
            f"the {config.preset} preset is too large for the built-in corpus; pass --data=PATH, or --model=small"
        )
    if config.model.vocab_size < Bytes().vocab_size:
        raise UserError(
            f"model.vocab_size is below the tokenizer's {Bytes().vocab_size} (got {config.model.vocab_size})"
        )
    for phase in Timeline(config).phases:
        Course(phase.stage, Bytes(), config.seed)
        if phase.batch_tokens > MAX_BATCH_TOKENS:
            raise UserError(
                f"stage {phase.stage.name} has {phase.batch_tokens} tokens a step; the limit is {MAX_BATCH_TOKENS}"
            )

    own_files = [Folder(config.workdir) / name.removesuffix("/") for name in OWN_FILES]
    return make_corpus(read_documents(config.data.paths, skip=own_files), config.data.held_out or 0.05)
