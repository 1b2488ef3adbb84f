"""The Kimi Delta Attention layer."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from k3jax.config import Compute, ModelConfig
from k3jax.model.basics import RMSNorm, project
from k3jax.model.chunk import Chunk
from k3jax.parallel.context import halo
from k3jax.parallel.context_kda import kda_across_shards
from k3jax.weights import Initializer, Role, vector
from pallas_kernels.convolution import TAPS, convolve
from pallas_kernels.kda import kda
from pallas_kernels.kda.gates import NO_DECAY_LOGIT, bounded_log_decay


class KDAMemory(NamedTuple):
    """All that the layer keeps of a text, however long."""

    state: Float[Array, "B H K K"]  # float32
    tails: Float[Array, "B H 3 taps-1 K"]  # the last inputs to the convolutions of q, k and v


class ConvolvedProjection(nnx.Module):
    """silu(conv(W x)), with a causal depthwise convolution that stops at a document's start."""

    def __init__(self, config: ModelConfig, init: Initializer) -> None:
        heads, channels = config.heads, config.kda_head_width
        self.projection = init.normal(Role.HEADS, width=config.width, heads=heads, channels=channels)
        self.taps = init.uniform(Role.TABLE, -(TAPS**-0.5), TAPS**-0.5, taps=TAPS, heads=heads, channels=channels)

    def __call__(
        self, x: Float[Array, "B T D"], position: Int[Array, "B T"], compute: Compute
    ) -> Float[Array, "B T H K"]:
        projected = project(x, self.projection)
        return self._convolve(projected, halo(projected, TAPS - 1), position, compute)

    def resume(
        self, x: Float[Array, "B T D"], tail: Float[Array, "B H taps-1 K"], chunk: Chunk, compute: Compute
    ) -> tuple[Float[Array, "B T H K"], Float[Array, "B H taps-1 K"]]:
        before, projected = tail.swapaxes(1, 2), project(x, self.projection)
        joined = jnp.concatenate([before, projected], axis=1)
        new_tail = jax.vmap(lambda row, count: lax.dynamic_slice_in_dim(row, count, TAPS - 1))(joined, chunk.counts)
        return self._convolve(projected, before, chunk.positions, compute), new_tail.swapaxes(1, 2)

    @jax.named_scope("convolution")
    def _convolve(self, projected: Array, before: Array, position: Array, compute: Compute) -> Array:
        return convolve(projected, before, self.taps[...], position, compute.convolution_backend, compute.interpret)


class KDA(nnx.Module):
    def __init__(self, config: ModelConfig, init: Initializer) -> None:
        width, heads, head_width = config.width, config.heads, config.kda_head_width
        inner = heads * head_width
        self.q = ConvolvedProjection(config, init)
        self.k = ConvolvedProjection(config, init)
        self.v = ConvolvedProjection(config, init)
        self.beta = init.normal(Role.TABLE, width=width, heads=heads)
        self.decay_down = init.normal(Role.MATRIX, width=width, channels=head_width)
        self.decay_up = init.normal(Role.MATRIX, rank=head_width, channels=inner)
        self.log_decay_rate = vector(0, heads)
        # The inverse softplus of a log-uniform step.
        self.decay_bias = init.uniform(Role.VECTOR, math.log(1e-3), math.log(0.1), channels=inner)
        self.decay_bias[...] = jnp.log(jnp.expm1(jnp.exp(self.decay_bias[...])))
        self.out_norm = RMSNorm(head_width)
        self.gate = init.normal(Role.MATRIX, width=width, channels=inner)
        self.out = init.normal(Role.MATRIX, inputs=inner, width=width)

    def __call__(self, x: Float[Array, "B T D"], starts: Int[Array, "B T"], compute: Compute) -> Float[Array, "B T D"]:
        position = jnp.arange(x.shape[1]) - starts
        q, k, v = (part(x, position, compute) for part in (self.q, self.k, self.v))
        inputs = q, k, v, *self._gates(x)
        kernel = functools.partial(kda, backend=compute.kda_backend, interpret=compute.interpret, activate=True)
        with jax.named_scope("kda_core"):
            out = kda_across_shards(kernel, inputs, starts)
        return self._output(x, out)

    def resume(
        self, x: Float[Array, "B T D"], memory: KDAMemory, chunk: Chunk, compute: Compute
    ) -> tuple[Float[Array, "B T D"], KDAMemory]:
        """The output for tokens that follow those in `memory`, and the memory of them all."""
        state, tails = map(chunk.take, memory)
        convolved = [part.resume(x, tails[:, :, i], chunk, compute) for i, part in enumerate((self.q, self.k, self.v))]
        (q, k, v), new_tails = zip(*convolved, strict=True)
        decay_logits, beta = self._gates(x)
        decay_logits = jnp.where(chunk.real[..., None, None], decay_logits, NO_DECAY_LOGIT)
        beta = jnp.where(chunk.real[..., None], beta, 0)
        backend = "reference" if x.shape[1] == 1 else compute.kda_backend  # the others would fill a whole chunk
        out, state = kda(q, k, v, decay_logits, beta, None, state, backend, compute.interpret, activate=True)
        return self._output(x, out), KDAMemory(*map(chunk.put, memory, (state, jnp.stack(new_tails, axis=2))))

    def log_decay(self, x: Float[Array, "B T D"]) -> Float[Array, "B T H K"]:
        """What the recurrence applies at each token."""
        return bounded_log_decay(self._gates(x)[0])

    def _gates(self, x: Array) -> tuple[Array, Array]:
        """The decay's logits, and beta."""
        beta = jax.nn.sigmoid(project(x, self.beta, jnp.float32))
        decay = project(project(x, self.decay_down), self.decay_up, jnp.float32) + self.decay_bias[...]
        return decay.reshape(*beta.shape, -1) * jnp.exp(self.log_decay_rate[...])[:, None], beta

    def _output(self, x: Array, out: Array) -> Array:
        gate = jax.nn.sigmoid(project(x, self.gate, jnp.float32))
        return project((self.out_norm(out).reshape(gate.shape) * gate).astype(x.dtype), self.out)
