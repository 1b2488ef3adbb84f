"""A forward pass that also adds up what the layers do. Only evaluation runs it, so a training step pays nothing."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from k3jax.model.attn_res import Mix, Stream, Sum
from k3jax.model.decoder import Model
from k3jax.model.kda import KDA
from k3jax.model.layer import Layer, Rows
from k3jax.model.stacking import in_layer_order, lay_out, walk


class Activity(NamedTuple):
    """Sums over real tokens. Each has a row for every layer that has the thing."""

    tokens: Int[Array, ""]
    loads: Int[Array, "layers-1 E"]
    log_decays: Float[Array, "kda_layers H K"]
    mixes: Float[Array, "2*layers+1 S+1"] | None  # the weight of each block and of the running sum, mix by mix


def encode_probed(
    model: Model, embedded: Float[Array, "B T D"], rows: Rows, fetch: Callable[[Any], Any]
) -> tuple[Float[Array, "B T D"], Activity]:
    """The hidden states of `model.encode`. Nothing is kept for a backward pass."""
    config = model.config

    def observe(weights: list[Array], mix: Mix | Sum, stream: Stream, finished: Array | int) -> None:
        if isinstance(mix, Mix):
            weights.append(mix.weights(stream, finished))

    def add_up(weights: list[Array]) -> Array:
        return jnp.sum(jnp.stack(weights), axis=(2, 3), where=rows.real)

    def visit(stream: Stream, numbered: tuple[Array, Layer]) -> tuple[Stream, Any]:
        layer, weights = fetch(numbered[1]), list[Array]()

        def attend(x: Array) -> tuple[Array, Array | None]:
            update, _ = layer.attend(x, rows, model.compute)
            if not isinstance(layer.attention, KDA):
                return update, None
            return update, jnp.sum(layer.attention.log_decay(x), axis=(0, 1), where=rows.real[..., None, None])

        stream, (log_decay, routing) = layer.run(
            stream, numbered[0], rows.real, model.compute, attend, observe=lambda *mix: observe(weights, *mix)
        )
        return stream, (routing and routing.load, log_decay, add_up(weights) if weights else None)

    def by_layer(stacks: Iterable[Array | None]) -> Array:
        return in_layer_order(config, {f"stacks.{i}": stack for i, stack in enumerate(stacks) if stack is not None})

    stream, outputs = walk(visit, Stream.of(embedded, config.residual_blocks), model.stacks, lay_out(config))
    loads, log_decays, mixes = zip(*outputs, strict=True)
    final = list[Array]()
    observe(final, model.final_mix, stream, config.residual_blocks)
    hidden, _ = model.final_mix(model.final_norm, stream, config.residual_blocks, model.compute)
    all_mixes = jnp.vstack([by_layer(mixes).reshape(2 * config.layers, -1), add_up(final)]) if final else None
    return hidden, Activity(rows.real.sum(), by_layer(loads), by_layer(log_decays), all_mixes)
