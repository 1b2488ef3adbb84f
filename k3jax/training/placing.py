"""Places every stage of a run on the devices at hand, and refuses the run if one that it needs cannot fit."""

import dataclasses
import itertools
import re
from concurrent.futures import Future
from typing import NamedTuple

import jax
from jax.stages import Compiled

from k3jax.config import Config
from k3jax.config.timeline import Phase, Timeline
from k3jax.errors import UserError
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.mesh import order_devices
from k3jax.parallel.placement import Placement
from k3jax.planning.candidates import Wishes, with_patches
from k3jax.planning.chips import GIB
from k3jax.planning.compiled import device_bytes
from k3jax.planning.planner import Choice, Planner
from k3jax.training.hardware import present_cluster
from k3jax.training.programs import Programs, trace_evaluation, trace_training

EVALUATION_TOKENS = 8192


class Placed(NamedTuple):
    choices: dict[Phase, Choice]
    programs: Programs


def place_stages(config: Config, blueprint: Blueprint, timeline: Timeline, done: int) -> Placed:
    """On accelerators, every program after step `done` is compiled now, so that none can fail weeks later."""
    planner = Planner(config, blueprint, present_cluster())
    choices = {phase: planner.choose(phase) for phase in timeline.phases}
    needed = [phase for phase in timeline.phases if max(done, timeline.start + 1) <= phase.last_step <= timeline.goal]
    devices = order_devices(jax.devices(), choices[(needed or timeline.phases)[0]].estimate.placement.degrees)
    programs = Programs(blueprint, config.optimizer, devices)
    compiles = planner.cluster.chip.platform != "cpu"
    for phase in sorted(needed, key=lambda phase: -choices[phase].bytes):  # the likeliest not to fit first
        if compiles:
            choices[phase] = planner.choose(
                phase, lambda placement: needs_of(programs.compile(trace_training, placement))
            )
        if refusal := choices[phase].refusal:
            raise UserError(refusal)
    if compiles:
        check_other_programs(config, {phase: choices[phase] for phase in needed}, programs, planner.cluster.memory)
    return Placed(choices, programs)


def for_evaluation(config: Config, phase: Phase, placement: Placement) -> Placement:
    """One micro-batch. Where training's is small it takes more rows, so that stages can share a program."""
    tokens = Wishes.of(config, phase.stage).micro_batch_tokens or EVALUATION_TOKENS
    rows = max(placement.rows, min(tokens, EVALUATION_TOKENS) // placement.seq_len)
    return with_patches(dataclasses.replace(placement, micro_batches=1, rows=rows), config, phase.stage)


def check_other_programs(config: Config, choices: dict[Phase, Choice], programs: Programs, limit: float) -> None:
    """Each stage's evaluation, and the state's move from mesh to mesh."""

    def check(needs: float, what: str, advice: str) -> None:
        if needs > limit:
            raise UserError(f"{what} needs {needs / GIB:.1f} GiB a device, and {limit / GIB:.1f} are usable; {advice}")

    for phase, choice in choices.items():
        name, placement = phase.stage.name, for_evaluation(config, phase, choice.estimate.placement)
        advice = f"try --stages.{name}.micro_batch_tokens={choice.estimate.placement.tokens}"
        check(needs_of(programs.compile(trace_evaluation, placement)), f"evaluating stage {name}", advice)
    for before, phase in itertools.pairwise(choices):
        old, new = choices[before].estimate, choices[phase].estimate
        state = max(estimate.memory["weights"] + estimate.memory["optimizer"] for estimate in (old, new))
        moves = programs.compile_resharding(old.placement, new.placement).values()
        same = (
            f"--stages.{before.stage.name}.mesh.{axis}={size}" for axis, size in new.placement.degrees._asdict().items()
        )
        what = f"moving the state to the mesh of stage {phase.stage.name}"
        check(state + max(map(needs_of, moves), default=0), what, f"try {' '.join(same)}")


def needs_of(program: Future[Compiled]) -> float:
    try:
        return device_bytes(program.result())
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what does not fit
        if used := re.search(r"RESOURCE_EXHAUSTED.*Used ([\d.]+)([GT]) of \S+ hbm", str(error), re.DOTALL):
            return float(used[1]) * GIB * (1024 if used[2] == "T" else 1)
        raise
