"""The plan of a run on absent hardware: each stage's placement and figures, as `--json` gives them."""

import collections
import dataclasses
import importlib.util
import sys
import time
from contextlib import closing
from typing import Any

from k3jax.config import Compute, Config
from k3jax.config.timeline import Phase
from k3jax.model.blueprint import VISION, Blueprint
from k3jax.parallel.experts import round_size
from k3jax.parallel.mesh import Degrees, make_mesh
from k3jax.parallel.placement import Placement
from k3jax.planning.absent import absent_gpus, compilable
from k3jax.planning.chips import CHIPS, Cluster
from k3jax.planning.compiled import device_bytes, sent_bytes
from k3jax.planning.estimates import ASSUMPTIONS
from k3jax.planning.planner import Planner
from k3jax.training.kernels import name_kernels
from k3jax.training.programs import Programs, trace_training
from pallas_kernels.platform import compiling_for


def make_plan(config: Config, phases: list[Phase], cluster: Cluster, compiles: bool) -> dict[str, Any]:
    planner = absent_planner(config, cluster)
    blueprint = planner.estimate.blueprint
    for phase in phases:
        planner.choose(phase)  # a mesh that does not divide is refused before anything compiles
    if compiles and not all(map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_triton", "tokamax"))):
        print("Memory is by formula. To compile it, install k3jax[compile] under Python 3.12.", file=sys.stderr)
        compiles = False
    if compiles:
        with closing(absent_programs(planner)) as programs:
            stages = [_plan_stage(planner, phase, programs) for phase in phases]
    else:
        stages = [_plan_stage(planner, phase, None) for phase in phases]
    return {
        "model": config.preset,
        "parameters": blueprint.parameters,
        "text_parameters": blueprint.text_parameters,
        "vision_parameters": blueprint.count(VISION),
        "active_parameters": blueprint.active_parameters,
        "mtp_weight": config.mtp_weight,
        "hardware": cluster.chip.kind,
        "devices": cluster.devices,
        "usable_bytes": int(cluster.memory),
        "assumptions": ASSUMPTIONS,
        "stages": stages,
    }


def absent_planner(config: Config, cluster: Cluster) -> Planner:
    compute = dataclasses.replace(config.compute, dtype=config.compute.dtype or "bfloat16", interpret=False)
    return Planner(config, Blueprint(config.model, compute, config.mtp_weight), cluster)


def absent_programs(planner: Planner) -> Programs:
    """XLA cannot compile for an absent TPU here, so a GPU with as much memory stands in for one."""
    config, cluster = planner.config, planner.cluster
    chip, compute = cluster.chip, planner.estimate.blueprint.compute
    if chip.platform == "tpu":
        chip, compute = dataclasses.replace(CHIPS["h100"], memory=chip.memory), Compute(dtype=compute.dtype)
    devices = absent_gpus(chip, cluster.devices)
    with compiling_for(make_mesh(Degrees(), devices[:1])):
        compute = name_kernels(config.model, compilable(compute, chip))
    return Programs(Blueprint(config.model, compute, config.mtp_weight), config.optimizer, devices)


def _plan_stage(planner: Planner, phase: Phase, programs: Programs | None) -> dict[str, Any]:
    cluster, blueprint, seconds = planner.cluster, planner.estimate.blueprint, dict[Placement, float]()

    def measure(placement: Placement) -> float:
        assert programs
        print(f"Compiling stage {phase.stage.name} for {placement.degrees}.", file=sys.stderr, flush=True)
        start = time.perf_counter()
        size = device_bytes(programs.compile(trace_training, placement).result())
        seconds[placement] = time.perf_counter() - start
        return size

    estimate, size, refusal = planner.choose(phase, measure if programs else None)
    placement, source, compiled = estimate.placement, "estimated by formula", {}
    if programs and placement in seconds:
        source = "compiled" if cluster.chip.platform == "gpu" else "compiled for a GPU that stands in"
        rounds = round_size(placement.tokens * blueprint.config.experts_per_token, placement.degrees.expert)[1]
        sent = sent_bytes(programs.compile(trace_training, placement).result(), rounds)
        compiled = {"compiled_bytes_sent": int(sent), "compile_seconds": round(seconds[placement], 1)}
    flops = phase.batch_tokens * blueprint.flops_per_token(phase.stage.seq_len)
    flops += int(planner.estimate.vision_flops(placement)) * cluster.devices
    purposes = collections.Counter[str]()
    for exchange in estimate.exchanges:
        purposes[exchange.purpose] += int(exchange.bytes)
    depth, pipelined = planner.best_pipeline(phase) or (1, estimate)
    return {
        "name": phase.stage.name,
        "seq_len": phase.stage.seq_len,
        "mesh": placement.degrees._asdict(),
        "remat": placement.remat,
        "micro_batches": placement.micro_batches,
        "tokens_per_device": placement.tokens,
        "patches_per_device": placement.patches.total if placement.patches else 0,
        "batch_tokens": phase.batch_tokens,
        "steps": phase.steps,
        "fits": refusal is None,
        "refusal": refusal,
        "bytes_per_device": int(size),
        "memory_source": source,
        "memory": _by_kind(estimate.memory, size),
        "flops_per_step": flops,
        "bytes_sent_by_link": {link: int(sent) for link, sent in estimate.links.items()},
        "bytes_sent_by_purpose": dict(purposes),
        "estimated_step_seconds": estimate.seconds,
        "estimated_mfu": flops / (estimate.seconds * cluster.devices * cluster.chip.flops),
        "estimated_pipeline": {"depth": depth, "speed_up": estimate.seconds / pipelined.seconds},
        **compiled,
    }


def _by_kind(formula: dict[str, float], total: float) -> dict[str, int]:
    """The state's size is exact. The compiler gives the rest as one sum, which is shared out as the formula does."""
    state = ("weights", "optimizer")
    rest = sum(size for kind, size in formula.items() if kind not in state)
    scale = (total - sum(formula[kind] for kind in state)) / rest
    return {kind: int(size if kind in state else size * scale) for kind, size in formula.items()}
