"""Tokenises, deduplicates and shuffles text, JSON Lines, Parquet and Megatron files. The same command continues."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing

from k3jax.config.data import HELD_OUT_SHARE, MAX_PATCHES
from k3jax.config.flags import CommandParser, whole_number
from k3jax.errors import UserError, run_command

SECONDS_BETWEEN_LOOKS = 5


def prepare(arguments: Sequence[str]) -> None:
    parser = CommandParser("prepare", __doc__)
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="+", help="files, folders or globs, on a disk or under gs://")
    add("--out", metavar="DIR", required=True, help="a new folder for the corpus, on a disk or under gs://")
    add(
        "--tokenizer",
        default="bytes",
        metavar="NAME_OR_PATH",
        help="bytes (the default), a file, a folder or a Hub model",
    )
    add("--text_field", default="text", metavar="NAME", help="of JSON Lines and Parquet records; text by default")
    add("--image_field", metavar="NAME", help="by default images or image; '' reads none")
    add("--format", choices=["text", "jsonl", "parquet"], help="of all files; by default from each one's name")
    add(
        "--held_out",
        type=float,
        default=HELD_OUT_SHARE,
        metavar="SHARE",
        help="of the documents; %(default)s by default",
    )
    add(
        "--max_patches",
        type=int,
        default=MAX_PATCHES,
        metavar="N",
        help="shrink larger pictures; %(default)s by default",
    )
    add("--drop_bad_records", action="store_true", help="count them and go on, instead of stopping at the first")
    add("--in_place", action="store_true", help="only index Megatron files, which must then stay where they are")
    add("--workers", type=whole_number(1), metavar="N", help="cores to use; all by default")
    add("--shard", type=int, default=0, metavar="I", help="this job's number, from 0")
    add("--shards", type=int, default=1, metavar="N", help="jobs that share the work; the last to end merges it")
    add("--wait", action="store_true", help="wait for the other jobs, and share the merging too")
    flags = parser.parse_intermixed_args(arguments)
    checks = {
        "--shard should be from 0 to below --shards": 0 <= flags.shard < flags.shards,
        "--held_out should be above 0, and at most 0.5": 0 < flags.held_out <= 0.5,
        f"--max_patches should be from 16 to {MAX_PATCHES}": 16 <= flags.max_patches <= MAX_PATCHES,
        "--out is empty": flags.out,
    }
    for problem in (problem for problem, holds in checks.items() if not holds):
        parser.error(problem)

    # Slow to import, so only once the flags are right.
    from k3jax.corpus.inputs import find_inputs
    from k3jax.corpus.manifest import summarise
    from k3jax.corpus.preparation import Preparation
    from k3jax.corpus.recipe import Recipe, identify
    from k3jax.corpus.workers import usable_cores
    from k3jax.storage import Folder
    from k3jax.tokenizers import load_tokenizer

    folder, tokenizer = Folder(flags.out), load_tokenizer(flags.tokenizer)
    if folder.local and folder.local.is_file():
        raise UserError(f"{folder} is a file; choose another --out")
    found = find_inputs(flags.inputs, skip=[str(folder)])
    if found.corpora:
        raise UserError(f"{found.corpora[0]} is a prepared corpus already; give it to --data, or name only raw files")
    settings = ("text_field", "image_field", "format", "held_out", "max_patches", "drop_bad_records", "in_place")
    recipe = Recipe(**{name: getattr(flags, name) for name in settings})
    files = list(identify(found.files, recipe.format))
    if flags.in_place and (others := [file.file.path for file in files if not file.idx]):
        raise UserError(f"--in_place is for Megatron files alone, and {others[0]} is none")
    with closing(Preparation(folder, files, recipe, tokenizer, flags.workers or usable_cores())) as preparation:
        preparation.enlist(flags.shard, flags.shards)
        while not (manifest := preparation.result()):
            if preparation.work(flags.shard, flags.shards, merges_alone=not flags.wait):
                continue
            preparation.check_others(flags.shards)
            if not flags.wait and not preparation.result():
                print(f"Shard {flags.shard} of {flags.shards} is done. The last to end will finish {folder}.")
                return
            time.sleep(SECONDS_BETWEEN_LOOKS * flags.wait)
    print(f"{summarise(manifest)}\n\nTrain on it with --data={folder}")


if __name__ == "__main__":
    sys.exit(run_command(prepare, sys.argv[1:]))
