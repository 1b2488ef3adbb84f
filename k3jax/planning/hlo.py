"""A compiled program's text, as instructions."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", re.MULTILINE)


class Instruction(NamedTuple):
    name: str
    result: str  # its type, as in f32[2,3]{1,0}
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def shapes(self) -> list[tuple[float, list[int]]]:
        """Of each array in its result: the bytes of an element, and the dimensions."""
        found = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", self.result)
        return [(int(bits or 8) / 8, [int(n) for n in shape.split(",") if n]) for bits, shape in found]

    @property
    def sizes(self) -> list[float]:
        return [width * math.prod(shape) for width, shape in self.shapes]

    @property
    def callee(self) -> str:
        """The computation that it calls or fuses, a loop's body, or what a condition runs if it is true."""
        return self.attribute(r"(?:body=|calls=|to_apply=|true_computation=|branch_computations=\{\S+ )%([\w.-]+)")

    def attribute(self, pattern: str) -> str:
        """The pattern's group, or nothing."""
        return found[1] if (found := re.search(pattern, self.attributes)) else ""


class Module:
    def __init__(self, text: str) -> None:
        self.computations = {
            "ENTRY" if entry else name: {found[0]: Instruction(*found) for found in _INSTRUCTION.findall(body)}
            for entry, name, body in _COMPUTATION.findall(text)
        }

    def runs(
        self, trips: Callable[[Instruction], int], computation: str = "ENTRY", times: int = 1
    ) -> Iterator[tuple[Instruction, str, int]]:
        """Each instruction outside fusions, its computation, and how often it runs. `trips` is for open-ended loops."""
        for instruction in self.computations[computation].values():
            if instruction.opcode == "while":
                known = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"')
                yield from self.runs(trips, instruction.callee, times * (int(known) if known else trips(instruction)))
            elif instruction.opcode in ("call", "async-start", "conditional"):
                yield from self.runs(trips, instruction.callee, times)
            else:
                yield instruction, computation, times
