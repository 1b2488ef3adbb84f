"""One layer of the decoder: an attention and an MLP, each reading its own mixture of the residuals."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from k3jax.config import Compute, ModelConfig
from k3jax.model.attn_res import Mix, Stream, Sum, make_mix
from k3jax.model.basics import MLP, RMSNorm
from k3jax.model.kda import KDA
from k3jax.model.mla import MLA
from k3jax.model.moe import MoE, Routing
from k3jax.model.stacking import StackLayout
from k3jax.parallel.context import local_starts
from k3jax.weights import Initializer

Extra = TypeVar("Extra")


class Rows(NamedTuple):
    starts: Int[Array, "B T"]  # of each token's document
    real: Bool[Array, "B T"]  # False for padding, which no statistic counts

    @classmethod
    def of(cls, segment_ids: Int[Array, "B T"], real: Bool[Array, "B T"]) -> "Rows":
        return cls(local_starts(segment_ids), real)


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, place: StackLayout, key: Array) -> None:
        init = Initializer(key, config.init_std)
        self.residual_block = config.residual_block
        self.attention_mix, self.attention_norm = make_mix(config), RMSNorm(config.width)
        self.attention = MLA(config, init) if place.is_mla else KDA(config, init)
        self.ffn_mix, self.ffn_norm = make_mix(config), RMSNorm(config.width)
        self.ffn = MLP(config.width, config.dense_width, init) if place.is_dense else MoE(config, init)

    def __call__(
        self, stream: Stream, number: Int[Array, ""], rows: Rows, compute: Compute
    ) -> tuple[Stream, tuple[Float[Array, " H"] | None, Routing | None]]:
        return self.run(stream, number, rows.real, compute, lambda x: self.attend(x, rows, compute))

    def attend(
        self, x: Float[Array, "B T D"], rows: Rows, compute: Compute
    ) -> tuple[Float[Array, "B T D"], Float[Array, " H"] | None]:
        """With the largest logits, if it is MLA."""
        if isinstance(self.attention, KDA):
            with jax.named_scope("kda"):
                return self.attention(x, rows.starts, compute), None
        with jax.named_scope("mla"):
            update, largest = self.attention(x, rows.starts, compute)
        return update, jnp.max(largest, axis=(0, 1), where=rows.real[..., None], initial=-jnp.inf)

    def run(
        self,
        stream: Stream,
        number: Int[Array, ""],
        real: Bool[Array, "B T"],
        compute: Compute,
        attend: Callable[[Array], tuple[Array, Extra]],
        total: Callable[[Array], Array] = lambda update: update,
        observe: Callable[[Mix | Sum, Stream, Array], None] = lambda *_: None,
    ) -> tuple[Stream, tuple[Extra, Routing | None]]:
        """The layer around an attention that also gives something else.

        `total` adds up the parts of a split layer. `observe` sees each mix with what it reads.
        """
        routing = None
        block, starts_block = number // self.residual_block, number % self.residual_block == 0

        def read(mix: Mix | Sum, norm: RMSNorm, stream: Stream, finished: Array) -> tuple[Array, Stream]:
            observe(mix, stream, finished)
            return mix(norm, stream, finished, compute)

        # The mix does not count the new block yet. If it read the old buffer, XLA would copy that for it.
        stream = stream.store(block, when=starts_block)
        x, stream = read(self.attention_mix, self.attention_norm, stream, block + 1 - starts_block)
        update, extra = attend(x)
        stream = stream.add(total(update), anew=starts_block)

        x, stream = read(self.ffn_mix, self.ffn_norm, stream, block + 1)
        with jax.named_scope("moe"):
            if isinstance(self.ffn, MoE):
                update, routing = self.ffn(x, real, compute)
            else:
                update = self.ffn(x)
        return stream.add(total(update)), (extra, routing)
