"""From a config file, a preset and flags to one checked `Config`. Later sources win."""

import dataclasses
import importlib.resources
import os
import re
import runpy
import traceback
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

import k3jax.config
from k3jax.config.checks import check_data, check_model, check_stages
from k3jax.config.presets import PRESETS, Preset
from k3jax.config.schema import Config
from k3jax.config.values import FROM_PRESET, complaint
from k3jax.errors import UserError, suggest

# Settings that flags may add.
NEW_SETTING = re.compile(r"data\.sources\.([\w-]+)\.(paths|weight|text_field|stage_weights\.[\w-]+)")
_CONFIG = TypeAdapter(Config)


def read_config_file(name: str) -> Config:
    """The `config` of a Python file. A bare name may also be one of the installed curricula."""
    installed = {path.name: path for path in Path(str(importlib.resources.files("curricula"))).glob("[!_]*.py")}
    path = Path(os.path.expanduser(name))
    if not path.is_file():
        if name not in installed:
            raise UserError(f"no config file {name}; {suggest(path.name, sorted(installed))}")
        path = installed[name]
    try:
        config = runpy.run_path(str(path)).get("config")
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {_explain(error)}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must set `config` to a k3jax.config.Config")
    return config


def find_preset(name: str) -> Preset:
    if str(name) not in PRESETS:
        raise UserError(f"no model preset {name!r}; {suggest(str(name), PRESETS)}")
    return PRESETS[name]


def resolve(config: Config, preset: Preset, overrides: Mapping[str, Any]) -> Config:
    """Fills in what the preset supplies, applies `overrides` by dotted name, and checks the result."""
    return unflatten(_merge(config, preset, overrides))


def draft(config: Config, overrides: Mapping[str, Any]) -> Config:
    """With the smallest preset, and only the checks that no preset changes. They need not wait for the devices."""
    return _build(_merge(config, PRESETS["nano"], overrides))


def check_with_any_preset(config: Config, overrides: Mapping[str, Any]) -> None:
    """If none would do, the smallest's error need not wait for the devices."""
    errors = []
    for preset in PRESETS.values():
        try:
            resolve(config, preset, overrides)
            return
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _merge(config: Config, preset: Preset, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the names of `overrides`, but no values."""
    settings = flatten(config)
    if config.model is FROM_PRESET:
        del settings["model"]
        settings |= flatten(preset.model, "model.")
    supplied = {"optimizer.peak_lr": preset.peak_lr, "mtp_weight": preset.mtp_weight}
    for name, value in (flatten(preset.budget, "budget.") | supplied).items():
        if settings.get(name) is FROM_PRESET:
            settings[name] = value
    if "model.vocab_size" in overrides:
        settings["data.fit_vocabulary"] = False
    for name, value in overrides.items():
        if source := NEW_SETTING.fullmatch(name):
            settings[f"data.sources.{source[1]}.name"] = source[1]
        elif name == "model.vision" and value == "None":
            settings = {other: value for other, value in settings.items() if not other.startswith(f"{name}.")}
        elif name not in settings:
            raise UserError(f"unknown flag --{name}; {_suggest_flag(name, list(settings))}")
        settings[name] = None if value == "None" else value
    return settings


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Settings by dotted name, as flags spell them and as runs store them. Stages and the like go by their names."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        name, value, kind = prefix + field.name, getattr(section, field.name), _section_type(field.type)
        if kind and typing.get_origin(field.type) is tuple:
            _check_names(name, value, kind)
            for member in value:
                settings |= flatten(member, f"{name}.{member.name}.")
        elif dataclasses.is_dataclass(value):
            if type(value) is not kind:
                raise UserError(f"{name} should be {getattr(kind, '__name__', '')}(...), not {value}")
            settings |= flatten(value, f"{name}.")
        elif isinstance(value, dict):
            settings |= {f"{name}.{key}": member for key, member in value.items()}
        else:
            settings[name] = value
    return settings


def unflatten(settings: Mapping[str, Any]) -> Config:
    config = _build(settings)
    check_model(config.model)
    return config


def nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted names to a dictionary for each section."""
    tree: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, field = name.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[field] = value
    return tree


def _build(settings: Mapping[str, Any]) -> Config:
    tree: dict[str, Any] = {"stages": {}} | nest(settings)
    try:
        config = _CONFIG.validate_python(_list_members(tree, Config))
    except ValidationError as error:
        first, path, node = error.errors()[0], [], tree
        for key in first["loc"]:
            if isinstance(node, dict):
                path.append(list(node)[key] if isinstance(key, int) else key)
                node = node.get(path[-1])  # type: ignore[assignment]
        if first["type"] == "missing":
            raise UserError(f"{'.'.join(path)} is not set") from None
        raise UserError(f"{'.'.join(path)} {complaint(error)}") from None
    flatten(config)  # a flag may have changed a name
    check_stages(config)
    check_data(config)
    return config if config.evidence_rows else _without_evidence_rows(config)


def _without_evidence_rows(config: Config) -> Config:
    stages = (dataclasses.replace(s, evidence=dataclasses.replace(s.evidence, share=0.0)) for s in config.stages)
    return dataclasses.replace(config, stages=tuple(stages))


def _section_type(annotation: Any) -> Any:
    """The dataclass in `X`, `X | None` or `tuple[X, ...]`, if there is one."""
    return next(filter(dataclasses.is_dataclass, (annotation, *typing.get_args(annotation))), None)


def _list_members(node: Any, kind: Any) -> Any:
    """`node`, with a list wherever `kind` has a tuple of named members."""
    if not (kind and isinstance(node, dict)):
        return node
    listed = dict(node)
    for field in dataclasses.fields(kind):
        inner = _section_type(field.type)
        if inner and typing.get_origin(field.type) is tuple:
            listed[field.name] = [_list_members(member, inner) for member in node.get(field.name, {}).values()]
        elif field.name in node:
            listed[field.name] = _list_members(node[field.name], inner)
    return listed


def _check_names(setting: str, members: Any, kind: type) -> None:
    if not (isinstance(members, tuple | list) and all(type(member) is kind for member in members)):
        raise UserError(f"{setting} must be a tuple of k3jax.config.{kind.__name__}")
    names = [str(member.name) for member in members]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"[\w-]+", name) for name in names):
        raise UserError(f"the names in {setting} must differ, and hold only letters, digits, - and _ (got {names})")


def _suggest_flag(name: str, settings: list[str]) -> str:
    in_a_section = [setting for setting in settings if setting.endswith(f".{name}") or setting.startswith(f"{name}.")]
    if in_a_section:
        return f"did you mean --{in_a_section[0]}?"
    commands = ("config", "model", "data", "stop_after_steps", "go_back_to", "skip_steps", "profile_steps")
    flags = [f"--{setting}" for setting in (*settings, *commands)]
    return suggest(f"--{name}", flags, otherwise="see --help for the settings")


def _explain(error: Exception) -> str:
    mistyped = re.match(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if mistyped and mistyped[1] in k3jax.config.__all__:
        fields = dataclasses.fields(getattr(k3jax.config, mistyped[1]))
        return f"{mistyped[1]} has no field {mistyped[2]}; {suggest(mistyped[2], (field.name for field in fields))}"
    return f"{type(error).__name__}: {error}"
