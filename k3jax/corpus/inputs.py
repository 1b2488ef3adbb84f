"""The files that a name, a folder or a glob stands for, on a disk or in a bucket."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fsspec.utils import glob_translate

from k3jax.corpus.manifest import MANIFEST_FILE
from k3jax.errors import UserError, suggest
from k3jax.storage import GCS, Folder

MEGATRON_SUFFIXES = (".bin", ".idx")


class Input(NamedTuple):
    path: str
    size: int
    version: str  # changes when the file does


class Found(NamedTuple):
    corpora: list[str]  # folders that `prepare` wrote
    files: list[Input]  # all others, sorted


def find_inputs(patterns: Sequence[str], skip: Sequence[str] = ()) -> Found:
    """A folder stands for all under it but hidden files. Nothing at or under the paths in `skip` counts."""
    files: dict[str, Input] = {}
    for pattern in patterns:
        found = _named_by(pattern, skip)
        if not any(file.size for file in found):
            hidden = [file.path for file in _named_by(pattern, ()) if file.size]
            if own := next((own for own in skip if hidden and f"{hidden[0]}/".startswith(f"{own}/")), None):
                raise UserError(f"{pattern} lies in {own}, where k3jax writes files of its own; keep the two apart")
            raise UserError(f"{pattern} holds no text; name a file, a folder or a glob with text in it")
        files |= {file.path: file for file in found}
    corpora = sorted(os.path.dirname(path) for path in files if os.path.basename(path) == MANIFEST_FILE)
    inside = tuple(f"{corpus}/" for corpus in corpora)
    return Found(corpora, [files[path] for path in sorted(files) if not path.startswith(inside)])


def local_matches(pattern: str) -> list[str]:
    """The files and folders that it names, of which there must be some."""
    if not pattern:
        raise UserError("a path of the data is empty; name a file, a folder or a glob")
    path = os.path.expanduser(pattern)
    matches = [path] if os.path.lexists(path) else glob.glob(path, recursive=True)
    matches += filter(os.path.isfile, _partners(matches, path))
    if not matches:
        siblings = [str(sibling) for sibling in Path(path).parent.glob("*")]
        raise UserError(f"nothing found at {pattern}; {suggest(path, siblings, 'name a file, a folder or a glob')}")
    return matches


def local_input(path: str) -> Input:
    """A link that leads nowhere counts too, so that reading it can say so."""
    status = os.stat(path, follow_symlinks=os.path.exists(path))
    return Input(path, status.st_size, str(status.st_mtime_ns))


def megatron_pair(path: str) -> list[str]:
    """Megatron names a pair by its common prefix. Either file names it too."""
    stem, suffix = os.path.splitext(path)
    endings = [ending.upper() if suffix.isupper() else ending for ending in MEGATRON_SUFFIXES]
    return [(stem if suffix in endings else path) + ending for ending in endings]


def _partners(matches: Sequence[str], prefix: str) -> list[str]:
    halves = [match for match in matches if match.lower().endswith(MEGATRON_SUFFIXES)] if matches else [prefix]
    return [file for half in halves for file in megatron_pair(half)]


def _named_by(pattern: str, skip: Sequence[str]) -> list[Input]:
    return (_in_bucket if "://" in pattern else _on_disk)(pattern, tuple(f"{path}/" for path in skip))


def _on_disk(pattern: str, skipped: tuple[str, ...]) -> list[Input]:
    seen: set[str] = set()
    return [local_input(file) for match in local_matches(pattern) for file in _walk(match, skipped, seen)]


def _walk(path: str, skipped: tuple[str, ...], seen: set[str]) -> Iterator[str]:
    """A file that is a link keeps its own name, which tells its format."""
    folder, name = os.path.split(path)
    is_folder = os.path.isdir(path)
    path = os.path.realpath(path) if is_folder else os.path.join(os.path.realpath(folder), name)
    if f"{path}/".startswith(skipped) or path in seen:
        return
    if not is_folder:
        if os.path.isfile(path) or not os.path.exists(path):
            yield path
    elif os.path.isfile(manifest := os.path.join(path, MANIFEST_FILE)):
        yield manifest
    else:
        seen.add(path)
        for inner in os.listdir(path):
            if not inner.startswith("."):
                yield from _walk(os.path.join(path, inner), skipped, seen)


def _in_bucket(pattern: str, skipped: tuple[str, ...]) -> list[Input]:
    if not (parts := re.fullmatch(rf"({GCS}[^/]+)/*(.*?)/*", pattern)):
        raise UserError(f"{pattern} is neither a local path nor {GCS}BUCKET/PATH")
    bucket, path = Folder(parts[1]), parts[2]
    manifest = f"{path}/{MANIFEST_FILE}".removeprefix("/")
    if content := bucket.read(manifest):  # spares a listing of all its parts
        return [Input(bucket / manifest, len(content), "")]
    objects = bucket.objects(re.split(r"[*?\[]|\.(?i:bin|idx)$", path)[0])
    exact = any(f"{name}/".startswith(f"{path}/") for name in objects)
    named = re.compile(re.escape(path) if exact or not path else glob_translate(path))

    def is_named(name: str) -> bool:
        steps = name.split("/")
        hidden = any(step.startswith(".") and step not in path.split("/") for step in steps)
        return not hidden and any(named.fullmatch("/".join(steps[:depth])) for depth in range(len(steps) + 1))

    names = list(filter(is_named, objects))
    names += filter(objects.__contains__, _partners(names, path))
    return [Input(bucket / name, *objects[name]) for name in names if not f"{bucket / name}/".startswith(skipped)]
