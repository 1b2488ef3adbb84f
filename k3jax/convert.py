"""Writes weights in Moonshot's Hugging Face layout, a tensor at a time, without loading the model."""

import os
import signal
import sys
from collections.abc import Sequence

import humanize

from k3jax.config.flags import CommandParser
from k3jax.errors import run_command
from k3jax.hf.destination import check_free
from k3jax.storage import Folder
from k3jax.weight_sources import find_weights


def convert(arguments: Sequence[str]) -> str:
    parser = CommandParser("convert", __doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a run, RUN/checkpoints/STEP, or a folder in the Hugging Face layout")
    add("destination", metavar="DESTINATION", help="a new or empty folder; either may be gs://BUCKET/FOLDER")
    experts = "the routed experts' type: bfloat16 by default, or mxfp4 as in the release"
    add("--experts", type=str.lower, choices=("bfloat16", "mxfp4"), default="bfloat16", help=experts)
    add("--shard_gb", type=float, default=5, metavar="GB", help="the most in one file, but for a larger tensor; 5")
    flags = parser.parse_args(arguments)
    if not flags.shard_gb > 0:
        parser.error(f"--shard_gb should be above 0 (got {flags.shard_gb})")
    if not flags.destination.strip():
        parser.error("DESTINATION is empty")
    source = find_weights(flags.source)
    check_free(Folder(flags.destination))
    from k3jax.exporting import export  # slow to import, so only once the flags are right

    step, shards = export(source, flags.destination, flags.experts == "mxfp4", flags.shard_gb * 1e9)
    size = humanize.naturalsize(sum(tensor.size for shard in shards.values() for tensor in shard))
    origin = source.folder if step is None else f"step {step} of {source.folder}"
    files = f"{len(shards)} shard{'s' * (len(shards) > 1)}"
    lines = [f"Wrote {origin} to {flags.destination}: {size} in {files}, with {flags.experts} experts."]
    if source.run and source.run.config.mtp_weight:
        lines.append("The layout has no multi-token prediction, so that layer is left out.")
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"  # leave this machine's accelerators to whoever is using them
    return run_command(lambda arguments: print(convert(arguments)), arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it removes what it wrote
    sys.exit(main(sys.argv[1:]))
