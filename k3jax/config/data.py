"""What a run trains on."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from k3jax.config.values import Count, Positive, Weight, Whole

HELD_OUT_SHARE, MAX_PATCHES = 0.01, 65_536  # the defaults
LONG_DOCUMENTS = tuple(2**power for power in range(12, 21))  # the lengths from which upsampling can start

Paths = Annotated[tuple[str, ...], BeforeValidator(lambda paths: (paths,) if isinstance(paths, str) else paths)]
HeldOut = Annotated[float, Field(gt=0, le=0.5)]


@dataclass(frozen=True, kw_only=True)
class Source:
    """One part of a mixture."""

    name: str
    paths: Paths  # prepared corpora, Megatron files or raw files: each a file, a folder or a glob
    weight: Weight | None = None  # relative to the other sources; by default all are weighted by their tokens
    stage_weights: dict[str, Weight] = field(default_factory=dict)  # in place of `weight`, by the stage's name
    text_field: str | None = None  # in place of the run's


@dataclass(frozen=True, kw_only=True)
class Data:
    paths: Paths = ()  # one source; with neither this nor `sources`, the built-in corpus
    sources: tuple[Source, ...] = ()
    tokenizer: str | None = None  # by default that of the run, its first weights or its corpora, or else bytes
    fit_vocabulary: bool = True  # a preset's own becomes the tokenizer's; --model.vocab_size turns this off
    # For raw files. A prepared corpus has its own.
    text_field: str = "text"
    image_field: str | None = None  # by default "images" or "image"; "" reads none
    format: Literal["text", "jsonl", "parquet"] | None = None  # by default from each file's name
    drop_bad_records: bool = False
    held_out: HeldOut | None = None  # of the documents
    max_patches: Annotated[Count, Field(ge=16, le=MAX_PATCHES)] | None = None  # larger images are shrunk
    cache: str | None = None  # where they are prepared

    @property
    def all_paths(self) -> tuple[str, ...]:
        return self.paths + tuple(path for source in self.sources for path in source.paths)


@dataclass(frozen=True, kw_only=True)
class Upsampling:
    """A stage draws each token of a long document `factor` times as often as the rest of its source."""

    min_tokens: Count = 65_536  # one of LONG_DOCUMENTS
    factor: Positive = 1


@dataclass(frozen=True, kw_only=True)
class PatchBudget:
    """Bounds on the images and clips of a stage, from which static shapes follow. A run raises them to its needs."""

    row: Whole = 0  # patches in a row, counting all of an item that its edge cuts; 0 means no images
    item: Whole = 0  # patches in one image or clip
    frames: Whole = 0  # in one item, each of whose tokens stands for 4 patches a frame
