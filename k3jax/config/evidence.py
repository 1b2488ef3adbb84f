"""The settings of scattered-evidence rows."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import SkipValidation

from k3jax.config.values import BelowOne, Count, Fraction, Weight
from k3jax.errors import UserError


class Code(str):
    """A user's function, as a setting: its name and a hash of its source. Only that text is stored or sent."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> Self:
        if not inspect.isfunction(function) or not function.__name__.isidentifier():
            raise UserError(f"a task's kind should be a name, or a function made with def (got {function!r})")
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))  # without comments and layout
        code = super().__new__(cls, f"{function.__name__}@{hashlib.sha256(source.encode()).hexdigest()[:12]}")
        code.function = function
        return code

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


@dataclass(frozen=True, kw_only=True)
class Task:
    """One part of a stage's mixture of tasks."""

    name: str
    kind: SkipValidation[str | Callable[..., Any] | None] = None  # a built-in task, by default `name`; or a function
    weight: Weight = 1  # of its rows, relative to the other tasks; 0 leaves it out of evaluation too
    facts: Count | None = None  # in place of the stage's
    difficulty: dict[str, Count] = field(default_factory=dict, hash=False)  # the function's keyword arguments

    def __post_init__(self) -> None:
        if callable(self.kind):
            object.__setattr__(self, "kind", Code(self.kind))


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The scattered-evidence rows of a stage."""

    share: Fraction = 0.1  # of the rows
    tasks: tuple[Task, ...] = (Task(name="recall"),)
    pictures: bool = True  # False leaves out the tasks that have any
    facts: Count = 32  # that a row asks about
    symbols: Count = 61  # distinct keys, and as many values
    answer_weight: BelowOne = 0.05  # the answers' part of such a row's loss
