"""Lists the commands."""

import importlib
import sys

from k3jax.errors import UserError

COMMANDS = ("prepare", "show", "plan", "train", "evaluate.__main__", "report", "generate.__main__", "convert")

if __name__ == "__main__":
    print("usage: python -m k3jax.COMMAND --help\n")
    for module in COMMANDS:
        print(f"  {module.partition('.')[0]:10}{importlib.import_module(f'k3jax.{module}').__doc__}")
    sys.exit(0 if sys.argv[1:] in ([], ["-h"], ["--help"]) else UserError.status)
