"""The kernels of a run, each checked on the device before the first step."""

import dataclasses
from collections.abc import Callable

from k3jax.config import Compute, ModelConfig
from k3jax.errors import UserError, warn
from pallas_kernels import trials
from pallas_kernels.check import checked_tokens, choose_checked

TRIALS = {
    "kda_backend": trials.kda_trial,
    "convolution_backend": trials.convolution_trial,
    "residuals_backend": trials.residuals_trial,
    "attention_backend": trials.attention_trial,
    "experts_backend": trials.grouped_matmul_trial,
    "loss_backend": trials.loss_trial,
}


def check_kernels(model: ModelConfig, compute: Compute) -> Compute:
    """`compute` with every backend named, and passed on this device. Its type must be set."""
    return _choose_each(model, compute, lambda trial, name: choose_checked(trial, name, compute.interpret, warn))


def name_kernels(model: ModelConfig, compute: Compute) -> Compute:
    """The same without the check, for a device that is absent."""
    return _choose_each(model, compute, lambda trial, name: trial.backends.choose(name, trial.dtype, trial.widths))


def _choose_each(model: ModelConfig, compute: Compute, choose: Callable[[trials.Trial, str | None], str]) -> Compute:
    sizes = trials.Sizes(
        tokens=checked_tokens(),
        dtype=str(compute.dtype),
        heads=model.heads,
        kda_head_width=model.kda_head_width,
        key_width=model.content_key_width + model.shared_key_width,
        value_width=model.value_width,
        latent_width=model.latent_width,
        expert_width=model.expert_width,
        width=model.width,
        vocab_size=min(model.vocab_size, 8192 + model.vocab_size % 8192),  # the whole head might not fit one device
    )
    used = dict(TRIALS)
    if model.vision:
        sizes = dataclasses.replace(sizes, vision_heads=model.vision.heads, vision_head_width=model.vision.head_width)
        used["vision_attention_backend"] = trials.bidirectional_trial
    for setting, make_trial in used.items():
        try:
            chosen = choose(make_trial(sizes), getattr(compute, setting))
        except ValueError as error:
            raise UserError(f"compute.{setting}: {error}") from None
        compute = dataclasses.replace(compute, **{setting: chosen})  # type: ignore[arg-type]
    return compute
