"""All that the page knows of a run. A job may be writing it meanwhile."""

import array
import codecs
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from k3jax.config.timeline import Phase, Timeline
from k3jax.evaluation.results import Evaluation
from k3jax.evaluation.saved import read_evaluations
from k3jax.storage import Folder
from k3jax.training.workdir import Run, find_run, metrics_files, read_newest

Whole = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
FILES_AT_ONCE = 64  # from a bucket
COLUMNS = (
    "step",
    "tokens",
    "loss",
    "lr",
    "grad_norm",
    "max_logit",
    "max_violation",
    "tokens_per_s",
    "flops_per_s",
    "mfu",
)


class Row(msgspec.Struct):
    """The part of a line of metrics that the page shows. Null stands for a number that was not finite."""

    step: Whole
    tokens: Whole
    seq_len: Whole = 0
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    max_logit: float | None = None
    max_violation: float | None = None
    overload_by_layer: list[float] = []
    tokens_per_s: float | None = None
    flops_per_s: float | None = None
    mfu: float | None = None
    skipped: str | None = None
    val_loss: float | None = None
    evidence_accuracy: float | None = None
    evidence_chance: float | None = None


@dataclass(frozen=True)
class History:
    name: str
    workdir: str
    run: Run
    timeline: Timeline
    saved_step: int  # 0 before the first save
    steps: dict[str, np.ndarray]  # COLUMNS and `overload_by_layer`, with NaN for what a logged step lacks
    stage_ends: list[Row]
    skipped: list[Row]
    evaluations: list[Evaluation]
    damage: str | None

    @property
    def last_step(self) -> int:
        logged = (row.step for row in self.stage_ends + self.skipped)
        return max(int(self.steps["step"].max(initial=0)), self.saved_step, self.timeline.start, *logged)

    @property
    def phase(self) -> Phase:
        return self.timeline.phase_at(min(self.last_step, self.timeline.steps))


def read_histories(workdirs: Sequence[Folder]) -> list[History]:
    """Each is named by as much of its path's end as tells them all apart."""
    paths = [str(workdir).split("/") for workdir in workdirs]
    parents = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, parents)))
    return [_read("/".join(path[shared:]), workdir) for path, workdir in zip(paths, workdirs, strict=True)]


def _read(name: str, workdir: Folder) -> History:
    """Line by line into arrays: a long run has too many numbers to hold as objects."""
    run = find_run(workdir)
    layers = run.config.model.layers - 1 + (run.config.mtp_weight > 0)
    numbers, overloads, absent = array.array("d"), array.array("f"), [math.nan] * layers
    stage_ends, skipped, unreadable, decoder = [], [], 0, msgspec.json.Decoder(Row, strict=False)
    for line in _lines(workdir):
        try:
            row = decoder.decode(line.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            unreadable += not line.isspace()
            continue
        if row.skipped:
            skipped.append(row)
        elif row.val_loss is not None or row.evidence_accuracy is not None:
            stage_ends.append(row)
        else:
            numbers.fromlist([math.nan if (value := getattr(row, key)) is None else value for key in COLUMNS])
            overloads.fromlist(row.overload_by_layer if len(row.overload_by_layer) == layers else absent)

    table = np.array(numbers).reshape(-1, len(COLUMNS))
    order = np.argsort(table[:, 0], kind="stable")
    steps = dict(zip(COLUMNS, table[order].T, strict=True))
    steps["overload_by_layer"] = np.frombuffer(overloads, np.float32).reshape(-1, layers)[order]
    stage_ends.sort(key=lambda row: row.step)
    lines = "1 line of its metrics is" if unreadable == 1 else f"{unreadable:,} lines of its metrics are"
    damage = f"{lines} cut off or damaged, and left out" if unreadable else None
    timeline, saved, evaluations = Timeline(run.config), read_newest(workdir), read_evaluations(workdir)
    return History(name, str(workdir), run, timeline, saved, steps, stage_ends, skipped, evaluations, damage)


def _lines(workdir: Folder) -> Iterator[bytes]:
    """Never all at once: they can fill gigabytes."""
    names = metrics_files(workdir)
    if workdir.local:
        for name in names:
            with open(workdir / name, "rb") as file:
                yield from file
        return
    for first in range(0, len(names), FILES_AT_ONCE):
        for content in workdir.read_all(names[first : first + FILES_AT_ONCE]):
            yield from io.BytesIO(content)
