"""Measures a model on held-out data: its loss by source and by position, and its accuracy on evidence tasks."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence

import msgspec

from k3jax.config import MeshShape
from k3jax.config.flags import CommandParser
from k3jax.errors import run_command
from k3jax.evaluate.request import MAX_LENGTH, Request
from k3jax.evaluate.table import describe
from k3jax.parallel.hosts import claim_gpu_memory, is_alone, is_leader, join_hosts, prepare_virtual_devices
from k3jax.weight_sources import find_weights


def parse_command(arguments: Sequence[str]) -> tuple[str, Request, bool]:
    """The weights' name, the request, and whether to print JSON."""
    parser = CommandParser("evaluate", __doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, one of its checkpoints (RUN/checkpoints/STEP), or a Hugging Face folder")
    add("--parts", metavar="NAME,...", help="any of text, positions and evidence; by default all")
    add("--lengths", metavar="N,...", help=f"tokens a row, up to {MAX_LENGTH:,}; by default those trained so far")
    add("--text_tokens", metavar="N", help="of text to score at each length; by default as in the run")
    add("--json", action="store_true", default=False, help="print JSON, in place of tables")
    add("--no_save", dest="save", action="store_false", default=True, help="do not add the result to the run")

    add = parser.add_argument_group("evidence").add_argument
    add("--tasks", metavar="NAME,...", help="of the stage, or built in; by default the stage's")
    add("--questions", metavar="N", help="for each task at each length; by default as in the run")
    add("--stage", metavar="NAME", help="whose settings the tasks have at all lengths; by default the checkpoint's")
    add("--facts", metavar="N", help="in a row, in place of the stage's")
    add("--symbols", metavar="N", help="keys, and values, in place of the stage's")
    add("--config", metavar="FILE", help="with the functions of your own tasks, or a Hugging Face folder's stages")

    add = parser.add_argument_group("data").add_argument
    add("--data", metavar="PATH", nargs="+", action="extend", help="in place of the run's: whatever it can train on")
    add("--all_text", action="store_true", help="draw from all documents, not only the held-out ones")
    add("--text_field", metavar="NAME", help="of JSON Lines and Parquet")
    add("--tokenizer", "--data.tokenizer", metavar="NAME", help="for a Hugging Face folder that holds none")

    add = parser.add_argument_group("devices").add_argument
    add("--dtype", choices=("float32", "bfloat16"), help="by default float32 on a CPU, otherwise bfloat16")
    for axis in dataclasses.fields(MeshShape):
        add(f"--mesh.{axis.name}", metavar="N", help="by default chosen for each length")
    add("--micro_batch_tokens", metavar="N", help="that a device takes at once, unless its part of one row is more")

    flags = vars(parser.parse_args(arguments))
    mesh = {name.removeprefix("mesh."): flags.pop(name) for name in list(flags) if name.startswith("mesh.")}
    name, as_json = flags.pop("run"), flags.pop("json")
    return name, Request.of(flags | {"mesh": mesh}), as_json


def evaluate(arguments: Sequence[str]) -> None:
    name, request, as_json = parse_command(arguments)
    if is_alone():
        from k3jax.evaluate.subject import Subject  # --help needs none of what it imports

        Subject.of(find_weights(name), request).check_data()
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")  # see `reuse_host_memory`
    claim_gpu_memory()
    prepare_virtual_devices()
    join_hosts()
    # Slow to import, so only once the flags are right.
    from k3jax.evaluate.evaluator import run_evaluation
    from k3jax.program_cache import keep_programs
    from k3jax.training.hardware import reuse_host_memory

    reuse_host_memory()
    with keep_programs():
        evaluation = run_evaluation(name, request)
    if is_leader():
        print(msgspec.json.encode(evaluation).decode() if as_json else describe(evaluation), flush=True)


if __name__ == "__main__":
    sys.exit(run_command(evaluate, sys.argv[1:]))
