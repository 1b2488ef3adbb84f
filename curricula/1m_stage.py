"""Train until the 1M stage, the last, is done. Missing earlier stages run first."""

from curricula import K3_STAGES
from k3jax.config import FROM_PRESET, Config

config = Config(stages=K3_STAGES, until="1m", mtp_weight=FROM_PRESET)
