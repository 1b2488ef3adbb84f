"""What an evaluation finds, as flat tables. Their JSON has the same names."""

from msgspec import Struct

FORMAT_VERSION = 1
HORIZON_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class Measured(Struct, frozen=True):
    """With its 95% confidence interval. A loss on a single document has none."""

    value: float
    low: float | None
    high: float | None


class TextLoss(Struct, frozen=True):
    length: int  # of the rows
    source: str | None  # None for all together
    loss: Measured  # in nats a token
    bits_per_byte: Measured | None  # None if no target is text
    tokens: int
    bytes: int
    documents: int


class PositionLoss(Struct, frozen=True):
    """Of the targets that were predicted from `first` to `last` tokens of their document."""

    length: int
    first: int
    last: int
    loss: Measured
    tokens: int
    documents: int


class DepthAccuracy(Struct, frozen=True):
    """Of the questions whose earliest evidence lies in this part of the row: 0 is its start, and 1 its end."""

    start: float
    stop: float
    accuracy: Measured
    chance: float
    questions: int


class TaskAccuracy(Struct, frozen=True):
    task: str
    length: int
    accuracy: Measured
    chance: float
    blanked: Measured | None  # the accuracy with black pictures, for a task that has any
    questions: int
    rows: int
    depths: list[DepthAccuracy]  # those fifths that have a question


class ExpertLoad(Struct, frozen=True):
    layer: int  # from 0
    load: list[float]  # each expert's tokens, as a multiple of the mean


class Horizons(Struct, frozen=True):
    """How many tokens a KDA channel's mean decay takes to shrink a memory to 1/e."""

    layer: int
    tokens: list[float]  # the HORIZON_QUANTILES of the layer's heads and channels


class MixWeights(Struct, frozen=True):
    """The mean weights of one attention-residual mixture. They add up to 1."""

    layer: int | None  # None for the final one
    sublayer: str  # "attention", "mlp" or "final"
    embedding: float
    blocks: list[float]  # of those that are closed, in order
    running: float  # the sum of the block that is still open


class Probes(Struct, frozen=True):
    """What the layers did on held-out text."""

    length: int
    tokens: int
    experts: list[ExpertLoad]
    horizons: list[Horizons]
    mixes: list[MixWeights]  # none with plain residuals


class Evaluation(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    step: int | None = None  # None for a Hugging Face folder, as are the next two
    stage: str | None = None  # whose settings the tasks have
    trained_length: int | None = None  # the longest rows up to that step
    text: list[TextLoss] = []
    positions: list[PositionLoss] = []
    evidence: list[TaskAccuracy] = []
    probes: Probes | None = None
