"""Train until the 256K stage, which starts the cooldown, is done. Missing earlier stages run first."""

from curricula import K3_STAGES
from k3jax.config import FROM_PRESET, Config

config = Config(stages=K3_STAGES, until="256k", mtp_weight=FROM_PRESET)
