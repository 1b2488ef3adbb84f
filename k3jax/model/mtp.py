"""Multi-token prediction: one more layer that predicts the token after next. It serves training alone.

Position t reads the decoder's state at t - 1 and token t's embedding, and predicts token t + 1. So
it has the decoder's own targets and weights, except at a document's first token, which it leaves out.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from k3jax.config import Compute, ModelConfig
from k3jax.model.basics import RMSNorm, project
from k3jax.model.layer import Rows
from k3jax.model.mla import MLA
from k3jax.model.moe import MoE, Routing
from k3jax.parallel.context import halo
from k3jax.weights import Initializer, Role


def shifted(rows: Rows) -> Rows:
    """Each document's first token becomes padding, and a document of its own."""
    follows = rows.starts < jnp.arange(rows.starts.shape[1])
    return Rows(rows.starts + follows, rows.real & follows)


class MTP(nnx.Module):
    def __init__(self, config: ModelConfig, key: Array) -> None:
        init, width = Initializer(key, config.init_std), config.width
        self.hidden_norm, self.embedding_norm = RMSNorm(width), RMSNorm(width)
        self.merge = init.normal(Role.MATRIX, inputs=2 * width, width=width)
        self.attention_norm, self.attention = RMSNorm(width), MLA(config, init)
        self.ffn_norm, self.ffn = RMSNorm(width), MoE(config, init)
        self.final_norm = RMSNorm(width)

    @jax.named_scope("mtp")
    def __call__(
        self, hidden: Float[Array, "B T D"], embedded: Float[Array, "B T D"], rows: Rows, compute: Compute
    ) -> tuple[Float[Array, "B T D"], tuple[Float[Array, " H"], Routing]]:
        """The states that the shared head reads, each head's largest logit, and the router's counts."""
        rows, hidden = shifted(rows), self.hidden_norm(hidden)
        before = jnp.where(rows.real[..., None], jnp.concatenate([halo(hidden, 1), hidden[:, :-1]], axis=1), 0)
        x = project(jnp.concatenate([before, self.embedding_norm(embedded)], axis=-1), self.merge)
        update, largest = self.attention(self.attention_norm(x), rows.starts, compute)
        x += update
        update, routing = self.ffn(self.ffn_norm(x), rows.real, compute)
        max_logits = jnp.max(largest, axis=(0, 1), where=rows.real[..., None], initial=-jnp.inf)
        return self.final_norm(x + update), (max_logits, routing)
