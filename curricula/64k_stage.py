"""Train until the 64K stage, which ends pretraining, is done. Missing earlier stages run first."""

from curricula import K3_STAGES
from k3jax.config import FROM_PRESET, Config

config = Config(stages=K3_STAGES, until="64k", mtp_weight=FROM_PRESET)
