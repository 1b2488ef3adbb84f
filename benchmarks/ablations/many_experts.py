"""K3's 896 experts, and 16 a token, at a small width."""

from dataclasses import replace

from benchmarks.ablations.text import config as text
from k3jax.config import PRESETS, Budget

config = replace(
    text,
    model=replace(PRESETS["nano"].model, layers=2, experts=896, experts_per_token=16, latent_width=16, expert_width=16),
    budget=Budget(tokens=200 * 4096, batch_tokens=4096),
)
