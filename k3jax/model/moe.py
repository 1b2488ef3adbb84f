"""Stable LatentMoE: routed experts at half width, beside shared ones. No token is dropped."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from k3jax.config import Compute, ModelConfig
from k3jax.model.basics import MLP, RMSNorm, project, situ_glu
from k3jax.optim.quantile_balancing import margin_histogram
from k3jax.parallel.experts import deal, exchange
from k3jax.parallel.mesh import EXPERT, shards
from k3jax.weights import Initializer, Role, RouterBias
from pallas_kernels.grouped_matmul import grouped_matmul
from pallas_kernels.routing import count, invert_permutation, pick, top_k


class Routing(NamedTuple):
    """Counts over real tokens."""

    load: Int[Array, "*layers E"]
    histogram: Int[Array, "*layers E bins"]


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, init: Initializer) -> None:
        experts, latent, hidden = config.experts, config.latent_width, config.expert_width
        self.gate = init.normal(Role.EXPERTS, experts=experts, latent=latent, expert_width=hidden)
        self.up = init.normal(Role.EXPERTS, experts=experts, latent=latent, expert_width=hidden)
        self.down = init.normal(Role.EXPERTS, experts=experts, expert_width=hidden, latent=latent)

    def __call__(
        self,
        x: Float[Array, "M N"],
        choices: Int[Array, "M chosen"],
        shares: Float[Array, "M chosen"],
        compute: Compute,
    ) -> Float[Array, "M N"]:
        """The weighted sum of each token's chosen experts, in float32. A choice past the last adds nothing."""
        apply, held = functools.partial(Experts._apply, compute=compute), self.gate.shape[0]
        if shards(EXPERT) == 1:
            out = apply(self, jnp.repeat(x, choices.shape[1], axis=0), choices.ravel())
        else:
            out = exchange(apply, held, self, x, choices)
        return jnp.sum(out.reshape(*choices.shape, -1) * shares[..., None], axis=1)

    def _apply(self, rows: Array, experts: Array, compute: Compute) -> Array:
        """Each row through its expert, of those on this device."""
        order = jnp.argsort(experts)
        inverse, sizes = invert_permutation(order), count(experts[:, None], self.gate.shape[0])
        multiply = functools.partial(grouped_matmul, group_sizes=sizes, backend=compute.experts_backend)
        rows = _permute(rows, order, inverse)
        hidden = situ_glu(multiply(rows, self.gate[...]), multiply(rows, self.up[...]))
        return _permute(multiply(hidden, self.down[...]), inverse, order)


class MoE(nnx.Module):
    def __init__(self, config: ModelConfig, init: Initializer) -> None:
        self.experts_per_token = config.experts_per_token
        self.router = init.normal(Role.ROUTER, width=config.width, channels=config.experts)
        self.bias = RouterBias(jnp.zeros(config.experts, jnp.float32))
        self.down = init.normal(Role.MATRIX, width=config.width, latent=config.latent_width)
        self.experts = Experts(config, init)
        self.norm = RMSNorm(config.latent_width)
        self.up = init.normal(Role.MATRIX, latent=config.latent_width, width=config.width)
        self.shared = MLP(config.width, config.shared_experts * config.expert_width, init)

    def __call__(
        self, x: Float[Array, "B T D"], real: Bool[Array, "B T"], compute: Compute
    ) -> tuple[Float[Array, "B T D"], Routing]:
        tokens = x.reshape(-1, x.shape[-1])
        with jax.named_scope("router"):
            scores = jax.nn.sigmoid(project(tokens.astype(jnp.float32), self.router))
            choices, shares, routing = self.route(scores, real.ravel())
        # Padding is all alike, and would crowd a few experts.
        choices = jnp.where(real.reshape(-1, 1), choices, self.bias.size)
        with jax.named_scope("experts"):
            latents = deal(project(tokens, self.down))
            routed = self.experts(latents, deal(choices, fill=self.bias.size), deal(shares), compute)
        routed = deal(self.norm(routed).astype(x.dtype))[: len(tokens)]  # normalised first, so that it travels narrow
        out = project(routed, self.up) + self.shared(tokens)
        return out.reshape(x.shape), routing

    def route(
        self, scores: Float[Array, "M E"], real: Bool[Array, " M"]
    ) -> tuple[Int[Array, "M chosen"], Float[Array, "M chosen"], Routing]:
        """Each token's experts, their shares of its output, and the counts."""
        frozen_scores, bias = lax.stop_gradient((scores, self.bias[...]))
        # The best expert that a token passes over sets the bar that Quantile Balancing measures from.
        best, indices = top_k(frozen_scores + bias, self.experts_per_token + 1)
        choices = indices[:, :-1]
        chosen, load = pick(scores, choices), count(choices, len(bias), real)
        histogram = margin_histogram(best[:, -1:] - frozen_scores, bias, real)
        # The tiny term is for a token whose chosen scores all underflow.
        return choices, chosen / (chosen.sum(axis=1, keepdims=True) + 1e-18), Routing(load, histogram)


@jax.custom_vjp
def _permute(rows: Array, order: Array, inverse: Array) -> Array:
    """rows[order], whose gradient is a gather too, not a slow scatter-add."""
    return rows.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


_permute.defvjp(
    lambda rows, order, inverse: (_permute(rows, order, inverse), (order, inverse)),
    lambda saved, cotangent: (_permute(cotangent, saved[1], saved[0]), None, None),
)
