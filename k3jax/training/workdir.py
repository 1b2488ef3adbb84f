"""The work directory, and the record of which run it belongs to."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from k3jax.config import Config
from k3jax.config.loading import flatten, unflatten
from k3jax.errors import UserError, check_version
from k3jax.evaluation.saved import EVALUATIONS
from k3jax.storage import Folder
from k3jax.tokenizers import STORED, Bytes, Tokenizer, read_tokenizer, stored_tokenizer

FORMAT_VERSION = 1
RUN_FILE, NEWEST_FILE, LEASE_FILE, METRICS_FILE = "run.json", "newest.json", "lease.json", "metrics.jsonl"
CHECKPOINTS, METRICS_PARTS, TENSORBOARD, CACHE = "checkpoints/", "metrics/", "tensorboard/", "compilation_cache/"
RESULTS = (NEWEST_FILE, METRICS_FILE, CHECKPOINTS, METRICS_PARTS, TENSORBOARD, EVALUATIONS)
CORPORA, REPORT_FILE, WANDB = "prepared_data/", "report.html", "wandb/"
OWN_FILES = (RUN_FILE, LEASE_FILE, CACHE, CORPORA, STORED, REPORT_FILE, WANDB, *RESULTS)
COMMIT_FILE = "commit_success.txt"  # Orbax writes it last


@dataclass(frozen=True)
class Run:
    config: Config
    corpus_fingerprint: str
    skipped: tuple[range, ...] = ()  # steps that change nothing
    history: tuple[dict[str, Any], ...] = ()  # each resume that changed a setting or went back
    tokenizer: dict[str, str] = field(default_factory=lambda: Bytes().record)  # whose files lie beside it
    facts: dict[str, str] = field(default_factory=dict)  # what the last job printed of its model, devices and data

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "config": flatten(self.config),
            "corpus_fingerprint": self.corpus_fingerprint,
            "tokenizer": self.tokenizer,
            "skipped_steps": [[steps[0], steps[-1]] for steps in self.skipped],
            "history": self.history,
            "facts": self.facts,
        }


@dataclass(frozen=True)
class Contents:
    """What a work directory held at one moment."""

    run: Run | None
    steps: tuple[int, ...]  # of its complete checkpoints, in order
    newest: int  # the last step known to have been saved, so that a loss of all checkpoints shows


def read_contents(workdir: Folder) -> Contents:
    """Refuses a directory with somebody else's files under our names."""
    run = read_run(workdir)
    if run is None and (taken := [name for name in RESULTS if workdir.names(name)]):
        raise UserError(f"{workdir} has {taken[0]} but no {RUN_FILE}; choose another --workdir")
    return Contents(run, _saved_steps(workdir), read_newest(workdir))


def read_newest(workdir: Folder) -> int:
    newest = re.search(rb"\d+", workdir.read(NEWEST_FILE) or b"")
    return int(newest[0]) if newest else 0


def metrics_files(workdir: Folder) -> list[str]:
    """A run that was copied between a disk and a bucket has both kinds, and the one that grows comes last."""
    parts, whole = workdir.names(METRICS_PARTS), [name for name in workdir.names(METRICS_FILE) if name == METRICS_FILE]
    return parts + whole if workdir.local else whole + parts


def read_run(workdir: Folder) -> Run | None:
    if workdir.local and workdir.local.is_file():
        raise UserError(f"{workdir} is a file, and a run needs a folder")
    if RUN_FILE not in workdir.names(RUN_FILE):
        return None
    try:
        stored = json.loads(workdir.read(RUN_FILE) or b"")
        check_format(stored["format_version"], workdir / RUN_FILE)
        skipped = tuple(range(first, last + 1) for first, last in stored["skipped_steps"])
        config, history = unflatten(stored["config"]), tuple(stored["history"])
        return Run(
            config, stored["corpus_fingerprint"], skipped, history, stored["tokenizer"], dict(stored.get("facts", {}))
        )
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{workdir / RUN_FILE} is not a k3jax run record ({error!r}); name another folder") from None


def find_run(workdir: Folder) -> Run:
    if not (run := read_run(workdir)):
        raise UserError(f"{workdir} holds no run: it has no {RUN_FILE}")
    return run


def find_saved(source: str) -> tuple[str, Run, tuple[int, ...]]:
    """Of a work directory, or of one checkpoint in it: the directory, its run, and the steps to try, newest first."""
    workdir, one = _split_source(source)
    run = find_run(workdir)
    if not (steps := tuple(step for step in reversed(_saved_steps(workdir)) if not one or step == int(one))):
        raise UserError(f"{source} is no complete checkpoint" if one else f"{workdir} has no checkpoint yet")
    return str(workdir), run, steps


def saved_tokenizer(source: str) -> Tokenizer | None:
    """Of a run, one of its checkpoints or a Hugging Face folder. None if that folder has no tokenizer's files."""
    workdir = _split_source(source)[0]
    run = None if workdir.local and workdir.local.is_file() else read_run(workdir)
    return stored_tokenizer(workdir, run.tokenizer) if run else read_tokenizer(Folder(source))


def check_format(version: int, source: object) -> None:
    check_version(version, FORMAT_VERSION, source)


def write_run(workdir: Folder, run: Run) -> None:
    workdir.write(RUN_FILE, f"{json.dumps(run.to_json(), indent=2)}\n".encode())


def write_newest(workdir: Folder, step: int) -> None:
    workdir.write(NEWEST_FILE, f"{json.dumps({'step': step})}\n".encode())


def _split_source(source: str) -> tuple[Folder, str | None]:
    """The work directory, and the step if `source` names one checkpoint. A run may lie at checkpoints/NUMBER too."""
    folder, one = Folder(source), re.fullmatch(rf"(.*/)?{CHECKPOINTS}(\d+)/*", source)
    return (Folder(one[1] or "."), one[2]) if one and folder.read(RUN_FILE) is None else (folder, None)


def _saved_steps(workdir: Folder) -> tuple[int, ...]:
    commits = (re.fullmatch(rf"{CHECKPOINTS}(\d+)/{COMMIT_FILE}", name) for name in workdir.names(CHECKPOINTS))
    return tuple(sorted(int(commit[1]) for commit in commits if commit))
