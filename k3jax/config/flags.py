"""The command-line flags that choose a config, which several commands share."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from k3jax.config.loading import check_with_any_preset, draft, find_preset, flatten, read_config_file, resolve
from k3jax.config.presets import PRESETS, Preset
from k3jax.config.schema import Config
from k3jax.config.values import FROM_PRESET
from k3jax.errors import UserError, suggest

# From a run's other settings, the preset that it has inherited, with its name if it has one.
Inherited = Callable[[Config], tuple[str | None, Preset] | None]
Check = Callable[[Config], None]  # of what no preset changes


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        super().__init__(f"python -m k3jax.{command}", description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


class ConfigParser(CommandParser):
    """A command adds its own flags. `--workdir` overrides that setting, and `--stage` must name a stage."""

    def __init__(self, command: str, description: str | None, default_preset: str = "the largest that fits") -> None:
        epilog = "Any setting can be given as --section.field=VALUE. With --config, --help lists them all."
        super().__init__(command, description, epilog=epilog, add_help=False)
        self.add_argument("-h", "--help", action="store_true", help="show this text")
        self.add_argument("--config", metavar="FILE", help="a config file, such as quickstart.py or 1m_stage.py")
        presets = f"{', '.join(PRESETS)}; by default {default_preset}"
        self.add_argument("--model", dest="preset", metavar="PRESET", help=presets)

    def add_data_flag(self) -> None:
        kinds = "prepared corpora, Megatron files, or text, JSON Lines and Parquet: files, folders or globs"
        self.add_argument("--data", dest="data.paths", metavar="PATH", nargs="+", action="extend", help=kinds)

    def read_flags(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags, rest = self.parse_known_args(arguments)
        named = {name: vars(flags).get(name) for name in ("preset", "workdir", "data.paths")}
        flags.overrides = _parse_overrides(rest)
        if flags.help:
            self.print_help()
            if not flags.config:
                self.exit()
        if not flags.config:
            mistyped = f" (got --{next(iter(flags.overrides))})" if flags.overrides else ""
            self.error(f"--config is needed{mistyped}, such as --config=quickstart.py")
        flags.overrides |= {name: value for name, value in named.items() if value is not None}
        return flags

    def read_config(
        self,
        flags: argparse.Namespace,
        choose_preset: Callable[[], str],
        inherited: Inherited | None,
        check: Check | None,
    ) -> Config:
        """`choose_preset` serves a run that neither names nor inherits one. It is slow, so `check` comes first."""
        config, overrides = read_config_file(flags.config), flags.overrides
        if "preset" in overrides:
            config = dataclasses.replace(config, model=FROM_PRESET)
        name = overrides.get("preset", config.preset)
        if name is None and flags.help:
            name = "nano"  # the real choice would claim the devices
        preset = None if name is None else find_preset(name)
        early = draft(config, overrides)
        stages = [stage.name for stage in early.stages]
        if vars(flags).get("stage") not in (None, *stages):
            raise UserError(f"--stage names no stage (got {flags.stage!r}); {suggest(flags.stage, stages)}")
        if check and not flags.help:
            check(early)
        if preset is None and inherited and (found := inherited(early)):
            name, preset = found
        if preset is None:
            check_with_any_preset(config, overrides)
            preset = PRESETS[name := choose_preset()]
        config = resolve(config, preset, overrides | {"preset": name})
        if flags.help:
            print("", *(f"  --{name}={value}" for name, value in flatten(config).items()), sep="\n")
            self.exit()
        return config


def whole_number(least: int) -> Callable[[str], int]:
    """A flag's type."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"should be a whole number of at least {least} (got {text})")
        return int(text)

    return parse


def _parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    overrides = {}
    words = iter(arguments)
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            raise UserError(f"unexpected argument {word!r}; write settings as --section.field=VALUE")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} has no value; write settings as --section.field=VALUE, and see --help for them")
        overrides[name] = value
    return overrides
