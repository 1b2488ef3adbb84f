"""Sends each token to the devices that hold its experts, and brings the results back. None is dropped.

Shapes are static and routing is not, so rows travel in rounds of a fixed size, as many as the fullest
pair of devices needs. Memory does not depend on the routing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from k3jax.parallel.mesh import EXPERT, MESH_AXES, shards
from pallas_kernels.padding import pad_to_multiple
from pallas_kernels.routing import count

ROUND_ROWS = 2**15  # that a device receives at once, before headroom
MIN_ROUNDS = 2  # so that a small overflow costs less than a whole second exchange
HEADROOM = 1.125
Apply = Callable[[Any, Array, Array], Array]  # (weights, rows, each row's expert on this device) to outputs


def round_size(rows: int, devices: int) -> tuple[int, int]:
    """The rows that one device sends another in a round, and the rounds that even routing takes."""
    rounds = max(MIN_ROUNDS, -(-rows // ROUND_ROWS))
    return -int(-rows * HEADROOM // (rounds * devices)), rounds


@jax.named_scope("deal")
def deal(x: Float[Array, "M ..."], fill: float = 0) -> Float[Array, "M2 ..."]:
    """Deals the group's tokens out like cards. Dealing again returns them, followed by the padding.

    A document favours its own experts. With a part of every document, all devices send alike, and
    the rounds depend only on what each expert gets from the whole group.
    """
    if (devices := shards(EXPERT)) == 1:
        return x
    hands = pad_to_multiple(x, devices, 0, fill).reshape(-1, devices, *x.shape[1:])
    return lax.collapse(lax.all_to_all(hands, EXPERT, 1, 1), 0, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def exchange(
    apply: Apply, held: int, weights: Any, x: Float[Array, "M N"], choices: Int[Array, "M chosen"]
) -> Float[Array, "M chosen N"]:
    """Each token's output from each of its experts. A device has `held` experts; a choice past the last gives zeros."""
    return _forward(apply, held, weights, x, choices)[0]


def _forward(apply: Apply, held: int, weights: Any, x: Array, choices: Array) -> tuple[Array, Any]:
    """It keeps the rows that arrive in as many rounds as even routing takes, so that they need not travel again."""
    size, rounds = round_size(choices.size, shards(EXPERT))
    narrow = optax.tree.cast(weights, x.dtype)  # or each round would do so

    def visit(number: Array, slots: Array, experts: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, kept), rows = carry, _send(_read(x, slots // choices.shape[1]))
        return _write(out, slots, _send(apply(narrow, rows, experts))), _write(kept, number, rows)

    out, kept = (lax.empty((*rows, x.shape[1]), x.dtype) for rows in ([choices.size], [rounds, size * shards(EXPERT)]))
    out, kept = _for_each_round(visit, (out, kept), choices, held)
    return _by_choice(out, choices, held), (narrow, x, choices, kept)


def _backward(apply: Apply, held: int, saved: Any, d_out: Array) -> tuple[Any, Array, None]:
    """Each round is recomputed, and the gradients of its rows take the place of those of their outputs."""
    narrow, x, choices, kept = saved

    def visit(number: Array, slots: Array, experts: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        d_weights, d_rows = carry
        rows = lax.cond(number < len(kept), lambda: kept[number], lambda: _send(_read(x, slots // choices.shape[1])))
        weights = optax.tree.cast(narrow, jnp.float32)  # only for the type of their gradients
        _, pullback = jax.vjp(lambda weights, rows: apply(weights, rows, experts), weights, rows)
        d_new, d_received = pullback(_send(_read(d_rows, slots)))
        return optax.tree.add(d_weights, d_new), _write(d_rows, slots, _send(d_received))

    start = optax.tree.zeros_like(narrow, jnp.float32), lax.collapse(d_out, 0, 2)
    d_weights, d_rows = _for_each_round(visit, start, choices, held)
    return d_weights, _by_choice(d_rows, choices, held).sum(axis=1, dtype=jnp.float32).astype(x.dtype), None


exchange.defvjp(_forward, _backward)


def _for_each_round(visit: Callable[[Array, Array, Array, Any], Any], carry: Any, choices: Array, held: int) -> Any:
    """Calls visit(the round, which of `choices` leave now, the experts of the rows that arrive, carry)."""
    devices = shards(EXPERT)
    size, _ = round_size(choices.size, devices)
    experts, order = lax.sort((choices.ravel(), jnp.arange(choices.size)), num_keys=1)
    loads = count(choices // held, devices)
    firsts = jnp.cumsum(loads) - loads

    def body(number: Array, carry: Any) -> Any:
        rank = number * size + jnp.arange(size)
        due, places = (rank < loads[:, None]).ravel(), (firsts[:, None] + rank).ravel()
        slots = jnp.where(due, _read(order, places), choices.size)
        return visit(number, slots, _send(jnp.where(due, _read(experts, places) % held, held)), carry)

    # The same number on all devices, so that all meet in the same collectives.
    return lax.fori_loop(0, lax.pmax(-(-loads.max() // size), MESH_AXES), body, carry)


def _by_choice(rows: Array, choices: Array, held: int) -> Float[Array, "M chosen N"]:
    """With zeros where no round has written. This fuses with its reader, which clearing a buffer first would not."""
    return jnp.where(choices[..., None] < held * shards(EXPERT), rows.reshape(*choices.shape, -1), 0)


def _send(x: Array) -> Array:
    return lax.all_to_all(x, EXPERT, 0, 0, tiled=True)


def _read(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _write(x: Array, places: Array, rows: Array) -> Array:
    return x.at[places].set(rows, mode="drop", wrap_negative_indices=False)
