"""What the vision tower costs, forward and backward, with a tight budget of patches and with the worst case.

python -m benchmarks.vision [--model=nano]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from k3jax.config import PRESETS, Compute, PatchBudget
from k3jax.data.images import Picture
from k3jax.data.patches import Capacity, Patches, cut
from k3jax.data.rows import Item
from k3jax.model.blueprint import Blueprint
from k3jax.model.decoder import Model
from k3jax.training.hardware import compiler_options
from pallas_kernels.timing import hardware, median_seconds

TOKENS = 8192
IMAGE = Picture(np.random.default_rng(0).integers(256, size=(1, 16, 16, 3, 14, 14), dtype=np.uint8), (224, 224))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="nano", choices=["nano", "small"])
    blueprint = Blueprint(PRESETS[parser.parse_args().model].model, Compute())
    model, size = blueprint.assemble(jax.jit(blueprint.initialize)(jax.random.key(0))), 4 * IMAGE.tokens

    def total(model: Model, patches: Patches) -> jax.Array:
        return jnp.square(model.embed(jnp.zeros((1, TOKENS), jnp.int32), patches)).sum(dtype=jnp.float32)

    def pack(images: int, capacity: Capacity) -> Patches:
        patches = Patches.empty(capacity)
        patches.fill(cut([[Item(n * IMAGE.tokens, IMAGE) for n in range(images)]], TOKENS, range(TOKENS)))
        return jax.device_put(patches)

    step = jax.jit(lambda *inputs: jax.grad(total)(*inputs).vision, compiler_options=compiler_options())
    worst = Capacity.of(PatchBudget(row=2**30, item=size, frames=4), TOKENS, 1, 1)
    cases = [(0, worst), (8, Capacity(8 * size, size)), (8, worst), (32, worst), (128, worst)]
    seconds = median_seconds([functools.partial(step, model, pack(*case)) for case in cases], rounds=7)
    rows = [(count * size, room.total, f"{1e3 * time:.1f}") for (count, room), time in zip(cases, seconds, strict=True)]
    print(hardware(), tabulate(rows, ["patches", "room for", "ms"], tablefmt="github"), sep="\n\n")


if __name__ == "__main__":
    main()
