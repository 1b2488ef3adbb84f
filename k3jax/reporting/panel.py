"""What the page is made of. Every string is text, which the template escapes; only `Markup` is not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup


class Cell(NamedTuple):
    text: str
    detail: str = ""  # in small print
    hint: str = ""  # under the pointer
    colour: str = ""
    is_dark: bool = False


class Table(NamedTuple):
    """A row's first cell is its heading."""

    heading: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""


class View(NamedTuple):
    """A panel's picture of one run, or of all."""

    run: int | None = None
    chart: Markup | None = None
    wide_chart: Markup | None = None  # in its place, where there is room
    table: Table | None = None
    note: str = ""
    more: Sequence[Table] = ()  # folded away


@dataclass(frozen=True)
class Panel:
    title: str
    how_to_read: str
    views: Sequence[View]
