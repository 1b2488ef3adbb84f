"""The kinds of value that settings have."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError


def _number(value: Any) -> Any:
    """Lets a flag spell a count as 2e9, and keeps True from passing for 1."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Seconds = Annotated[Positive, Field(le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
# Keep all activations; recompute each layer; also keep its input on the host.
Remat = Literal["none", "layer", "offload"]

FROM_PRESET: Any = ...
"""The default of settings that the model preset supplies."""


def complaint(error: ValidationError) -> str:
    """What is wrong with the first bad value, to follow its name."""
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ").replace("Input ", "", 1)
    return f"{problem} (got {first['input']!r})"
