"""The compiled programs of generation, each written for one device.

Layers of one kind share a program, so compilation does not grow with depth. No program depends on a text's length.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Float, Int, UInt32

from k3jax.config import Compute, ModelConfig
from k3jax.data.patches import Patches
from k3jax.generation.parts import Parts
from k3jax.generation.sampling import Sampling, sample
from k3jax.generation.sharding import GROUPS, MEMBERS, add_up, join, with_exchanges
from k3jax.model.attn_res import Mix, Stream, Sum
from k3jax.model.basics import RMSNorm, project
from k3jax.model.chunk import Chunk
from k3jax.model.kda import KDA
from k3jax.model.layer import Layer
from k3jax.model.vision import Vision
from k3jax.training.hardware import compiler_options
from k3jax.weights import Weight

Program = Callable[..., Any]

FEATURE = -1  # in place of a token that a picture's features replace
WHOLE, BY_TEXT, BY_HEAD = PartitionSpec(), PartitionSpec(GROUPS), PartitionSpec(GROUPS, MEMBERS)
STREAM = Stream(PartitionSpec(None, GROUPS), BY_TEXT)  # type: ignore[arg-type]


class Setting(NamedTuple):
    config: ModelConfig
    compute: Compute
    mesh: Mesh


class Programs:
    """The functions below, with their weights. A layer and the head reuse the buffers that they replace."""

    def __init__(self, setting: Setting, parts: Parts) -> None:
        def bind(function: Program, module: Any, specs: tuple[Any, Any], *donated: int) -> Program:
            """`specs` are those of the other arguments, and of the results."""
            leaves, structure = jax.tree.flatten(module)  # once, as modules are slow to flatten
            weight_specs = tuple(leaf.sharding.spec for leaf in leaves)
            program = _compile(function, setting, structure, weight_specs, specs, donated)
            return functools.partial(program, tuple(leaves))

        def bind_layer(number: int, layer: Layer) -> Program:
            memory = BY_HEAD if isinstance(layer.attention, KDA) else BY_TEXT
            numbered = jax.device_put(np.int32(number), jax.NamedSharding(setting.mesh, WHOLE)), layer
            return bind(_layer, numbered, ((STREAM, memory, BY_TEXT), (STREAM, memory)), 1, 2)

        model, self.setting, self.fingerprint = parts.model, setting, parts.fingerprint
        self.embed = bind(_embed, model.embedding, ((BY_TEXT,) * 3, (STREAM, BY_TEXT)))
        self.layers = [bind_layer(number, layer) for number, layer in enumerate(parts.layers)]
        ending = model.final_mix, model.final_norm, model.head
        self.head = bind(_head, ending, ((STREAM, BY_TEXT, BY_TEXT), BY_TEXT), 2)
        self.sample = bind(_sample, (), ((BY_TEXT, BY_TEXT, WHOLE), WHOLE))
        self.features = bind(_features, model.vision, ((WHOLE,), WHOLE))


@functools.cache
def _compile(
    function: Program, setting: Setting, structure: Any, weight_specs: Any, specs: Any, donated: Any
) -> Program:
    def on_each_device(leaves: tuple[Array, ...], *arguments: Any) -> Any:
        return function(setting, jax.tree.unflatten(structure, leaves), *arguments)

    on_each_device.__name__ = function.__name__  # for profiles
    in_specs, out_specs = (weight_specs, *specs[0]), specs[1]
    mapped = jax.shard_map(on_each_device, mesh=setting.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(setting.mesh, spec), out_specs)
    return jax.jit(mapped, out_shardings=shardings, donate_argnums=donated, compiler_options=compiler_options())


def _embed(
    setting: Setting, table: Weight, tokens: Int[Array, "B *T"], features: Float[Array, "B T D"] | None, chunk: Chunk
) -> tuple[Stream, Chunk]:
    """It also leaves the chunk on the devices, for the layers."""
    tokens = tokens.reshape(chunk.real.shape)
    embedded = join(table[...][jnp.where(chunk.real, tokens, 0)])
    if features is not None:
        embedded = jnp.where(tokens[..., None] == FEATURE, features, embedded)
    return Stream.of(embedded, setting.config.residual_blocks), chunk


def _layer(
    setting: Setting, numbered: tuple[Array, Layer], stream: Stream, memory: Any, chunk: Chunk
) -> tuple[Stream, Any]:
    number, layer = numbered[0], with_exchanges(numbered[1], setting.config)
    attend = functools.partial(layer.attention.resume, memory=memory, chunk=chunk, compute=setting.compute)
    stream, (memory, _) = layer.run(stream, number, chunk.real, setting.compute, attend, add_up)
    return stream, memory


def _head(
    setting: Setting,
    weights: tuple[Mix | Sum, RMSNorm, Weight],
    stream: Stream,
    logits: Float[Array, "texts V"],
    chunk: Chunk,
) -> Float[Array, "texts V"]:
    """Only for each row's last token."""
    mix, norm, head = weights
    rows, last = jnp.arange(len(chunk.real))[:, None], chunk.counts[:, None] - 1
    stream = Stream(stream.blocks[:, rows, last], stream.partial[rows, last])
    hidden, _ = mix(norm, stream, setting.config.residual_blocks, setting.compute)
    new = join(project(hidden[:, 0], head, jnp.float32))
    return chunk.put(logits, jnp.where(last >= 0, new, chunk.take(logits)))


def _sample(
    _setting: Setting, _weights: object, logits: Float[Array, "B V"], keys: UInt32[Array, "B 2"], sampling: Sampling
) -> tuple[Array, Array]:
    tokens, log_probs = sample(logits, keys, sampling)
    return join(tokens, GROUPS), join(log_probs, GROUPS)


def _features(setting: Setting, vision: Vision, patches: Patches) -> Float[Array, "quads D"]:
    return vision(patches, setting.compute)
