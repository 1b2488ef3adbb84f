"""Train until the 8K stage is done: the bulk of pretraining."""

from curricula import K3_STAGES
from k3jax.config import FROM_PRESET, Config

config = Config(stages=K3_STAGES, until="8k", mtp_weight=FROM_PRESET)
