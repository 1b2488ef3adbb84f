"""The matmul FLOPs in the comparison model's step, against the model's own count. It traces, and runs nothing.

python -m benchmarks.flops

The step is one CPU device's, without rematerialisation, on a row that is one document. Two loops take their length
from the data. Attention counts every block on or below the diagonal, whole. The experts count the most tiles that
any routing can need, padding included. So the sum is an upper bound.
"""

import collections
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from tabulate import tabulate

from benchmarks.comparison import config
from k3jax.config import Optimizer
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.mesh import Degrees, make_mesh
from k3jax.training.programs import trace_training
from k3jax.training.state import Setup

LENGTHS, LIMIT = (2048, 8192), 1.15
# By the name of the jitted function or the scope that holds a product.
PARTS = {
    "grouped_matmul": "routed experts",
    "causal_attention": "attention",
    "kda_core": "KDA",
    "cross_entropy": "head",
    "muon": "optimiser",
}
OTHER, RECOMPUTED = "other matrices", "rematted_computation"  # the latter is JAX's scope
UNCOUNTED = ("ragged_dot_general", "conv_general_dilated", "pallas_call")


class Product(NamedTuple):
    scope: str
    flops: float  # of all its runs
    rows: int  # of its result


class Audit(NamedTuple):
    """FLOPs a token."""

    own: int
    parts: dict[str, float]
    apart: dict[str, float]  # the optimiser, and what kernels recompute

    @property
    def ratio(self) -> float:
        return sum(self.parts.values()) / self.own


def audit(blueprint: Blueprint, length: int) -> Audit:
    setup = Setup(blueprint, Optimizer(peak_lr=1.0), make_mesh(Degrees(), jax.devices("cpu")[:1]), "none")
    parts, apart = collections.defaultdict[str, float](float), collections.defaultdict[str, float](float)
    for scope, flops, _ in products(trace_training(setup, (1, 1, length)).jaxpr.jaxpr):
        part = next((part for name, part in PARTS.items() if name in scope), OTHER)
        if RECOMPUTED in scope and part != OTHER:
            apart[f"{part}, recomputed"] += flops / length
        else:
            (apart if part == "optimiser" else parts)[part] += flops / length
    return Audit(blueprint.flops_per_token(length), dict(parts), dict(apart))


def products(jaxpr: Jaxpr, outer: str = "", steps: int = 1) -> Iterator[Product]:
    """`steps` is the length of the nearest scan around it. Every branch of a condition counts."""
    for equation in jaxpr.eqns:
        kind, settings = equation.primitive.name, equation.params
        scope = f"{outer}/{equation.source_info.name_stack}/{settings.get('name', '')}"
        if kind in UNCOUNTED:
            raise NotImplementedError(f"the cost of {kind} in {scope} is unknown")
        if kind == "dot_general":
            (summed, _), _ = settings["dimension_numbers"]
            left, result = _shape(equation.invars[0]), _shape(equation.outvars[0])
            yield Product(scope, 2 * math.prod(result) * math.prod(left[axis] for axis in summed), (*result, 1)[0])
        length = settings["length"] if kind == "scan" else None
        found = [one for inner in jaxprs_in_params(settings) for one in products(inner, scope, length or steps)]
        if kind == "while" and found:
            yield from _loop(equation, scope, steps, found)
        else:
            yield from _repeat(found, length or 1)


def _loop(loop: JaxprEqn, scope: str, blocks: int, body: list[Product]) -> Iterator[Product]:
    if "causal_attention" in scope:
        if "transpose" in scope:  # the backward pass begins with the logits
            body[0] = body[0]._replace(scope=f"{scope}/{RECOMPUTED}")
        return _repeat(body, (blocks + 1) / 2)
    if "grouped_matmul" in scope:
        by_rank = {len(shape): shape[0] for shape in map(_shape, loop.invars) if shape}
        rows, groups, tile = by_rank[2], by_rank[3], body[-1].rows
        return _repeat(body, (rows + groups * (tile - 1)) // tile)
    raise NotImplementedError(f"the length of the loop in {scope} is unknown")


def _repeat(body: list[Product], times: float) -> Iterator[Product]:
    return (product._replace(flops=product.flops * times) for product in body)


def _shape(variable: object) -> tuple[int, ...]:
    return variable.aval.shape  # type: ignore[attr-defined]


def main() -> int:
    blueprint = Blueprint(config.model, config.compute)
    audits = [audit(blueprint, length) for length in LENGTHS]
    columns = [
        {**parts, "together": sum(parts.values()), "the model's own count": own}
        | {f"apart: {name}": flops for name, flops in apart.items()}
        for own, parts, apart in audits
    ]
    rows = [(name, *(column[name] / 1e6 for column in columns)) for name in columns[0]]
    print(tabulate(rows, ["MFLOP a token", *(f"{length:,} tokens" for length in LENGTHS)], floatfmt=".2f"))
    print("The optimiser is Muon, once a row. AdamW has no products.")
    print(f"{' and '.join(f'{each.ratio:.3f}' for each in audits)} times the model's own count; the limit is {LIMIT}.")
    return int(any(each.ratio > LIMIT for each in audits))


if __name__ == "__main__":
    sys.exit(main())
