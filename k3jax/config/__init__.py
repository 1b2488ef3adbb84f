"""What a config file needs. Nothing in this package imports JAX."""

from k3jax.config.data import Data, PatchBudget, Source, Upsampling
from k3jax.config.evidence import Evidence, Task
from k3jax.config.model import ModelConfig, VisionConfig
from k3jax.config.presets import PRESETS
from k3jax.config.schema import (
    Budget,
    Checkpointing,
    Compute,
    Config,
    Evaluation,
    Limits,
    Logging,
    MeshShape,
    Optimizer,
    Stage,
    Start,
)
from k3jax.config.values import FROM_PRESET

__all__ = [
    "FROM_PRESET",
    "PRESETS",
    "Budget",
    "Checkpointing",
    "Compute",
    "Config",
    "Data",
    "Evaluation",
    "Evidence",
    "Limits",
    "Logging",
    "MeshShape",
    "ModelConfig",
    "Optimizer",
    "PatchBudget",
    "Source",
    "Stage",
    "Start",
    "Task",
    "Upsampling",
    "VisionConfig",
]
