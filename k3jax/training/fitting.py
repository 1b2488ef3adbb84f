"""A config's data, opened, and the settings that follow from it: the vocabulary and the room for images."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from k3jax.config import PRESETS, Config, PatchBudget, Stage
from k3jax.corpus.manifest import Totals, digest
from k3jax.data.patches import QUAD
from k3jax.data.pipeline import Pipeline
from k3jax.data.sources import Holdings, find_sources, open_source, user_cache
from k3jax.errors import UserError
from k3jax.evidence.course import Course
from k3jax.parallel.hosts import check_same_on_all_hosts, on_all_hosts
from k3jax.storage import GCS, Folder
from k3jax.tokenizers import Bytes, Tokenizer, load_tokenizer, stored_tokenizer
from k3jax.training.workdir import CORPORA, OWN_FILES, Run, saved_tokenizer


class Loaded(NamedTuple):
    config: Config  # fitted
    pipeline: Pipeline
    fingerprint: str  # of all sources


def load_data(config: Config, stored: Run | None = None, say: Callable[[str], None] = print) -> Loaded:
    """All hosts call it. `stored` is what the work directory holds."""
    workdir, data = Folder(config.workdir), config.data
    own = [str(Folder(data.cache or user_cache())), *(workdir / name.removesuffix("/") for name in OWN_FILES)]
    holdings = on_all_hosts(lambda: find_sources(data, skip=own))
    tokenizer = on_all_hosts(lambda: _choose_tokenizer(config, stored, holdings.values()))
    check_same_on_all_hosts({"the tokenizer's fingerprint": tokenizer.fingerprint})
    config = _fit_vocabulary(config, tokenizer, stored)
    courses = _make_courses(config, tokenizer)  # refuses bad tasks before the slow part

    # So that a new machine need not download and prepare it all again.
    in_bucket = any(path.startswith(GCS) for path in data.all_paths)
    cache = data.cache or (workdir / CORPORA.removesuffix("/") if in_bucket and not workdir.local else user_cache())
    sources = {name: open_source(holdings[name], tokenizer, cache, say) for name in sorted(holdings)}
    fingerprint = digest({name: [c.manifest.fingerprint for c in corpora] for name, corpora in sources.items()})
    check_same_on_all_hosts({"the corpus's fingerprint": fingerprint})
    totals = Totals.of(corpus.manifest.totals for corpora in sources.values() for corpus in corpora)
    config = _fit_to_pictures(config, tokenizer, courses, totals)
    return Loaded(config, Pipeline(config, sources, tokenizer, courses), fingerprint)


def fit_without_data(config: Config) -> Config:
    """For a plan. Unless a tokenizer is named, the model's vocabulary stands."""
    tokenizer: Tokenizer = Bytes()
    if config.data.tokenizer is not None:
        tokenizer = load_tokenizer(config.data.tokenizer)
        config = _fit_vocabulary(config, tokenizer, stored=None)
    return _fit_to_pictures(config, tokenizer, _make_courses(config, tokenizer), Totals.of([]))


def _fit_vocabulary(config: Config, tokenizer: Tokenizer, stored: Run | None) -> Config:
    """A preset's own becomes the tokenizer's, but never falls below that of weights which exist. Any other stands."""
    size, preset = config.model.vocab_size, PRESETS.get(config.preset or "")
    if config.data.fit_vocabulary and preset and size == preset.model.vocab_size:
        existing = stored.config.model.vocab_size if stored else size if config.start.weights else 0
        size = max(tokenizer.vocab_size, existing)
    if size < tokenizer.vocab_size:
        raise UserError(f"model.vocab_size is below the tokenizer's {tokenizer.vocab_size} (got {size})")
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=size))


def _make_courses(config: Config, tokenizer: Tokenizer) -> list[Course]:
    """A model without a vision tower does without the tasks that have pictures."""
    stages = config.stages if config.model.vision else [_with_pictures(stage, False) for stage in config.stages]
    return [Course(stage, tokenizer, config.seed) for stage in stages]


def _fit_to_pictures(config: Config, tokenizer: Tokenizer, courses: Sequence[Course], totals: Totals) -> Config:
    """A run without any leaves out the tower."""
    vision = config.model.vision
    if totals.pictures and not vision:
        raise UserError(f"the data has {totals.pictures:,} pictures, but model.vision is None; pass --model=PRESET")
    stages = tuple(_fit_stage(stage, course, totals) for stage, course in zip(config.stages, courses, strict=True))
    has_pictures = any(stage.patches.row for stage in stages)
    vision = dataclasses.replace(vision, placeholder=tokenizer.media.pad) if vision and has_pictures else None
    return dataclasses.replace(config, stages=stages, model=dataclasses.replace(config.model, vision=vision))


def _fit_stage(stage: Stage, course: Course, totals: Totals) -> Stage:
    tasks = course.patches
    # At worst a row is all pictures, and each of its edges cuts the largest.
    row = QUAD * totals.most_frames * stage.seq_len + 2 * totals.most_patches + tasks.row
    patches = PatchBudget(
        row=max(stage.patches.row, row),
        item=max(stage.patches.item, tasks.item, totals.most_patches),
        frames=max(stage.patches.frames, tasks.frames, totals.most_frames),
    )
    return dataclasses.replace(_with_pictures(stage, bool(course.picture_tasks)), patches=patches)


def _with_pictures(stage: Stage, pictures: bool) -> Stage:
    return dataclasses.replace(stage, evidence=dataclasses.replace(stage.evidence, pictures=pictures))


def _choose_tokenizer(config: Config, stored: Run | None, sources: Iterable[Holdings]) -> Tokenizer:
    """The run, its first weights, the flag and every prepared corpus must agree."""
    name, weights = config.data.tokenizer, config.start.weights
    claims: dict[str, Tokenizer] = {}
    if stored:
        claims[f"the run in {config.workdir}"] = stored_tokenizer(Folder(config.workdir), stored.tokenizer)
    elif weights and (theirs := saved_tokenizer(weights)):
        claims[f"the model in {weights}"] = theirs
    if name is not None and not (stored and name == stored.config.data.tokenizer):  # a resume needs no download
        claims["data.tokenizer"] = load_tokenizer(name)
    records: dict[str, Mapping[str, str]] = {owner: tokenizer.record for owner, tokenizer in claims.items()}
    for folder, manifest in (found for source in sources for found in source.prepared.items()):
        records[f"the corpus {folder}"] = manifest.tokenizer
        claims = claims or {folder: stored_tokenizer(Folder(folder), manifest.tokenizer)}
    owners = list(records)
    for other in owners[1:]:
        if records[other]["fingerprint"] != records[owners[0]]["fingerprint"]:
            first, second = ("{name} ({fingerprint})".format(**records[owner]) for owner in (owners[0], other))
            raise UserError(f"{owners[0]} has the tokenizer {first}, but {other} has {second}; they must be the same")
    if weights and not claims:
        raise UserError(f"{weights} holds no tokenizer; name the one that its model reads with --data.tokenizer")
    return next(iter(claims.values()), Bytes())
