"""The preset of a config that names none: its stored run's, its first weights', or the one for the devices."""

import math
from dataclasses import replace

from k3jax.config import PRESETS, Config, ModelConfig
from k3jax.config.presets import Preset
from k3jax.storage import Folder
from k3jax.training.workdir import Run, read_run
from k3jax.weight_sources import WeightSource, find_weights


def inherited_preset(config: Config) -> tuple[str | None, Preset] | None:
    """A stored run keeps its own, so that other hardware never changes the choice. First weights bring theirs."""
    if stored := read_run(Folder(config.workdir)):
        return stored.config.preset, _preset_of_run(stored)
    if config.start.weights is not None:
        return _preset_of_weights(find_weights(config.start.weights))
    return None


def preset_for_devices() -> str:
    from k3jax.training.hardware import default_preset  # it needs JAX

    return default_preset()


def _preset_of_run(run: Run) -> Preset:
    return Preset(run.config.model, run.config.budget, run.config.optimizer.peak_lr, run.config.mtp_weight)


def _preset_of_weights(source: WeightSource) -> tuple[str | None, Preset]:
    """For a run that starts from them. Released weights get the budget and rate of the preset nearest in size.

    Weights without a tower get that preset's, which a run without images leaves out again.
    """
    model = source.model
    name = min(PRESETS, key=lambda name: abs(math.log(_rough_size(PRESETS[name].model) / _rough_size(model))))
    nearest = PRESETS[name]
    with_tower = replace(model, vision=model.vision or nearest.model.vision)
    if source.run:
        return source.run.config.preset, replace(_preset_of_run(source.run), model=with_tower)
    is_same = replace(nearest.model, vocab_size=model.vocab_size, vision=model.vision, init_std=model.init_std) == model
    return name if is_same else None, replace(nearest, model=with_tower)


def _rough_size(model: ModelConfig) -> int:
    """The parameters of the experts and of attention. An exact count would have to wait for JAX."""
    return model.layers * (3 * model.experts * model.latent_width * model.expert_width + 5 * model.width**2)
