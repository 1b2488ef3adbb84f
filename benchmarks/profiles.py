"""Where a compiled step's time goes, by the part of the model."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.profiler import ProfileData, ProfileOptions
from jax.stages import Compiled

from k3jax.planning.hlo import Instruction, Module

# Named scopes, the inner ones first.
PARTS = (
    *("weights", "deal", "mix", "experts", "router", "convolution", "kda_core", "attention_core"),
    *("kda", "mla", "moe", "loss", "vision", "muon", "mtp"),
)
KINDS = ("products and kernels", "the rest")


def scopes(instruction: Instruction) -> list[str]:
    return re.findall(r"\w+", instruction.attribute(r'op_name="(.*?)"'))


def part_of(instruction: Instruction) -> str:
    return next((part for part in PARTS if part in scopes(instruction)), "")


def profile(program: Compiled, call: Callable[[], object]) -> list[dict[str, str]]:
    """Shares of the time of all operations in one call of `program`."""
    module, labels = Module(program.as_text() or ""), {}
    loops = {each.callee: each for body in module.computations.values() for each in body.values() if each.callee}
    for each, computation, _ in module.runs(lambda _: 1):
        body = module.computations[each.callee].values() if each.opcode == "fusion" else [each]
        heavy = any(inner.opcode in ("dot", "custom-call") for inner in body)
        # XLA drops the scope of some operations. Those that it fuses, or the loop around it, may still have one.
        named = filter(None, map(part_of, [each, *body, loops.get(computation, each)]))
        labels[each.name] = next(named, "other"), KINDS[not heavy]
    times = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for name, nanoseconds in _operations(call):
        if name in labels:
            part, kind = labels[name]
            times[part][kind] += nanoseconds
    times["all"] = whole = sum(times.values(), collections.Counter[str]())
    rows = sorted(times.items(), key=lambda row: -row[1].total())
    return [{"part": part} | {kind: f"{own[kind] / whole.total():.1%}" for kind in KINDS} for part, own in rows]


def _operations(call: Callable[[], object]) -> Iterator[tuple[str, int]]:
    options = ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(call())
        planes = list(ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes)
    on_gpu = [line for plane in planes if "GPU:0" in plane.name for line in plane.lines if "Stream" in line.name]
    for line in on_gpu or [line for plane in planes for line in plane.lines]:
        for event in line.events:
            yield dict(event.stats).get("hlo_op", ""), int(event.duration_ns)
