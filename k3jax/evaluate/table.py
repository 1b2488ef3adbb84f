"""An evaluation as text."""

from collections.abc import Iterable

from tabulate import tabulate

from k3jax.evaluation.results import Evaluation, Measured, TaskAccuracy


def describe(evaluation: Evaluation) -> str:
    trained = evaluation.trained_length

    def length(tokens: int) -> str:
        return f"{tokens:,}{'*' if trained and tokens > trained else ' '}"

    several_sources = len({row.source for row in evaluation.text}) > 2
    text = (
        {"length": length(row.length), "source": row.source or "(all)", "loss": _number(row.loss)}
        | {"bits a byte": _number(row.bits_per_byte), "tokens": f"{row.tokens:,}", "documents": f"{row.documents:,}"}
        for row in evaluation.text
        if row.source or several_sources
    )
    contexts: dict[int, dict[str, str]] = {}
    for row in evaluation.positions:
        cells = contexts.setdefault(row.first, {})
        cells["context"] = f"{row.first:,}" + f"-{row.last:,}" * (row.last > row.first)
        cells[f"length {length(row.length)}"] = _number(row.loss)
    evidence = sorted(evaluation.evidence, key=lambda row: (row.task, row.length))
    tasks = ({"task": row.task, "length": length(row.length)} | _accuracy(row, evidence) for row in evidence)

    tables = (
        _table("Held-out text, in nats a token", text),
        _table("Loss by the tokens of its document that a prediction sees", map(contexts.get, sorted(contexts))),
        _table("Evidence, and its accuracy by depth from the row's start", tasks),
    )
    about = "Brackets hold 95% confidence intervals."
    if trained:
        beyond = any("*" in table for table in tables)
        note = f"; * marks lengths past the {trained:,} trained" * beyond
        about = f"Step {evaluation.step:,}, with the tasks of stage {evaluation.stage}{note}. {about}"
    return "\n\n".join([about, *filter(None, tables)])


def _accuracy(row: TaskAccuracy, rows: list[TaskAccuracy]) -> dict[str, str]:
    cells = {"accuracy": _percent(row.accuracy), "chance": f"{row.chance:.1%}"}
    if any(other.blanked for other in rows):
        cells["blanked"] = f"{row.blanked.value:.1%}" if row.blanked else ""
    own = {depth.start: f"{depth.accuracy.value:.0%}" for depth in row.depths}
    ranges = sorted({(depth.start, depth.stop) for other in rows for depth in other.depths})
    depths = {f"{100 * start:.0f}-{stop:.0%}": own.get(start, "") for start, stop in ranges}
    return cells | {"questions": f"{row.questions:,}"} | depths


def _table(title: str, rows: Iterable[dict[str, str] | None]) -> str:
    listed = [row for row in rows if row]
    options = {"disable_numparse": True, "stralign": "right", "preserve_whitespace": True}
    return f"{title}\n{tabulate(listed, 'keys', **options)}" if listed else ""


def _number(measured: Measured | None) -> str:
    if measured is None:
        return ""
    interval = "one document" if measured.low is None else f"{measured.low:.3f}, {measured.high:.3f}"
    return f"{measured.value:.3f} [{interval}]"


def _percent(measured: Measured) -> str:
    return f"{measured.value:.1%} [{measured.low:6.1%}, {measured.high:6.1%}]"
