"""What a run trains on."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator, Field

from k3jax.config.values import Count, Positive, Weight, Whole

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
    # For raw files. A prepared corpus has its own.
    text_field: str = "text"
    held_out: HeldOut | None = None  # of the documents; 0.01 by default
    max_patches: Count | None = None  # larger images are shrunk
    cache: str | None = None  # where they are prepared


@dataclass(frozen=True, kw_only=True)
class Upsampling:
    """A stage draws each token of a long document `factor` times as often as the rest of its source."""

    min_tokens: Count = 65_536  # a power of two, from 4,096 to 1,048,576
    factor: Positive = 1


@dataclass(frozen=True, kw_only=True)
class PatchBudget:
    """Bounds on the images and clips of a stage, from which static shapes follow. A run raises them to its needs."""

    row: Whole = 0  # patches in a row, counting all of an item that its edge cuts; 0 means no images
    item: Whole = 0  # patches in one image or clip
    frames: Whole = 0  # in one item, each of whose tokens stands for 4 patches a frame
