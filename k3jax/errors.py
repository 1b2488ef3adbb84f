"""The ways in which a command ends early. Each prints as one line, and has its exit status."""

import difflib
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

CRASHED = 1  # a restart may help
# TensorStore's statuses for bytes that arrived and made no sense, or that are missing. The storage itself works.
DAMAGE_STATUSES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")


class UserError(ValueError):
    """Names the cause, and what to do about it."""

    status = 2  # a restart will not help


class Diverged(UserError):
    """Too many steps in a row were not finite."""


class StorageError(OSError):
    """A disk or a bucket failed."""


class Stopped(Exception):
    """All hosts saved `step` and stopped, because one got `signal`."""

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(f"Stopped, with step {step} saved. The same command resumes.")
        self.status = 128 + signal


def run_command(command: Callable[[Sequence[str]], object], arguments: Sequence[str]) -> int:
    """Its exit status."""
    gc.set_threshold(5000, 10, 100)  # imports and tracing make millions of objects, which Python would scan many times
    try:
        command(arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return UserError.status if isinstance(error, UserError | PermissionError) else CRASHED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def abort(message: str, status: int) -> NoReturn:
    """Ends the process now, from any thread."""
    try:
        os.write(2, f"error: {message}\n".encode())
    finally:
        os._exit(status)


def after(seconds: float, action: Callable[[], object]) -> threading.Timer:
    """Acts from another thread, unless it is cancelled or the process ends first."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def check_version(found: int, known: int, source: object) -> None:
    if found != known:
        raise UserError(f"{source} has format version {found}, and this k3jax reads {known}; upgrade k3jax")


def warn(message: str) -> None:
    print(f"WARNING: {message}", file=sys.stderr, flush=True)


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """The closest of `choices` as a question. If none is close, `otherwise` or else a list of them all."""
    options = list(choices)
    closest = difflib.get_close_matches(word, options, n=1)
    return f"did you mean {closest[0]}?" if closest else otherwise or f"choose from {', '.join(options)}"
