"""Model sizes, each with a token budget, a batch and a learning rate.

Only `k3`'s shape comes from Moonshot. The other shapes, and every budget and rate, are ours.
"""

from dataclasses import dataclass, replace

from k3jax.config.model import ModelConfig, VisionConfig
from k3jax.config.schema import Budget

BYTE_VOCABULARY = 384


@dataclass(frozen=True)
class Preset:
    model: ModelConfig
    budget: Budget
    peak_lr: float
    mtp_weight: float = 0.0  # for a config that asks for the preset's
    needs_data: bool = False  # too large to be worth training on the built-in corpus


K3 = ModelConfig(
    vocab_size=163_840,
    width=7168,
    layers=93,
    residual_block=12,
    heads=96,
    kda_head_width=128,
    query_rank=1536,
    key_value_rank=512,
    content_key_width=128,
    shared_key_width=64,
    value_width=128,
    dense_width=33_792,
    experts=896,
    experts_per_token=16,
    latent_width=3584,
    expert_width=3072,
    vision=VisionConfig(width=1024, layers=27, heads=12, head_width=128, mlp_width=4096, placeholder=163_605),
)

NANO = ModelConfig(
    vocab_size=BYTE_VOCABULARY,
    width=64,
    layers=4,
    residual_block=2,
    heads=2,
    kda_head_width=32,
    query_rank=32,
    key_value_rank=32,
    content_key_width=32,
    shared_key_width=16,
    value_width=32,
    dense_width=128,
    experts=16,
    experts_per_token=2,
    latent_width=32,
    expert_width=32,
    vision=VisionConfig(width=32, layers=1, heads=1, head_width=32, mlp_width=64, table_side=8),
)


def _tower(*, width: int, layers: int) -> VisionConfig:
    return VisionConfig(width=width, layers=layers, heads=width // 128, head_width=128, mlp_width=4 * width)


def _scaled_k3(
    *, width: int, layers: int, residual_block: int, experts: int, experts_per_token: int, vision: VisionConfig
) -> ModelConfig:
    """K3's heads and proportions at another size."""
    return replace(
        K3,
        vocab_size=BYTE_VOCABULARY,
        width=width,
        layers=layers,
        residual_block=residual_block,
        heads=width // 128,
        query_rank=width // 4,
        key_value_rank=min(width // 4, 512),
        dense_width=4 * width,
        experts=experts,
        experts_per_token=experts_per_token,
        latent_width=width // 2,
        expert_width=width // 2,
        vision=vision,
    )


# From small to large: a laptop CPU, one accelerator, one host, a pod, and the real thing.
PRESETS = {
    "nano": Preset(NANO, Budget(tokens=20 * 10**6, batch_tokens=2**13), peak_lr=4e-3),
    "small": Preset(
        _scaled_k3(
            width=1024, layers=13, residual_block=4, experts=32, experts_per_token=4, vision=_tower(width=256, layers=6)
        ),
        Budget(tokens=3 * 10**9, batch_tokens=2**18),
        peak_lr=2e-3,
    ),
    "medium": Preset(
        _scaled_k3(
            width=2048,
            layers=25,
            residual_block=4,
            experts=96,
            experts_per_token=8,
            vision=_tower(width=512, layers=12),
        ),
        Budget(tokens=10**11, batch_tokens=2**21),
        peak_lr=8e-4,
        mtp_weight=0.3,
        needs_data=True,
    ),
    "large": Preset(
        _scaled_k3(
            width=4096,
            layers=49,
            residual_block=8,
            experts=256,
            experts_per_token=8,
            vision=_tower(width=768, layers=18),
        ),
        Budget(tokens=2 * 10**12, batch_tokens=2**23),
        peak_lr=4e-4,
        mtp_weight=0.3,
        needs_data=True,
    ),
    "k3": Preset(K3, Budget(tokens=15 * 10**12, batch_tokens=2**25), peak_lr=2e-4, mtp_weight=0.3, needs_data=True),
}
