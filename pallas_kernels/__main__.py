"""Checks and times each kernel that this device has, and prints a table to paste into a bug report."""

import argparse
import dataclasses
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Sequence

import jax
from tabulate import tabulate

from pallas_kernels import trials
from pallas_kernels.check import TOLERANCES, checked_tokens, compare, values_and_gradients
from pallas_kernels.platform import target_platform
from pallas_kernels.timing import hardware, median_seconds
from pallas_kernels.trials import Sizes, Trial

TRIALS = (
    trials.kda_trial,
    trials.convolution_trial,
    trials.residuals_trial,
    trials.attention_trial,
    trials.bidirectional_trial,
    trials.grouped_matmul_trial,
    trials.loss_trial,
)
ON_A_CPU = {
    "tokens": 512,
    "heads": 2,
    "vision_heads": 1,
    "latent_width": 256,
    "expert_width": 128,
    "width": 256,
    "vocab_size": 1024,
}
PACKAGES = ("k3jax", "jaxlib", "libtpu", "jax-cuda13-plugin", "tokamax", "jax-triton", "triton")


def examine(make_trial: Callable[[Sizes], Trial], sizes: Sizes, interpret: bool) -> list[dict[str, str]]:
    small, full = make_trial(dataclasses.replace(sizes, tokens=checked_tokens())), make_trial(sizes)
    backends = full.backends
    names = [name for name, needs in backends.needs.items() if needs.interprets] if interpret else []
    rows = []
    for name in [*(names or backends.for_this_device()), "xla"]:
        row = {"operation": backends.operation, "backend": name}
        if reason := backends.needs[name].unmet(full.dtype, full.widths, interpret):
            rows.append(row | {"check": f"skipped: {reason}"})
            continue
        error, problem = compare(small, name, interpret)
        row |= {"check": f"FAILED: {problem}" if problem else "passed", "error": f"{error:.1e}"}
        rows.append(row if problem or name in names else row | _times(full, name))
    return rows


def _times(trial: Trial, backend: str) -> dict[str, str]:
    arrays = trial.cases()[-1]
    functions = trial.run, functools.partial(values_and_gradients, trial)
    calls = [
        functools.partial(jax.jit(function, static_argnums=(0, 1)), backend, False, *arrays) for function in functions
    ]
    forward, both = median_seconds(calls, rounds=5)
    return {"forward ms": f"{1e3 * forward:.2f}", "with backward ms": f"{1e3 * both:.2f}"}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_kernels", description=__doc__)
    defaults = Sizes(**ON_A_CPU) if target_platform() == "cpu" else Sizes(tokens=8192)  # type: ignore[arg-type]
    for name, value in dataclasses.asdict(defaults).items():
        kind = {"choices": list(TOLERANCES)} if name == "dtype" else {"type": int, "metavar": "N"}
        parser.add_argument(f"--{name}", default=value, help=f"default {value}", **kind)
    parser.add_argument("--interpret", action="store_true", help="check the device kernels on the CPU, without timing")
    settings = vars(parser.parse_args(arguments))
    interpret, sizes = settings.pop("interpret"), Sizes(**settings)
    if sizes.tokens < 128 or any(size < 1 for size in settings.values() if isinstance(size, int)):
        parser.error("sizes must be positive, and --tokens at least 128")

    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    print(hardware(), ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed), sep="\n")
    print(sizes, end="\n\n", flush=True)
    rows = [row for make_trial in TRIALS for row in examine(make_trial, sizes, interpret)]
    print(tabulate(rows, "keys", tablefmt="github", disable_numparse=True))
    return int(any(row["check"].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
