"""Continues prompts with a model. One text is streamed; several are printed as JSON lines."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from k3jax.config.flags import CommandParser
from k3jax.errors import UserError, run_command
from k3jax.generation.options import Options
from k3jax.parallel.hosts import (
    claim_gpu_memory,
    is_leader,
    join_hosts,
    on_all_hosts,
    on_leader,
    prepare_virtual_devices,
)
from k3jax.weight_sources import find_weights

GENERATOR_FLAGS = ("tokenizer", "dtype", "group_size", "chunk_tokens", "max_patches")


def parse_command(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The flags, and the checked settings of `Options` among them."""
    parser = CommandParser("generate", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, one of its checkpoints, or a Hugging Face folder")

    order = "Each text is a prompt. Pictures join the next one, or else the last."
    add = parser.add_argument_group("prompts", order).add_argument
    part: dict[str, Any] = {"dest": "parts", "action": "append", "default": []}
    add("--prompt", metavar="TEXT", **part, help="repeat it for a batch")
    add("--prompt_file", metavar="FILE", type=_read_text, **part, help="a prompt in UTF-8")
    add("--image", metavar="FILE", type=_existing_file, **part, help="an image")
    add("--clip", metavar="FRAME", type=_existing_file, nargs="+", **part, help="two to four images of one size")
    add("--tokenizer", metavar="NAME", help="bytes, a path or a model on the Hugging Face Hub; by default RUN's own")
    add("--max_patches", metavar="N", type=int, help="shrink larger pictures; by default to RUN's largest")

    add = parser.add_argument_group("sampling").add_argument
    add("--max_tokens", metavar="N", type=int, help=f"new tokens for each text; {Options.max_tokens} by default")
    add("--temperature", metavar="X", type=float, help="1 by default; 0 takes the likeliest token")
    add("--top_k", metavar="N", type=int, help="sample among the N likeliest tokens")
    add("--top_p", metavar="X", type=float, help="sample among the likeliest tokens whose probabilities add up to X")
    add("--seed", metavar="N", type=int, help="by default that of --state, or else 0")
    add("--stop", metavar="ID", type=int, nargs="*", help="tokens that end a text; by default the end of a document")
    add("--json", action="store_true", help="print JSON lines, with ids and log-probabilities, even for one text")

    add = parser.add_argument_group("saving and continuing").add_argument
    add("--save_state", metavar="FILE", help="a new file for the decode state, on a disk or in GCS")
    add("--state", metavar="FILE", help="continue its texts, with no prompts or with one for each")
    add("--capacity", metavar="N", type=int, help="the most tokens of a text; by default --state's, or enough")

    add = parser.add_argument_group("devices").add_argument
    add("--dtype", choices=("float32", "bfloat16"), help="by default float32 on a CPU, otherwise bfloat16")
    add("--group_size", metavar="N", type=int, help="devices that split the heads; by default up to a host or a slice")
    add("--chunk_tokens", metavar="N", type=int, help="prompt tokens that a group reads at once; by default 1 to 2048")

    flags = parser.parse_args(arguments)
    if not flags.state and not flags.parts:
        parser.error("give --prompt=TEXT, or a --state to continue")
    if not flags.state and [""] in group_parts(flags.parts):
        raise UserError("a prompt is empty; the model needs a first token")
    names = [field.name for field in dataclasses.fields(Options)]
    settings = {name: vars(flags)[name] for name in names if vars(flags)[name] is not None}
    Options(**settings)
    return flags, settings


def _read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8 ({error})") from None


def _existing_file(path: str) -> Path:
    if not os.path.exists(os.path.expanduser(path)):
        raise argparse.ArgumentTypeError(f"there is no file {path}")
    return Path(path)


def group_parts(parts: Sequence[Any]) -> list[list[Any]]:
    """Each text ends a prompt, but for the last."""
    ends = [index + 1 for index, part in enumerate(parts) if isinstance(part, str)][:-1]
    return [list(parts[start:stop]) for start, stop in itertools.pairwise([0, *ends, len(parts)])]


def generate(arguments: Sequence[str]) -> None:
    flags, settings = parse_command(arguments)
    find_weights(flags.run)  # a mistyped name need not wait for the devices
    claim_gpu_memory()
    prepare_virtual_devices()
    join_hosts()
    from k3jax.program_cache import keep_programs  # slow to import, so only once the flags are right

    with keep_programs():
        _continue_texts(flags, settings)


def _continue_texts(flags: argparse.Namespace, settings: dict[str, Any]) -> None:
    from k3jax.generation.generator import Generator
    from k3jax.generation.state import State
    from k3jax.generation.state_file import check_absent

    if flags.save_state is not None:
        on_leader(lambda: check_absent(flags.save_state))
    state = None if flags.state is None else on_all_hosts(lambda: State.load(flags.state))
    generator = Generator(flags.run, **{name: vars(flags)[name] for name in GENERATOR_FLAGS})
    if generator.tokenizer is None:
        raise UserError(f"{flags.run} has no tokenizer; name one with --tokenizer")
    prompts = group_parts(flags.parts) if flags.parts else None
    streams = is_leader() and not flags.json and len(state.texts if state else prompts or ()) == 1
    on_token = (lambda _row, _token, piece: print(piece, end="", flush=True)) if streams else None
    result = generator.generate(prompts, state=state, on_token=on_token, **settings)
    if streams:
        print(flush=True)
    elif is_leader():
        for row in zip(result.texts, result.tokens, result.log_probs, result.ended, strict=True):
            print(json.dumps(dict(zip(("text", "tokens", "log_probs", "ended"), row, strict=True))), flush=True)
    if flags.save_state is not None:
        result.state.save(flags.save_state)


if __name__ == "__main__":
    sys.exit(run_command(generate, sys.argv[1:]))
