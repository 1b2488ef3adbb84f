"""Chooses each stage's placement: the fastest by estimate of those that fit."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from k3jax.config import Config
from k3jax.config.timeline import Phase
from k3jax.errors import UserError
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.mesh import Degrees
from k3jax.parallel.placement import Placement
from k3jax.planning.candidates import Wishes, placements, why_none
from k3jax.planning.chips import GIB, MAX_DEVICES, Cluster
from k3jax.planning.estimates import Estimate, Estimator

ATTEMPTS = 4  # compilations for a stage
DOUBT = 1.25  # a formula this far over the limit may be wrong, so the compiler is asked


class Choice(NamedTuple):
    estimate: Estimate
    bytes: float  # on a device: as measured if it was, otherwise the estimate's
    refusal: str | None = None  # why it does not fit, and what would


class Planner:
    def __init__(self, config: Config, blueprint: Blueprint, cluster: Cluster) -> None:
        self.config, self.cluster = config, cluster
        self.estimate = Estimator(blueprint, cluster.chip, muon=config.optimizer.name == "muon")

    def choose(self, phase: Phase, measure: Callable[[Placement], float] | None = None) -> Choice:
        """`measure` compiles a placement for its true memory. Raises UserError if no mesh divides."""
        wishes, limit = Wishes.of(self.config, phase.stage), self.cluster.memory
        ranked = self._ranked(phase, wishes, self.cluster)
        if not ranked:
            problem = why_none(self.config, phase.stage, wishes, self.cluster)
            raise UserError(f"stage {phase.stage.name}: {problem}; {self._advice(phase, wishes, 1)}")
        smallest = min(ranked, key=lambda estimate: estimate.bytes)
        measured: dict[Placement, Choice] = {}
        error = 1.0  # of the formula, as far as is known
        for _ in range(ATTEMPTS):
            best = next((estimate for estimate in ranked if estimate.bytes * error <= limit), smallest)
            if measure is None or best.placement in measured or best.bytes * error > DOUBT * limit:
                choice = measured.get(best.placement, Choice(best, best.bytes * error))
                break
            choice = measured[best.placement] = Choice(best, measure(best.placement))
            if choice.bytes <= limit:
                break
            error = max(error, choice.bytes / best.bytes)
        if choice.bytes <= limit:
            return choice
        needs = f"needs {choice.bytes / GIB:.1f} GiB a device, and {limit / GIB:.1f} are usable"
        return choice._replace(refusal=f"stage {phase.stage.name} {needs}; {self._advice(phase, wishes, error)}")

    def best_pipeline(self, phase: Phase) -> tuple[int, Estimate] | None:
        """The fastest placement that a pipeline axis would allow, and that axis's size."""
        devices, free, found = self.cluster.devices, Wishes(), []
        for depth in (n for n in range(2, min(devices, self.config.model.layers // 2) + 1) if devices % n == 0):
            part = dataclasses.replace(self.cluster, devices=devices // depth, slices=1)
            estimates = (self.estimate.with_pipeline(p, depth) for p in placements(self.config, phase, free, part))
            found += [(depth, estimate) for estimate in estimates if estimate.bytes <= self.cluster.memory]
        return min(found, key=lambda pair: pair[1].seconds, default=None)

    def _ranked(self, phase: Phase, wishes: Wishes, cluster: Cluster) -> list[Estimate]:
        return sorted(map(self.estimate, placements(self.config, phase, wishes, cluster)), key=lambda e: e.seconds)

    def _advice(self, phase: Phase, wishes: Wishes, error: float) -> str:
        """The smallest change that would work: one setting, then all, then the number of devices."""

        def fastest(wishes: Wishes, cluster: Cluster) -> Placement | None:
            ranked = self._ranked(phase, wishes, cluster)
            return next((e.placement for e in ranked if e.bytes * error <= cluster.memory), None)

        fixed, free = list(wishes.fixed()), Wishes()
        for names in [*([name] for name in fixed), *([fixed] if len(fixed) > 1 else [])]:
            if found := fastest(dataclasses.replace(wishes, **dict.fromkeys(names)), self.cluster):
                values = found.degrees._asdict() | {"remat": found.remat, "micro_batch_tokens": found.tokens}
                settings = {name: f"{'mesh.' * (name in Degrees._fields)}{name}={values[name]}" for name in names}
                return "try " + " ".join(f"--stages.{phase.stage.name}.{setting}" for setting in settings.values())
        cluster = self.cluster
        while (cluster := cluster.doubled()).devices <= MAX_DEVICES and cluster.chip.platform != "cpu":
            if fastest(free, cluster):
                return f"it would fit on {cluster.devices} such devices, or with a smaller --model"
        return f"try a smaller --model or --stages.{phase.stage.name}.seq_len, or --until an earlier stage"
