"""The shape of a model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from k3jax.config.values import Count, Positive, Whole


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    width: Annotated[Count, Field(multiple_of=2)]  # time is a sine and a cosine
    layers: Count
    heads: Count
    head_width: Annotated[Count, Field(multiple_of=4)]  # a pair turns by the column, and the next by the row
    mlp_width: Count
    table_side: Count = 64  # of the learned positions
    placeholder: Whole = 260  # the token that a picture's features replace; a run takes its tokenizer's


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: Count
    width: Count
    layers: Count
    residual_block: Count  # layers in a block of the attention residuals
    heads: Count
    kda_head_width: Count  # also the rank of the decay's projection
    query_rank: Count
    key_value_rank: Count
    content_key_width: Count  # the part of an MLA key that each head has for itself
    shared_key_width: Count
    value_width: Count
    dense_width: Count  # of the first layer's MLP
    experts: Count
    experts_per_token: Count
    latent_width: Count
    expert_width: Count
    shared_experts: Count = 2
    residuals: Literal["attention", "plain"] = "attention"  # plain ones are for ablations: K3 has none
    init_std: Positive = 0.02
    vision: VisionConfig | None = None  # a run without images leaves it out

    @property
    def mla_layers(self) -> tuple[int, ...]:
        """Every fourth layer, and the last."""
        return tuple(layer for layer in range(self.layers) if layer % 4 == 3 or layer == self.layers - 1)

    @property
    def residual_blocks(self) -> int:
        return -(-self.layers // self.residual_block)
