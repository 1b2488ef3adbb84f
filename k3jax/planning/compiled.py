"""What a compiled step says of its own memory and collectives."""

import math
import re

from jax.stages import Compiled

from k3jax.planning.hlo import Instruction, Module

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


def device_bytes(program: Compiled) -> int:
    """Its arguments, results and temporaries. The host's share is left out."""
    memory = program.memory_analysis()
    assert memory is not None
    inputs_and_outputs = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return inputs_and_outputs + memory.temp_size_in_bytes


def sent_bytes(program: Compiled, rounds: int) -> float:
    """That a device sends in one run. A loop without a fixed length runs `rounds` times, and conditions hold."""
    runs = Module(program.as_text() or "").runs(lambda _: rounds)
    return sum(collective_bytes(instruction) * times for instruction, _, times in runs)


def collective_bytes(instruction: Instruction) -> float:
    """That a device sends for it, if it is a collective."""
    kind, sizes = instruction.opcode.removesuffix("-start"), instruction.sizes
    if kind not in _COLLECTIVES:
        return 0
    if kind != instruction.opcode and kind != "all-reduce":  # its result repeats its operands
        sizes = [size for size, (_, shape) in zip(sizes, instruction.shapes, strict=True) if shape]
        sizes = sizes[len(sizes) // 2 :]
    if kind == "collective-permute":
        return sum(sizes)
    count = _group_size(instruction.attributes)
    return sum(sizes) * (count - 1) * {"reduce-scatter": 1, "all-reduce": 2 / count}.get(kind, 1 / count)


def _group_size(attributes: str) -> int:
    """XLA writes groups as lists, as [groups, size], or as axes of a mesh."""
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if shape := re.match(r"\[\d+,(\d+)\]", groups):
        return int(shape[1])
    mesh = re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups)
    assert mesh, attributes
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
    return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
