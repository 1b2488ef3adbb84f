"""From the paths that a run names to open corpora. Raw files are prepared once, into a cache."""

import dataclasses
import functools
import os
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from k3jax.config import Data, Source
from k3jax.corpus.inputs import Input, find_inputs, local_input
from k3jax.corpus.manifest import Manifest, read_manifest
from k3jax.corpus.parts import Corpus
from k3jax.corpus.preparation import Preparation, recipe_digest
from k3jax.corpus.recipe import Piece, Recipe, identify
from k3jax.corpus.workers import usable_cores
from k3jax.errors import UserError
from k3jax.files import file_sizes
from k3jax.parallel import hosts
from k3jax.storage import Folder
from k3jax.tokenizers import Tokenizer

SINGLE, BUILT_IN = "data", "python"  # names of a source that has none of its own
BUILT_IN_HELD_OUT = 0.05  # it has only some hundreds of documents
# Installed packages differ from machine to machine, and the rest is tests or generated tables.
_NOT_BUILT_IN = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
    "__pycache__",
}


class Holdings(NamedTuple):
    """What one source's paths name."""

    prepared: dict[str, Manifest]  # by folder
    raw: list[tuple[list[Piece], Recipe]]  # each makes a corpus


def user_cache() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "k3jax")


def find_sources(data: Data, skip: Sequence[str]) -> dict[str, Holdings]:
    """Reads only listings and manifests."""
    if not data.sources and not data.paths:
        recipe = Recipe(held_out=data.held_out or BUILT_IN_HELD_OUT)
        return {BUILT_IN: Holdings({}, [(list(identify(_standard_library())), recipe)])}
    sources = {}
    for source in data.sources or [Source(name=SINGLE, paths=data.paths)]:
        found, recipe = find_inputs(source.paths, skip), _recipe(data, source.text_field or data.text_field)
        files = list(identify(found.files, recipe.format))
        # Megatron files are only indexed. Their tokens stay where they are.
        kinds = ((in_place, [file for file in files if bool(file.idx) == in_place]) for in_place in (False, True))
        raw = [(group, dataclasses.replace(recipe, in_place=in_place)) for in_place, group in kinds if group]
        sources[source.name] = Holdings({folder: _whole_manifest(folder, data) for folder in found.corpora}, raw)
    return sources


def open_source(holdings: Holdings, tokenizer: Tokenizer, cache: str, say: Callable[[str], None]) -> list[Corpus]:
    """All hosts call it. Its corpora come in an order that their names do not change, and none comes twice."""
    manifests = dict(holdings.prepared)
    hosts.check_same_on_all_hosts({"the kinds of raw files": [recipe.in_place for _, recipe in holdings.raw]})
    for files, recipe in holdings.raw:
        folder = f"{cache}/{recipe_digest(files, recipe, tokenizer)}"
        manifests[folder] = _prepare(folder, files, recipe, tokenizer, say)
    folders = {manifest.fingerprint: folder for folder, manifest in manifests.items()}
    return [
        Corpus(Folder(folder), manifests[folder], tokenizer.end_of_document) for _, folder in sorted(folders.items())
    ]


def _prepare(
    folder: str, files: list[Piece], recipe: Recipe, tokenizer: Tokenizer, say: Callable[[str], None]
) -> Manifest:
    """Hosts share the work for as long as that gets anywhere. If they see different caches, each then ends its own."""
    manifest = hosts.on_all_hosts(lambda: read_manifest(Folder(folder)))
    (is_missing_anywhere,) = hosts.highest_on_any_host(not manifest)
    if manifest and not is_missing_anywhere:
        return manifest
    preparation = hosts.on_all_hosts(lambda: Preparation(Folder(folder), files, recipe, tokenizer, usable_cores()))
    with closing(preparation):
        if not manifest:
            say(f"Preparing the data, once, in {Folder(folder)}.")
        for job, jobs in (hosts.own_place(), (0, 1)):
            while hosts.highest_on_any_host(hosts.on_all_hosts(functools.partial(preparation.work, job, jobs)))[0]:
                pass
        manifest = preparation.result()
    assert manifest
    return manifest


def _recipe(data: Data, text_field: str) -> Recipe:
    given = {
        name: value
        for name in ("image_field", "format", "drop_bad_records", "held_out", "max_patches")
        if (value := getattr(data, name)) is not None
    }
    return Recipe(text_field=text_field, **given)


def _whole_manifest(folder: str, data: Data) -> Manifest:
    if not (manifest := read_manifest(Folder(folder))):
        raise UserError(
            f"{folder} is only half prepared; run the same `python -m k3jax.prepare` again, with all shards"
        )
    for name in ("held_out", "max_patches") if manifest.totals.pictures else ("held_out",):
        if getattr(data, name) not in (None, own := getattr(manifest, name)):
            raise UserError(f"{folder} was prepared with --{name}={own}; pass --data.{name}=None, or prepare it again")
    sizes = file_sizes([path for path, *_ in manifest.megatron_files])
    for path, _, size in manifest.megatron_files:
        if sizes.get(path) != size:
            problem = "has changed in size" if path in sizes else "is missing"
            raise UserError(f"{folder} is an index of {path}, which {problem}; bring it back, or prepare it again")
    return manifest


def _standard_library() -> list[Input]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [
        top
        for top in root.iterdir()
        if top.name not in _NOT_BUILT_IN and not top.name.startswith(("_sysconfig", "config-"))
    ]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top]) if file.suffix == ".py"]
    return [
        local_input(str(file))
        for file in sorted(files)
        if _NOT_BUILT_IN.isdisjoint(file.relative_to(root).parts) and file.is_file()
    ]
