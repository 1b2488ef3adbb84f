"""The peak memory of converting and of importing a checkpoint of several GB, against its largest tensor."""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.processes import command, run
from k3jax.config import PRESETS, ModelConfig
from k3jax.hf.shards import read_headers
from k3jax.large_files import LargeFiles

MODEL = dataclasses.replace(PRESETS["small"].model, vocab_size=65_536, experts=128)
MOST_TENSORS = 5  # the target


def save_run(model: ModelConfig, workdir: str) -> None:
    """Random weights, saved as at the quickstart's end. All arrays share one buffer, to spare this process's memory."""
    import jax
    import numpy as np
    import optax

    from curricula.quickstart import config
    from k3jax.config import Compute
    from k3jax.config.loading import resolve
    from k3jax.config.timeline import Timeline
    from k3jax.model.blueprint import Blueprint
    from k3jax.storage import Folder
    from k3jax.training.checkpoints import start_saving
    from k3jax.training.state import TrainState
    from k3jax.training.workdir import Run, write_run

    record = Run(resolve(dataclasses.replace(config, model=model), PRESETS["small"], {}), "")
    variables = Blueprint(model, Compute()).variables
    values = 0.02 * np.random.default_rng(0).standard_normal(max(v.size for v in variables.values()), np.float32)
    values = np.asarray(jax.device_put(values))  # aligned, so that its views need no copy
    arrays = {name: jax.device_put(values[: v.size].reshape(v.shape), may_alias=True) for name, v in variables.items()}
    write_run(Folder(workdir), record)
    state = TrainState(arrays, {}, optax.ScaleByScheduleState(jax.numpy.zeros((), np.int32)))
    start_saving(Folder(workdir), Timeline(record.config).steps, state, record.to_json(), 3600).result()


def call(function: str, *arguments: object) -> list[str]:
    """The command that calls a function of this file."""
    imports = f"from k3jax.config import *; from benchmarks.convert import {function}"
    return [sys.executable, "-c", f"{imports}; {function}(*{arguments!r})"]


def import_weights(folder: str) -> None:
    """In bfloat16, onto one device."""
    import jax

    from k3jax.pretrained import read_weights, stored_blueprint
    from k3jax.weight_sources import find_weights

    source, sharding = find_weights(folder), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    variables = stored_blueprint(source).variables
    read_weights(
        source, {n: jax.ShapeDtypeStruct(v.shape, "bfloat16", sharding=sharding) for n, v in variables.items()}
    )


def peaks(model: ModelConfig, folder: Path) -> dict[tuple[str, str], float]:
    """In bytes, each of a process of its own, by its source and destination."""

    def convert(source: str, name: str, experts: str) -> list[str]:
        return command("convert", folder / source, folder / name, f"--experts={experts}")

    run(call("save_run", model, f"{folder}/run"), JAX_PLATFORMS="cpu")
    commands = {
        ("run", "bfloat16"): convert("run", "bfloat16", "bfloat16"),
        ("run", "mxfp4"): convert("run", "mxfp4", "mxfp4"),
        ("bfloat16", "mxfp4"): convert("bfloat16", "packed", "mxfp4"),
        ("mxfp4", "bfloat16"): convert("mxfp4", "unpacked", "bfloat16"),
        ("bfloat16", "arrays"): call("import_weights", f"{folder}/bfloat16"),
        ("mxfp4", "arrays"): call("import_weights", f"{folder}/mxfp4"),
    }
    return {way: run(words, JAX_PLATFORMS="cpu").peak_gib * 2**30 for way, words in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", metavar="DIR", help="where 14 GB of files can go for a while")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as scratch:
        folder = Path(scratch, "large")
        idle, measured = peaks(PRESETS["nano"].model, Path(scratch, "tiny")), peaks(MODEL, folder)
        sizes = {path.name: sum(file.stat().st_size for file in path.rglob("*")) for path in folder.iterdir()}
        largest = max(tensor.spec.size for tensor in read_headers(LargeFiles(folder / "bfloat16")).values())
    rows = []
    for (source, destination), peak in measured.items():
        kept = sizes["bfloat16"] * (destination == "arrays")
        row = {"from": source, "GB": sizes[source] / 1e9, "to": destination, "peak GB": peak / 1e9}
        row |= {"with nano": idle[source, destination] / 1e9, "arrays": kept / 1e9}
        rows.append(row | {"the rest, in largest tensors": (peak - idle[source, destination] - kept) / largest})
    print(tabulate(rows, "keys", floatfmt=".2f"))
    print(f"The largest tensor has {largest / 1e9:.3f} GB. The target is at most {MOST_TENSORS} of them.")


if __name__ == "__main__":
    main()
