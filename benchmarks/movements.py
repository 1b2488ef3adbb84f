"""The largest collectives and memory movements in K3's step, compiled for 1,024 absent H100s. Nothing runs.

python -m benchmarks.movements [--hlo=FILE] [--lines=N] [--section.field=VALUE ...]

Figures are for one device in one step of the 8k stage, with even routing and one window of pictures. An operation
counts as reading its operands and writing its results once, but a slice as reading only itself, and an update as
writing only itself. Matrix products and kernels are left out. A fusion's part is the scope that XLA credits it to.
"""

import collections
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import jax
from tabulate import tabulate

from benchmarks.profiles import part_of, scopes
from k3jax.config.flags import ConfigParser
from k3jax.config.timeline import Timeline
from k3jax.parallel.experts import round_size
from k3jax.planning.chips import CHIPS, GIB, Cluster
from k3jax.planning.compiled import collective_bytes, device_bytes
from k3jax.planning.hlo import Instruction, Module
from k3jax.training.fitting import fit_without_data
from k3jax.training.forecast import absent_planner, absent_programs
from k3jax.training.programs import trace_training

CLUSTER = Cluster.of(CHIPS["h100"], 1024)
FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "partition-id"}
PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # with the operand that they write
MOVES = {"copy", "transpose", "concatenate", "pad", "convert", "broadcast", "reverse", *PARTIAL_READS, *UPDATES}
MASKS = {"select", "compare", "iota", "and", "or"}
SENT, MOVED, COMPUTED = "Collectives: sent", "Pure movements: read and written", "Other fusions: read and written"


class Movement(NamedTuple):
    kind: str
    part: str
    operation: str
    array: str  # its largest result
    runs: int
    bytes: float  # in all of those


def body_of(module: Module, instruction: Instruction, computation: str) -> dict[str, Instruction]:
    """What it fuses. An operation outside any fusion is made to look like one inside."""
    if instruction.opcode.startswith("fusion"):
        return module.computations[instruction.callee]
    operands = (module.computations[computation][name] for name in instruction.operands)
    return {each.name: each._replace(opcode="parameter") for each in operands} | {instruction.name: instruction}


def memory_bytes(body: dict[str, Instruction]) -> float:
    """The last instruction is the result."""

    def behind(name: str) -> Instruction:
        return behind(body[name].operands[0]) if body[name].opcode == "bitcast" else body[name]

    def touched(user: Instruction) -> float:
        return sum((body[user.operands[UPDATES[user.opcode]]] if user.opcode in UPDATES else user).sizes)

    read = collections.defaultdict[str, float](float)
    for user in (each for each in body.values() if each.opcode not in ("parameter", "bitcast")):
        for place, source in enumerate(map(behind, user.operands)):
            if source.opcode == "parameter" and (place or user.opcode not in UPDATES):
                read[source.name] += sum((user if user.opcode in PARTIAL_READS and not place else source).sizes)
    *_, root = body.values()
    results = map(behind, root.operands if root.opcode == "tuple" else [root.name])
    return sum(min(size, sum(body[name].sizes)) for name, size in read.items()) + sum(map(touched, results))


def only_moves(body: dict[str, Instruction]) -> bool:
    """Masks and sums of indices do not count as work."""
    working = (each for each in body.values() if each.opcode not in FREE | MOVES | MASKS)
    return not any(re.match(r"\(?b?f\d", each.result) for each in working)


def largest_result(instruction: Instruction) -> str:
    arrays = zip(instruction.sizes, re.findall(r"\w+\[[\d,]*\]", instruction.result), strict=True)
    return max(arrays)[1]


def movements(text: str, rounds: int) -> Iterator[Movement]:
    """`rounds` are those of the expert exchange."""
    module = Module(text)

    def trips(loop: Instruction) -> int:
        """An 8K row is one block of attention, which has no earlier one to visit."""
        return rounds if "experts" in scopes(loop) else int("vision" in scopes(loop))

    for instruction, computation, runs in module.runs(trips):
        opcode, part = instruction.opcode, part_of(instruction)
        if sent := collective_bytes(instruction):
            yield Movement(SENT, part, opcode.removesuffix("-start"), "", runs, sent * runs)
        elif opcode not in FREE and not opcode.endswith("-done"):
            body = body_of(module, instruction, computation)
            opcodes, size = {each.opcode for each in body.values()}, memory_bytes(body) * runs
            if "custom-call" in opcodes:
                continue
            if only_moves(body):
                array = largest_result([*body.values()][-1])
                yield Movement(MOVED, part, " ".join(sorted(MOVES & opcodes)), array, runs, size)
            else:
                yield Movement(COMPUTED, part, "", "", runs, size)


def table(found: Iterable[Movement], lines: int) -> str:
    """Those that are alike share a line."""
    sizes, runs = collections.defaultdict[tuple[str, ...], float](float), collections.Counter[tuple[str, ...]]()
    for each in found:
        sizes[name := (each.part, each.operation, each.array)] += each.bytes / 1e9
        runs[name] += each.runs
    rows = sorted(((size, runs[name], *name) for name, size in sizes.items()), reverse=True)[:lines]
    headers = ["GB", "runs", "part", "operation", "largest array"]
    return tabulate([(sum(sizes.values()), runs.total(), "all"), *rows], headers, floatfmt=",.0f", intfmt=",")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    parser = ConfigParser("movements", __doc__)
    parser.prog = "python -m benchmarks.movements"
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="keep the program's text here, or reuse it")
    parser.add_argument("--lines", type=int, default=12, metavar="N", help="of each table")
    flags = parser.read_flags(["--config=8k_stage.py", *sys.argv[1:]])
    config = fit_without_data(parser.read_config(flags, lambda: "k3", inherited=None, check=None))
    planner = absent_planner(config, CLUSTER)
    placement = planner.choose(Timeline(config).phases[0]).estimate.placement
    if flags.hlo and flags.hlo.exists():
        text = flags.hlo.read_text()
    else:
        with closing(absent_programs(planner)) as programs:
            program = programs.compile(trace_training, placement).result()
        text = program.as_text() or ""
        print(f"Compiled in {device_bytes(program) / GIB:.1f} GiB a device.")
        if flags.hlo:
            flags.hlo.write_text(text)
    _, rounds = round_size(placement.tokens * config.model.experts_per_token, placement.degrees.expert)
    print(f"{placement.degrees}, remat={placement.remat}, {placement.micro_batches} x {placement.tokens:,} tokens")
    found = list(movements(text, rounds))
    for kind in (SENT, MOVED, COMPUTED):
        print(f"\n{kind}\n{table((each for each in found if each.kind == kind), flags.lines)}")


if __name__ == "__main__":
    main()
