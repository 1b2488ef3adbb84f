"""The look that all charts share, and their way into the page as SVG."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from k3jax.units import count

INK, FAINT, RULE, SHADE = "#1f2933", "#5b6672", "#dfe3e8", "#f1f3f6"
NARROW, WIDE = (3.6, 2.6), (11.4, 3.6)  # inches, each shown as about 100 pixels
STYLE = {
    "font.size": 8.5,
    "text.parse_math": False,
    "text.color": INK,
    "svg.fonttype": "none",  # text stays text, in the page's font
    "savefig.dpi": 150,
    "savefig.transparent": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "image.aspect": "auto",
    "image.origin": "lower",
    "image.interpolation": "none",  # a pixel a value, whatever the size shown
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
}


class Look(NamedTuple):
    """Okabe and Ito's colours for the colour-blind, each with a marker of its own."""

    colour: str
    marker: str
    dashes: str

    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": self.marker, "linestyle": self.dashes}

    def hollow(self) -> dict[str, Any]:
        return self.line() | {"linestyle": "none", "markerfacecolor": "none"}


_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#222222", "#e69f00", "#56b4e9")
LOOKS = [
    Look(*pair, dashes)
    for dashes, pair in itertools.product(("-", "--", ":", "-."), zip(_COLOURS, "os^DvPX", strict=True))
]


@contextmanager
def styled() -> Iterator[None]:
    """Whatever the user's own settings of Matplotlib."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts will have it
        yield


def new_axes(x: str, y: str, size: tuple[float, float] = NARROW, right: float = 0.14, top: float = 0.1) -> Axes:
    """The margins are fixed, in inches: fitting them would draw everything twice."""
    (width, height), left, bottom = size, 0.62, 0.44
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height
    axes = Figure(size).add_axes(box, xlabel=x, ylabel=y)
    axes.xaxis.set_label_coords(0.5, -0.27 / (height - bottom - top))
    axes.yaxis.set_label_coords(-0.47 / (width - left - right), 0.5)
    axes.locator_params(nbins=5 if size == NARROW else 9)
    return axes


def add_colour_bar(axes: Axes, image: ScalarMappable, label: str) -> Axis:
    """In a right margin of 0.7 inches."""
    bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)), label=label)
    bar.outline.set_visible(False)
    bar.ax.yaxis.set_label_coords(5.4, 0.5)
    if isinstance(image.norm, LogNorm):
        label_logarithmic(bar.ax.yaxis)
    return bar.ax.yaxis


def label_logarithmic(axis: Axis) -> None:
    """With plain numbers, as densely as the range allows. Call it once all is drawn."""
    low, high = axis.get_view_interval()
    subs = (1, 1.5, 2, 3, 4, 6) if high < 15 * low else (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(ticker.MaxNLocator(5) if high < 3 * low else ticker.LogLocator(subs=subs, numticks=8))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(short)


def short(number: float, _position: object = None) -> str:
    """As in 0.25, 800k or 1.5T."""
    return re.sub(r"\.0+(?=\D)|(?<=\.\d)0(?=\D)", "", count(number)) if 1e3 <= number < 1e15 else f"{number:.4g}"


def length_name(tokens: float, _position: object = None) -> str:
    """As in 512, 8K or 1M, where K is 1,024."""
    unit, size = next((unit, size) for unit, size in (("M", 2**20), ("K", 2**10), ("", 1)) if round(tokens) % size == 0)
    return f"{round(tokens) // size:,}{unit}"


def as_svg(figure: Any) -> Markup:
    """Matplotlib escapes the text in it."""
    figure.savefig(buffer := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = re.sub(r'<g id="[^"]*"', "<g", buffer.getvalue())  # each chart has the same ones
    return Markup(re.sub(r"\n\s*", " ", svg[svg.index("<svg") :]))


def draw_key(look: Look) -> Markup:
    axes = Figure((0.36, 0.14)).add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.plot([0, 1, 2], [0, 0, 0], markevery=[1], markersize=5.5, **look.line())
    return as_svg(axes.figure)
