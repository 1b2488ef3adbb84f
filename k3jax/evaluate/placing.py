"""A mesh for each length. Without gradients or an optimiser, far fewer devices will do than training needs."""

import dataclasses
from collections.abc import Sequence

import jax

from k3jax.config import Config
from k3jax.config.timeline import Phase, Timeline
from k3jax.errors import UserError
from k3jax.model.blueprint import Blueprint, with_dtype
from k3jax.parallel.mesh import order_devices
from k3jax.parallel.placement import Placement
from k3jax.planning.candidates import Wishes, meshes, why_none, with_patches
from k3jax.planning.chips import GIB, Cluster
from k3jax.planning.estimates import Estimate
from k3jax.planning.planner import Planner
from k3jax.training.hardware import present_cluster
from k3jax.training.kernels import check_kernels
from k3jax.training.placing import EVALUATION_TOKENS, needs_of
from k3jax.training.programs import Programs, trace_evaluation

FORWARD_SHARE = 0.3  # of a training step's working memory, as fitted to compiled programs


def place_lengths(config: Config, rows: Sequence[int]) -> tuple[list[Placement], Programs]:
    """For each stage, of which so many rows are scored at a time. All are compiled, the likeliest not to fit first."""
    phases = [dataclasses.replace(phase, rows=n) for phase, n in zip(Timeline(config).phases, rows, strict=True)]
    blueprint = Blueprint(config.model, check_kernels(config.model, with_dtype(config.compute)))
    planner = EvaluationPlanner(config, blueprint, present_cluster())
    programs = Programs(blueprint, config.optimizer, order_devices(jax.devices(), planner.place(phases[-1]).degrees))
    return [planner.place(phase, programs) for phase in reversed(phases)][::-1], programs


class EvaluationPlanner(Planner):
    """A phase's `rows` are those to be scored."""

    def place(self, phase: Phase, programs: Programs | None = None) -> Placement:
        """By formula alone, or with `programs` by what the compiler says too."""
        wishes, rows = Wishes.of(self.config, phase.stage), f"rows of {phase.stage.seq_len:,} tokens"
        if not any(meshes(self.config, phase.stage, wishes, self.cluster)):
            raise UserError(f"for {rows}, {why_none(self.config, phase.stage, wishes, self.cluster)}")
        choice = self.choose(phase, (lambda it: needs_of(programs.compile(trace_evaluation, it))) if programs else None)
        if choice.refusal:
            raise UserError(
                f"{rows} need {choice.bytes / GIB:.1f} GiB a device, and {self.cluster.memory / GIB:.1f} are usable; "
                "use more devices or shorter --lengths"
            )
        return choice.estimate.placement

    def _ranked(self, phase: Phase, wishes: Wishes, cluster: Cluster) -> list[Estimate]:
        """Lengths that divide a micro-batch get the same shape, and so share a program."""
        length, found = phase.stage.seq_len, []
        for degrees in meshes(self.config, phase.stage, wishes, cluster):
            for tokens in [wishes.micro_batch_tokens] if wishes.micro_batch_tokens else [EVALUATION_TOKENS, 2048]:
                placement = Placement(degrees, "layer", length, 1, max(1, tokens * degrees.context // length))
                step = self.estimate(with_patches(placement, self.config, phase.stage))
                memory = {"weights": step.memory["weights"], "working": step.memory["working"] * FORWARD_SHARE}
                batches = -(-phase.rows // (placement.rows * placement.groups))
                found.append((-tokens, dataclasses.replace(step, seconds=step.seconds * batches, memory=memory)))
        return [estimate for _, estimate in sorted(found, key=lambda pair: (pair[0], pair[1].seconds))]

    def _advice(self, phase: Phase, wishes: Wishes, error: float) -> str:
        return ""  # training's names flags that this command lacks
