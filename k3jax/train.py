"""Trains Kimi K3 through its curriculum. The same command always resumes."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence

from k3jax.config import Config
from k3jax.config.checks import check_sizes
from k3jax.config.flags import Check, ConfigParser, whole_number
from k3jax.errors import CRASHED, Stopped, UserError, after, run_command
from k3jax.parallel.hosts import claim_gpu_memory, is_alone, is_leader, join_hosts, prepare_virtual_devices
from k3jax.preflight import check_inputs
from k3jax.preset_choice import inherited_preset, preset_for_devices
from k3jax.training.resuming import Request

SECONDS_TO_EXIT = 5


def parse_command(arguments: Sequence[str], check: Check | None = None) -> tuple[Config, Request]:
    parser = ConfigParser("train", __doc__, "the run's own, or else the largest that fits, or on a CPU nano")
    add, step = parser.add_argument, whole_number(1)
    add("--workdir", metavar="DIR", help="where the run's checkpoints and metrics go: a folder, or gs://BUCKET/FOLDER")
    parser.add_data_flag()
    add("--stop_after_steps", metavar="N", type=step, help="save and exit when the run reaches step N")
    add("--go_back_to", metavar="STEP", type=step, help="once: continue from this checkpoint, and delete later ones")
    add("--skip_steps", metavar="FIRST-LAST", type=_steps, action="append", help="leave out these steps' batches")
    add("--profile_steps", metavar="FIRST-LAST", type=_steps, default=range(0), help="profile these, for TensorBoard")
    flags = parser.read_flags(arguments)
    request = Request(flags.stop_after_steps, flags.go_back_to, tuple(flags.skip_steps or ()), flags.profile_steps)
    return parser.read_config(flags, preset_for_devices, inherited_preset, check), request


def _steps(text: str) -> range:
    ends = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", text)
    if not ends or not (steps := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        raise argparse.ArgumentTypeError(f"should be a step, or the first and the last as in 100-120 (got {text})")
    return steps


def _train(arguments: Sequence[str]) -> None:
    try:
        join_hosts()
        config, request = parse_command(arguments, check_inputs if is_alone() else None)
        if is_alone():
            check_sizes(config)
        # Slow to import, so only once the flags are right.
        from k3jax.training.hardware import reuse_host_memory
        from k3jax.training.loop import train

        reuse_host_memory()
        train(config, request)
    except (UserError, OSError):
        logging.disable()  # or Orbax's other tasks would bury the error's line
        warnings.simplefilter("ignore")
        raise


def main(arguments: Sequence[str]) -> int:
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")  # see `reuse_host_memory`
    claim_gpu_memory()
    prepare_virtual_devices()
    try:
        return run_command(_train, arguments)
    except Stopped as stop:
        if is_leader():
            print(stop)
        return stop.status


if __name__ == "__main__":
    status = CRASHED
    try:
        status = main(sys.argv[1:])
    finally:
        # An orderly exit waits for compilations, and for hosts that may never come.
        sys.stdout.flush()
        if status:
            after(SECONDS_TO_EXIT, lambda: os._exit(status))
    sys.exit(status)
