"""The decoder: embedding, layers and head, with the vision tower and multi-token prediction beside it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Int

from k3jax.config import Compute, ModelConfig
from k3jax.config.values import Remat
from k3jax.data.patches import Patches, pack
from k3jax.data.rows import Item
from k3jax.model.attn_res import Stream, Unrolled, make_mix
from k3jax.model.basics import RMSNorm, project
from k3jax.model.layer import Layer, Rows
from k3jax.model.moe import Routing
from k3jax.model.mtp import MTP
from k3jax.model.stacking import StackLayout, lay_out, unrolled_scan, walk, walk_rematerialised
from k3jax.model.vision import Vision
from k3jax.model.windows import insert_features
from k3jax.weights import Initializer, Role


class Statistics(NamedTuple):
    """What QK-clip and Quantile Balancing need, stacked like the weights that they change."""

    max_logits: dict[str, Float[Array, "*layers H"]]  # by the name of the MLA module
    routing: dict[str, Routing]  # by the name of the router bias


class Model(nnx.Module):
    def __init__(self, config: ModelConfig, compute: Compute, key: Array, mtp: bool = False) -> None:
        self.config, self.compute = config, compute
        own_key, layer_key = jax.random.split(key)
        init = Initializer(own_key, config.init_std)
        self.embedding = init.normal(Role.TABLE, vocab=config.vocab_size, width=config.width)
        self.stacks = nnx.List([_stack(config, place, layer_key) for place in lay_out(config)])
        self.final_mix, self.final_norm = make_mix(config), RMSNorm(config.width)
        self.head = init.normal(Role.TABLE, width=config.width, vocab=config.vocab_size)
        vision_key, mtp_key = jax.random.split(jax.random.fold_in(layer_key, config.layers))
        self.vision = Vision(config, config.vision, vision_key) if config.vision else None
        self.mtp = MTP(config, mtp_key) if mtp else None

    def __call__(
        self,
        tokens: Int[ArrayLike, "B T"],
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        items: Sequence[Sequence[Item]] = (),
    ) -> Float[Array, "B T V"]:
        """Float32 logits. A document starts wherever the segment id changes. `items` are each row's pictures."""
        tokens = jnp.asarray(tokens)
        segment_ids = jnp.zeros_like(tokens) if segment_ids is None else jnp.asarray(segment_ids)
        if tokens.ndim != 2 or segment_ids.shape != tokens.shape:
            raise ValueError(f"tokens and segment_ids must both be [B, T], not {tokens.shape} and {segment_ids.shape}")
        if not isinstance(tokens, jax.core.Tracer) and not 0 <= tokens.min() <= tokens.max() < self.config.vocab_size:
            raise ValueError(f"tokens must lie in [0, {self.config.vocab_size}), not [{tokens.min()}, {tokens.max()}]")
        return _logits(self, tokens, segment_ids, pack(items, tokens.shape[1]))

    def embed(
        self,
        tokens: Int[Array, "B T"],
        patches: Patches | None = None,
        fetch: Callable[[Any], Any] = lambda module: module,
        remat: Remat = "layer",
    ) -> Float[Array, "B T D"]:
        """What the first layer reads. The positions in `patches` count through all rows."""
        # Looked up in float32, so that the gradients of a frequent token are also summed in it.
        embedded = fetch(self.embedding)[...].astype(jnp.float32)[tokens.ravel()].astype(self.compute.dtype)
        if patches is not None:
            if self.vision is None:
                raise ValueError("this model has no vision tower, so it cannot read pictures")
            with jax.named_scope("vision"):
                embedded = insert_features(embedded, self.vision, patches, self.compute, fetch, remat != "none")
        return embedded.reshape(*tokens.shape, -1)

    def encode(
        self,
        embedded: Float[Array, "B T D"],
        rows: Rows,
        fetch: Callable[[Any], Any] = lambda module: module,
        remat: Remat = "layer",
    ) -> tuple[Float[Array, "B T D"], Statistics]:
        """The hidden states that the head reads. `fetch` makes sharded weights whole, just before their use."""

        def apply(rows: Rows, stream: Stream, numbered: tuple[Array, Layer]) -> tuple[Stream, Any]:
            number, layer = numbered
            return fetch(layer)(stream, number, rows, self.compute)

        stream = Stream.of(embedded, self.config.residual_blocks)
        layout = lay_out(self.config)
        if remat != "none":
            stream, outputs = walk_rematerialised(apply, rows, stream, self.stacks, layout, offload=remat == "offload")
        else:
            traced_once = jax.jit(apply)  # for each kind of layer
            stream, outputs = walk(
                lambda stream, layer: traced_once(rows, Unrolled(*stream), layer),
                stream,
                self.stacks,
                layout,
                unrolled_scan,
            )
        statistics = Statistics(
            {f"stacks.{i}.attention": logits for i, (logits, _) in enumerate(outputs) if logits is not None},
            {f"stacks.{i}.ffn.bias": routing for i, (_, routing) in enumerate(outputs) if routing is not None},
        )
        # Or XLA puts off these weights' gradients, and keeps their inputs through the layers' backward pass.
        mix, norm, partial = lax.optimization_barrier((self.final_mix, self.final_norm, stream.partial))
        return mix(norm, Stream(stream.blocks, partial), self.config.residual_blocks, self.compute)[0], statistics

    def look_ahead(
        self,
        hidden: Float[Array, "B T D"],
        embedded: Float[Array, "B T D"],
        rows: Rows,
        fetch: Callable[[Any], Any] = lambda module: module,
        remat: Remat = "layer",
    ) -> tuple[Float[Array, "B T D"], Statistics]:
        """The hidden states of multi-token prediction, from the decoder's."""

        def apply(mtp: MTP, hidden: Array, embedded: Array) -> tuple[Array, Any]:
            return fetch(mtp)(hidden, embedded, rows, self.compute)

        inputs = lax.optimization_barrier((self.mtp, hidden, embedded))  # so that no part overlaps the layers' passes
        out, (max_logits, routing) = (apply if remat == "none" else jax.checkpoint(apply))(*inputs)
        return out, Statistics({"mtp.attention": max_logits}, {"mtp.ffn.bias": routing})


def _stack(config: ModelConfig, place: StackLayout, key: Array) -> Layer:
    def create(number: Array) -> Layer:
        return Layer(config, place, jax.random.fold_in(key, number))

    return jax.vmap(jax.vmap(create))(jnp.array(place.layers))


@jax.jit
def _logits(model: Model, tokens: Array, segment_ids: Array, patches: Patches | None) -> Array:
    hidden, _ = model.encode(model.embed(tokens, patches), Rows.of(segment_ids, jnp.ones(tokens.shape, bool)))
    return project(hidden, model.head, jnp.float32)
