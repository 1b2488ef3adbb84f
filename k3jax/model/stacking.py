"""Layers stacked by kind and run by scans, so that compile time does not grow with depth.

A *stack* holds layers of one kind along two leading axes, [repeats, run]. A *group* is a few stacks
that take turns: for each repeat, every stack runs its `run` layers. K3's 93 layers are the groups

    1 x (1 dense KDA, 2 KDA),    22 x (1 MLA, 3 KDA),    1 x (2 MLA)
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from k3jax.config import ModelConfig
from k3jax.model.attn_res import Replay, Stream
from pallas_kernels.platform import target_platform

Space = jax.memory.Space
Carry = TypeVar("Carry")
Visit = Callable[[Carry, Any], tuple[Carry, Any]]


@dataclass(frozen=True)
class StackLayout:
    group: int
    is_mla: bool
    is_dense: bool
    layers: tuple[tuple[int, ...], ...]  # [repeats][run] of layer numbers


def lay_out(config: ModelConfig) -> tuple[StackLayout, ...]:
    by_kind = itertools.groupby(range(config.layers), lambda layer: (layer in config.mla_layers, layer == 0))
    runs = [(kind, tuple(layers)) for kind, layers in by_kind]
    periods = [runs[i : i + 2] for i in range(0, len(runs), 2)]
    groups = itertools.groupby(periods, lambda period: [(kind, len(layers)) for kind, layers in period])
    return tuple(
        StackLayout(group, is_mla, is_dense, tuple(layers for _, layers in turns))
        for group, (_, repeats) in enumerate(groups)
        for turns in zip(*repeats, strict=True)
        for (is_mla, is_dense), _ in turns[:1]
    )


def in_layer_order(config: ModelConfig, stacked: Mapping[str, Array]) -> Array:
    """Joins values of [repeats, run, ...] that are named after variables. Multi-token prediction's comes last."""
    layout, numbers, values = lay_out(config), [], []
    for name, value in stacked.items():
        layers = layout[int(name.split(".")[1])].layers if name.startswith("stacks.") else config.layers
        numbers.append(np.ravel(layers))
        values.append(value.reshape(-1, *value.shape[np.ndim(layers) :]))
    return jnp.concatenate(values)[np.argsort(np.concatenate(numbers))]


def walk(
    visit: Visit[Carry],
    carry: Carry,
    stacks: Sequence[Any],
    layout: Sequence[StackLayout],
    scan: Callable[..., tuple[Carry, Any]] = lax.scan,
    reverse: bool = False,
) -> tuple[Carry, list[Any]]:
    """A scan over all layers in order. `visit` gets (layer number, that layer's slice of its stack)."""
    step = -1 if reverse else 1
    if reverse:
        scan = functools.partial(scan, reverse=True)

    def period(carry: Carry, runs: list[Any]) -> tuple[Carry, list[Any]]:
        outputs = []
        for run in runs[::step]:
            carry, output = scan(visit, carry, run)
            outputs.append(output)
        return carry, outputs

    outputs = []
    for _, members in itertools.groupby(list(zip(layout, stacks, strict=True))[::step], lambda pair: pair[0].group):
        group = [(np.array(place.layers, np.int32), stack) for place, stack in members][::step]
        carry, group_outputs = scan(period, carry, group)
        outputs += group_outputs
    return carry, outputs[::step]


def unrolled_scan(visit: Visit[Carry], carry: Carry, inputs: Any) -> tuple[Carry, Any]:
    """For when all activations are kept: `lax.scan`, even unrolled, copies each into a stack and back."""
    leaves, structure = jax.tree.flatten(inputs)
    outputs = []
    for slices in zip(*map(jnp.unstack, leaves), strict=True):  # the gradient of an index would be a whole stack
        carry, output = visit(carry, jax.tree.unflatten(structure, slices))
        outputs.append(output)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *outputs)


def walk_rematerialised(
    apply: Callable[[Any, Stream, Any], tuple[Stream, Any]],
    context: Any,
    stream: Stream,
    stacks: Sequence[Any],
    layout: Sequence[StackLayout],
    offload: bool = False,
) -> tuple[Stream, list[Any]]:
    """`walk` of `apply(context, ...)`, keeping only each layer's running sum for the backward pass.

    `jax.checkpoint` would keep all finished blocks anew for every layer. They are append-only, so
    here each layer is recomputed from their final value. Only the stream has a cotangent. Its incoming blocks
    get no gradient, so it must have no finished block. With `offload`, the running sums wait in the host's memory.
    """

    def move(partial: Any, space: Any) -> Any:
        return jax.device_put(partial, space) if offload else partial

    def forward(context: Any, stream: Stream, stacks: Any) -> tuple[Any, Any]:
        def visit(carry: tuple[Stream, Any], layer: Any) -> tuple[tuple[Stream, Any], Any]:
            stream, partials = carry
            partials = _write(partials, move(stream.partial[None], Space.Host), layer[0])
            stream, output = apply(context, stream, layer)
            return (stream, partials), output

        # One buffer for all layers: XLA cannot offload the stacked results of nested scans.
        layers = sum(np.size(place.layers) for place in layout)
        partials = move(jnp.zeros((layers, *stream.partial.shape), stream.partial.dtype), Space.Host)
        (stream, partials), outputs = walk(visit, (stream, partials), stacks, layout)
        # Or XLA reads earlier layers from the buffer as it was before the last write, and so keeps two.
        stream, partials = lax.optimization_barrier((stream, partials))
        return (stream, outputs), (context, stream.blocks, partials, stacks)

    def backward(saved: Any, cotangents: Any) -> tuple[None, Stream, list[Any]]:
        context, blocks, partials, stacks = saved

        def widen(stream: Stream) -> Stream:
            """A block's gradient is a sum over all later layers: too many terms for bfloat16."""
            return Stream(stream.blocks.astype(jnp.float32), stream.partial)

        def visit(d_stream: Stream, layer: Any) -> tuple[Stream, Any]:
            # XLA inlines a scan of one layer. Without barriers it would keep the original's activations
            # instead of recomputing them, or those of several layers at once.
            (number, weights), d_stream = lax.optimization_barrier((layer, d_stream))
            partial = move(lax.dynamic_slice_in_dim(partials, number, 1, allow_negative_indices=False), Space.Device)[0]
            _, pullback = jax.vjp(
                lambda s, w: apply(context, Replay(*s), (number, w))[0], widen(Stream(blocks, partial)), weights
            )
            return lax.optimization_barrier(pullback(d_stream))

        d_stream, d_stacks = walk(visit, widen(cotangents[0]), stacks, layout, reverse=True)
        return None, Stream(jnp.zeros_like(blocks), d_stream.partial), d_stacks

    run = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    run.defvjp(forward, backward)
    return run(context, stream, list(stacks))


def _write(buffer: Array, row: Array, number: Array) -> Array:
    write = functools.partial(lax.dynamic_update_slice_in_dim, buffer, row, number, 0, allow_negative_indices=False)
    if target_platform() != "cpu" or jax.__version_info__ >= (0, 11):
        return write()
    # This compiler looks through barriers, and would keep two buffers. It cannot look through a condition.
    return lax.cond(lax.optimization_barrier(number) >= 0, write, lambda: buffer)
