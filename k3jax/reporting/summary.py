"""Where each run stands, and its settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3jax.config.loading import flatten
from k3jax.reporting.history import History
from k3jax.reporting.panel import Cell, Table
from k3jax.training.resuming import spell
from k3jax.units import count

RECENT = 20  # logged steps
NOT_YET = Cell("\N{EN DASH}", "not yet")


class Summary(NamedTuple):
    name: str
    figures: dict[str, Cell]
    notes: list[str]
    facts: dict[str, str]


def summarise(history: History) -> Summary:
    timeline, phase, step = history.timeline, history.phase, history.last_step
    in_stage = history.steps["step"] > phase.steps_before

    def recent(column: str) -> np.ndarray:
        values = history.steps[column][in_stage][-RECENT:]
        return values[np.isfinite(values)]

    losses, speeds, mfus = map(recent, ("loss", "tokens_per_s", "mfu"))
    figures = {
        "Step": Cell(f"{step:,}", f"of {timeline.steps:,}, in stage {phase.stage.name}"),
        "Tokens": Cell(count(phase.tokens_after(step)), f"of {count(timeline.tokens)}"),
        "Training loss": Cell(f"{losses.mean():.3f}", f"mean of the last {len(losses)}") if len(losses) else NOT_YET,
        "Held-out loss": NOT_YET,
        "Evidence accuracy": NOT_YET,
        "Tokens a second": NOT_YET,
    }
    for row in history.stage_ends[-1:]:
        if row.val_loss is not None:
            figures["Held-out loss"] = Cell(f"{row.val_loss:.3f}", f"at step {row.step:,}")
        if row.evidence_accuracy is not None and row.evidence_chance is not None:
            where = f"at {row.seq_len:,}; chance {row.evidence_chance:.1%}"
            figures["Evidence accuracy"] = Cell(f"{row.evidence_accuracy:.1%}", where)
    if len(speeds):
        mfu = f"MFU {np.median(mfus):.1%}" if len(mfus) else "MFU unknown"
        figures["Tokens a second"] = Cell(count(float(np.median(speeds))), mfu)
    saved = f"step {history.saved_step:,}" if history.saved_step else "none"
    facts = history.run.facts | {"Workdir": history.workdir, "Last save": saved} | _events(history)
    return Summary(history.name, figures, _notes(history), facts)


def settings(histories: Sequence[History]) -> tuple[Table, Table]:
    """Those in which the runs differ, and those that they share."""
    runs = [flatten(history.run.config) for history in histories]
    names = dict.fromkeys(name for run in runs for name in run if name != "workdir")
    values = {name: [_spell(run[name]) if name in run else "absent" for run in runs] for name in names}
    if len(corpora := dict.fromkeys(history.run.corpus_fingerprint for history in histories)) > 1:
        values["(the text itself)"] = [f"corpus {list(corpora).index(h.run.corpus_fingerprint) + 1}" for h in histories]
    differing = [[name, *found] for name, found in values.items() if len(set(found)) > 1]
    shared = [[name, found[0]] for name, found in values.items() if len(set(found)) == 1]
    grid = [["setting", *(history.name for history in histories)], *differing]
    if 0 < len(differing) < len(histories):  # whichever are more go down the page
        grid = [list(column) for column in zip(["run", *grid[0][1:]], *differing, strict=True)]
    return _table(*grid), _table(["setting", "value"], *shared)


def _table(heading: list[str], *rows: list[str]) -> Table:
    return Table(heading, [list(map(Cell, row)) for row in rows])


def _notes(history: History) -> list[str]:
    """What keeps the page from being whole, or the run from being sound."""
    notes = [] if history.saved_step else ["It has no checkpoint yet."]
    if failed := [row.step for row in history.skipped if row.skipped == "not finite"]:
        which = (
            f"{len(failed):,} steps from {failed[0]:,} to {failed[-1]:,} were"
            if failed[1:]
            else f"Step {failed[0]:,} was"
        )
        notes.append(f"{which} not finite, and changed nothing.")
    return notes + [f"{history.damage}."] * bool(history.damage)


def _events(history: History) -> dict[str, str]:
    changes = []
    for entry in history.run.history:
        went_back = [f"went back from step {entry['went_back_from']}"] if "went_back_from" in entry else []
        changed = [f"{name} from {_spell(old)} to {_spell(new)}" for name, (old, new) in entry["changes"].items()]
        changes.append(f"At step {entry['step']}: {'; '.join(went_back + changed)}.")
    events = {"Skipped steps": spell(history.run.skipped) if history.run.skipped else "", "Changes": "\n".join(changes)}
    return {name: text for name, text in events.items() if text}


def _spell(value: Any) -> str:
    return " ".join(map(str, value)) or "none" if isinstance(value, tuple | list) else str(value)
