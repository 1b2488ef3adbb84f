"""What no single setting's type can tell: whether the settings fit together."""

from k3jax.config.data import LONG_DOCUMENTS
from k3jax.config.model import ModelConfig
from k3jax.config.presets import PRESETS
from k3jax.config.schema import Config
from k3jax.config.timeline import Timeline
from k3jax.errors import UserError, suggest

MAX_BATCH_TOKENS = 2**31 - 1  # routing counts are 32-bit


def check_stages(config: Config) -> None:
    if not (names := [stage.name for stage in config.stages]):
        raise UserError("stages must be a tuple of one or more k3jax.config.Stage")
    for setting, name in {"until": config.until, "start.stage": config.start.stage}.items():
        if name is not None and name not in names:
            raise UserError(f"{setting} names no stage (got {name!r}); {suggest(name, names)}")
    if config.start.stage and not config.start.weights:
        raise UserError("start.stage leaves out the earlier stages, so it needs --start.weights=RUN")
    if names.index(config.start.stage or names[0]) > names.index(config.until or names[-1]):
        raise UserError(f"start.stage ({config.start.stage}) comes after until ({config.until})")


def check_model(model: ModelConfig) -> None:
    if model.layers < 2:
        raise UserError("model.layers should be at least 2: the first has no experts, and the last no KDA")
    if model.experts_per_token >= model.experts:
        raise UserError(
            f"model.experts_per_token ({model.experts_per_token}) should be below model.experts ({model.experts})"
        )


def check_data(config: Config) -> None:
    data, names = config.data, [stage.name for stage in config.stages]
    if data.paths and data.sources:
        raise UserError("--data and data.sources are both set; add a source with --data.sources.NAME.paths=PATH")
    for source in data.sources:
        if not source.paths:
            raise UserError(f"data.sources.{source.name}.paths is empty")
        for name in source.stage_weights.keys() - names:
            raise UserError(f"data.sources.{source.name}.stage_weights names no stage {name}; {suggest(name, names)}")
    for stage in config.stages:
        weights = {source.name: source.stage_weights.get(stage.name, source.weight) for source in data.sources}
        if 0 < len(unset := [name for name, weight in weights.items() if weight is None]) < len(weights):
            raise UserError(f"in stage {stage.name}, the source {unset[0]} has no weight; give one to all or to none")
        if set(weights.values()) == {0}:
            raise UserError(f"in stage {stage.name}, every source has weight 0")
        if (least := stage.long_documents.min_tokens) not in LONG_DOCUMENTS:
            lengths = f"a power of two from {LONG_DOCUMENTS[0]} to {LONG_DOCUMENTS[-1]}"
            raise UserError(f"stages.{stage.name}.long_documents.min_tokens should be {lengths} (got {least})")


def check_sizes(config: Config) -> None:
    """Only training is bound by these: a plan is not."""
    if not config.data.all_paths and config.preset and PRESETS[config.preset].needs_data:
        raise UserError(
            f"the {config.preset} preset is too large for the built-in corpus; pass --data=PATH, or --model=small"
        )
    for phase in Timeline(config).phases:
        if phase.batch_tokens > MAX_BATCH_TOKENS:
            raise UserError(
                f"stage {phase.stage.name} has {phase.batch_tokens} tokens a step; the limit is {MAX_BATCH_TOKENS}"
            )
