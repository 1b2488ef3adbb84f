"""Evaluations in a work directory, as `evaluations/STEP/DIGEST.json`. No file ever changes, so writers never meet."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import xxhash

from k3jax.errors import UserError, check_version, warn
from k3jax.evaluation.results import FORMAT_VERSION, Evaluation
from k3jax.storage import Folder

EVALUATIONS = "evaluations/"
Entry = TypeVar("Entry")


class _Versioned(msgspec.Struct):
    format_version: int


def as_file(evaluation: Evaluation) -> tuple[str, bytes]:
    """Its name in the work directory, and its content."""
    content = msgspec.json.encode(evaluation) + b"\n"
    return f"{EVALUATIONS}{evaluation.step}/{xxhash.xxh3_64_hexdigest(content)}.json", content


def read_evaluations(workdir: Folder) -> list[Evaluation]:
    """One for each step that has any, in order. A file that cannot be understood is left out, with a warning."""
    by_step = defaultdict(list)
    for name, step in _files(workdir).items():
        if (content := workdir.read(name)) is None:  # the run has gone back since the listing
            continue
        try:
            check_version(msgspec.json.decode(content, type=_Versioned).format_version, FORMAT_VERSION, "it")
            by_step[step].append(msgspec.json.decode(content, type=Evaluation))
        except (msgspec.DecodeError, UnicodeDecodeError, UserError) as error:
            warn(f"{workdir / name} is left out ({error})")
    return [msgspec.structs.replace(merge(by_step[step]), step=step) for step in sorted(by_step)]


def delete_after(workdir: Folder, step: int) -> None:
    """For a run that goes back to `step`: later ones measured weights that it no longer has."""
    for later in {saved for saved in _files(workdir).values() if saved > step}:
        workdir.delete_folder(f"{EVALUATIONS}{later}")


def merge(parts: Sequence[Evaluation]) -> Evaluation:
    """Where several measured the same thing, the largest sample stands."""
    texts = _largest(
        ([row for row in part.text if row.length == n] for part in parts for n in {row.length for row in part.text}),
        key=lambda rows: rows[0].length,
        size=lambda rows: sum(row.tokens for row in rows),
    )
    positions = _largest(
        (row for part in parts for row in part.positions), lambda row: (row.length, row.first), lambda row: row.tokens
    )
    evidence = _largest(
        (row for part in parts for row in part.evidence), lambda row: (row.task, row.length), lambda row: row.questions
    )
    probes = max((part.probes for part in parts if part.probes), key=lambda p: (p.tokens, p.length), default=None)
    text = [row for rows in texts for row in rows]
    return msgspec.structs.replace(parts[0], text=text, positions=positions, evidence=evidence, probes=probes)


def _files(workdir: Folder) -> dict[str, int]:
    found = (re.fullmatch(rf"{EVALUATIONS}([0-9]+)/[^/]+\.json", name) for name in workdir.names(EVALUATIONS))
    return {match[0]: int(match[1]) for match in found if match}


def _largest(entries: Iterable[Entry], key: Callable[[Entry], Any], size: Callable[[Entry], int]) -> list[Entry]:
    """One for each key, in their order."""
    return sorted({key(entry): entry for entry in sorted(entries, key=size)}.values(), key=key)
