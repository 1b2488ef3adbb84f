"""Runs the vision tower over packed pictures, a window of whole items at a time.

The loop ends at the last item, so padding costs no time. The backward pass recomputes each window, so
memory holds one. Devices may take different numbers of turns: no collective is inside the loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from k3jax.config import Compute
from k3jax.data.patches import QUAD, Capacity, Patches
from k3jax.model.vision import Vision
from pallas_kernels.platform import target_platform

Carry = TypeVar("Carry")


def window_patches(capacity: Capacity, platform: str) -> int:
    """Enough for the largest item, and to keep the device busy."""
    return min(capacity.total, max(capacity.item, 512 if platform == "cpu" else 4096))


def insert_features(
    embedded: Float[Array, "M D"],
    vision: Vision,
    patches: Patches,
    compute: Compute,
    fetch: Callable[[Any], Any],
    remat: bool,
) -> Float[Array, "M D"]:
    """`embedded`, with the pictures' features in place of their placeholders."""
    tokens = len(embedded)

    def forward(embedded: Array, vision: Vision, patches: Patches) -> tuple[Array, Any]:
        whole = fetch(vision)

        def insert(embedded: Array, window: Patches) -> Array:
            return embedded.at[_positions(window, tokens)].set(whole(window, compute), mode="drop")

        return _for_each_window(insert, embedded, patches), (vision, patches)

    def backward(saved: tuple[Vision, Patches], d_out: Array) -> tuple[Array, Vision, None]:
        # Or XLA would keep the whole weights from the forward pass, through all of the decoder.
        (vision, patches), d_out = lax.optimization_barrier((saved, d_out))
        whole, scatter = jax.vjp(fetch, vision)

        def add(total: Vision, window: Patches) -> Vision:
            d_features = d_out.at[_positions(window, tokens)].get(mode="fill", fill_value=0)
            _, pullback = jax.vjp(lambda whole: whole(window, compute, remat), whole)
            return jax.tree.map(jnp.add, total, *pullback(d_features))

        (d_vision,) = scatter(_for_each_window(add, jax.tree.map(jnp.zeros_like, whole), patches))
        return d_out.at[_positions(patches, tokens)].set(0, mode="drop"), d_vision, None

    run = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    run.defvjp(forward, backward)
    return run(embedded, vision, patches)


def _for_each_window(visit: Callable[[Carry, Patches], Carry], carry: Carry, patches: Patches) -> Carry:
    quads = len(patches.numbers)
    size = window_patches(Capacity(quads * QUAD, patches.largest * QUAD), target_platform()) // QUAD
    used = jnp.count_nonzero(patches.grids[:, 0])

    def turn(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        first, carry = state
        begin = jnp.minimum(first, quads - size)  # the last window may reach back over items that are done
        window = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, begin, size), patches)
        sizes, item_begins = window.grids.prod(axis=1), begin + jnp.arange(size) - window.numbers
        taken = (sizes > 0) & (item_begins >= first) & (item_begins + sizes <= begin + size)
        window = dataclasses.replace(window, grids=window.grids * taken[:, None], numbers=window.numbers * taken)
        return first + jnp.count_nonzero(taken), visit(carry, window)

    return lax.while_loop(lambda state: state[0] < used, turn, (0 * used, carry))[1]


def _positions(patches: Patches, tokens: int) -> Int[Array, " quads"]:
    """Where each quad's features go. Past the end, if nowhere."""
    return jnp.where((patches.grids[:, 0] > 0) & (patches.positions >= 0), patches.positions, tokens)
