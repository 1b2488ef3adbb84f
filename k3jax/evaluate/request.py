"""What to measure, and how. None leaves a choice to the run, or to us."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from k3jax.config import MeshShape
from k3jax.config.data import Paths
from k3jax.config.values import Count, complaint
from k3jax.errors import UserError, suggest

MIN_LENGTH, MAX_LENGTH, MAX_QUESTIONS, MAX_TEXT_TOKENS = 8, 2**22, 2**20, 2**28

T = TypeVar("T")
Part = Literal["text", "positions", "evidence"]
Several = Annotated[
    tuple[T, ...], Field(min_length=1), BeforeValidator(lambda x: x.split(",") if isinstance(x, str) else x)
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    parts: Several[Part] = get_args(Part)
    lengths: Several[Annotated[Count, Field(ge=MIN_LENGTH, le=MAX_LENGTH)]] | None = None
    text_tokens: Annotated[Count, Field(ge=100, le=MAX_TEXT_TOKENS)] | None = None
    save: bool = False

    tasks: Several[str] | None = None
    questions: Annotated[Count, Field(le=MAX_QUESTIONS)] | None = None  # for each task at each length
    stage: str | None = None
    facts: Count | None = None
    symbols: Count | None = None
    config: str | None = None

    data: Paths = ()
    all_text: bool = False
    text_field: str | None = None
    tokenizer: str | None = None

    dtype: Literal["float32", "bfloat16"] | None = None
    mesh: MeshShape = MeshShape()
    micro_batch_tokens: Count | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Request":
        """From values, or from the texts of flags."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - names:
            raise UserError(f"there is no option {name}; {suggest(name, names)}")
        try:
            return TypeAdapter(cls).validate_python(options)
        except ValidationError as error:
            name = ".".join(key for key in error.errors()[0]["loc"] if isinstance(key, str))
            raise UserError(f"--{name} {complaint(error)}") from None
