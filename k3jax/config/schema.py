"""Every setting of a run, as frozen dataclasses. `loading` checks values against the annotations."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from k3jax.config.data import Data, PatchBudget, Upsampling
from k3jax.config.evidence import Evidence
from k3jax.config.model import ModelConfig
from k3jax.config.values import FROM_PRESET, BelowOne, Count, Fraction, Positive, Remat, Seconds


@dataclass(frozen=True, kw_only=True)
class Budget:
    tokens: Count = FROM_PRESET  # of all stages together
    batch_tokens: Count = FROM_PRESET  # of a step, rounded up to whole rows


@dataclass(frozen=True, kw_only=True)
class MeshShape:
    """A mesh has replica x fsdp x lcm(context, expert) devices. What is left unset is chosen for speed."""

    replica: Count | None = None  # copies of the weights
    fsdp: Count | None = None
    context: Count | None = None  # devices that share a row
    expert: Count | None = None  # devices that share the experts


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    seq_len: Count
    share: Positive  # of the budget's tokens, relative to the other stages
    batch_tokens: Count | None = None  # in place of the budget's
    evidence: Evidence = Evidence()
    long_documents: Upsampling = Upsampling()
    patches: PatchBudget = PatchBudget()
    # In place of the run's `mesh` and `compute` settings.
    mesh: MeshShape = MeshShape()
    remat: Remat | None = None
    micro_batch_tokens: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: Literal["muon", "adamw"] = "muon"
    peak_lr: Positive = FROM_PRESET
    warmup: BelowOne = 0.01  # of the budget's tokens
    floor: Fraction = 0.1  # of the peak, where the cosine ends
    weight_decay: Fraction = 0.1
    momentum: BelowOne = 0.95  # Muon's
    by_head: bool = True  # False has Muon take the query, key and value projections whole
    adam_b1: BelowOne = 0.9
    adam_b2: BelowOne = 0.95
    max_grad_norm: Positive = 1.0
    max_logit: Positive = 100.0  # QK-clip's threshold
    balancing: Literal["quantile", "sign", "none"] = "quantile"  # how the routers' biases are set
    sign_step: Positive = 1e-3  # by which the sign rule moves a bias


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How a step is computed. These change its result by rounding at most."""

    dtype: Literal["float32", "bfloat16"] | None = None  # float32 on a CPU, otherwise bfloat16
    remat: Remat | None = None  # by default the fastest that fits, as is the next
    micro_batch_tokens: Count | None = None  # the most that a device takes at once, unless its part of one row is more
    # Each operation's kernel. By default, the best that passes the check at the start of a run.
    kda_backend: str | None = None
    convolution_backend: str | None = None
    residuals_backend: str | None = None
    attention_backend: str | None = None
    vision_attention_backend: str | None = None
    experts_backend: str | None = None
    loss_backend: str | None = None
    interpret: bool = False  # run device kernels on the CPU


@dataclass(frozen=True, kw_only=True)
class Checkpointing:
    every_steps: Count = 250
    every_minutes: Positive = 30  # whichever comes first
    keep: Count = 3  # besides each stage's last


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a new run begins. Its optimiser state is always new."""

    weights: str | None = None  # a run, one of its checkpoints, or a folder in the Hugging Face layout
    stage: str | None = None  # leaves out the stages before it, and joins the schedule there


@dataclass(frozen=True, kw_only=True)
class Limits:
    """When a job gives up."""

    non_finite_steps: Count = 5  # in a row
    grace_seconds: Seconds = 300  # from SIGTERM or Ctrl-C to the end of the save
    step_seconds: Seconds | None = None  # by default ten times the usual, and at least 15 minutes
    setup_seconds: Seconds = 7200  # for the start, a compilation or a save
    lease_seconds: Annotated[Seconds, Field(ge=1)] = 60  # without a sign of life, until another job may take over


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    text_tokens: Annotated[Count, Field(ge=100)] = 2**20
    questions: Count = 512


@dataclass(frozen=True, kw_only=True)
class Logging:
    every_steps: Count = 10
    peak_flops: Positive | None = None  # of one device, for MFU; by default its maker's figure, if we know the chip
    report: bool = True  # a job ends by writing report.html
    wandb_project: str | None = None  # also logs to this project of Weights & Biases


@dataclass(frozen=True, kw_only=True)
class Config:
    stages: tuple[Stage, ...]
    until: str | None = None  # the last stage to run; the schedule spans all of them regardless
    preset: str | None = None
    workdir: Annotated[str, Field(min_length=1)] = "runs/k3"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: ModelConfig = FROM_PRESET
    mtp_weight: Fraction = 0.0  # of multi-token prediction's loss; 0 leaves its layer out
    evidence_rows: bool = True  # False trains every stage on text alone, and still evaluates its tasks
    start: Start = Start()
    budget: Budget = Budget()
    optimizer: Optimizer = Optimizer()
    data: Data = Data()
    mesh: MeshShape = MeshShape()
    compute: Compute = Compute()
    checkpoint: Checkpointing = Checkpointing()
    evaluation: Evaluation = Evaluation()
    logging: Logging = Logging()
    limits: Limits = Limits()
