"""From the sums of `k3jax.model.probes` to expert loads, memory horizons and attention-residual weights."""

import numpy as np

from k3jax.config import ModelConfig
from k3jax.evaluation.results import HORIZON_QUANTILES, ExpertLoad, Horizons, MixWeights, Probes
from k3jax.model.probes import Activity

MAX_HORIZON = 1e12  # for a channel that never decays: JSON has no infinity


def describe_layers(activity: Activity, model: ModelConfig, length: int) -> Probes:
    tokens, loads = int(activity.tokens), np.asarray(activity.loads)
    experts = [ExpertLoad(layer, (load / load.mean()).tolist()) for layer, load in enumerate(loads, start=1)]
    kda_layers = [layer for layer in range(model.layers) if layer not in model.mla_layers]
    by_channel = 1 / np.maximum(-np.asarray(activity.log_decays) / tokens, 1 / MAX_HORIZON)
    horizons = [
        Horizons(layer, np.quantile(channels, HORIZON_QUANTILES).tolist())
        for layer, channels in zip(kda_layers, by_channel, strict=True)
    ]
    means = [] if activity.mixes is None else (np.asarray(activity.mixes) / tokens).tolist()
    return Probes(length, tokens, experts, horizons, [_mix(model, *numbered) for numbered in enumerate(means)])


def _mix(model: ModelConfig, number: int, weights: list[float]) -> MixWeights:
    """The stream's first block is the embedding."""
    layer, is_mlp = divmod(number, 2)
    if not number:  # the running sum is still the embedding
        return MixWeights(0, "attention", weights[-1], [], 0.0)
    blocks = weights[1 : -(-(layer + is_mlp) // model.residual_block)]
    if layer == model.layers:
        return MixWeights(None, "final", weights[0], blocks, weights[-1])
    return MixWeights(layer, "mlp" if is_mlp else "attention", weights[0], blocks, weights[-1])
