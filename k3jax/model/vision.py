"""The vision tower (MoonViT-V2) and its projector, on a run of whole images and clips."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from k3jax.config import Compute, ModelConfig, VisionConfig
from k3jax.data.images import MAX_FRAMES, MERGE
from k3jax.data.patches import PATCH_VALUES, QUAD, Patches
from k3jax.model.basics import RMSNorm, project
from k3jax.weights import Initializer, Role
from pallas_kernels.attention.bidirectional import bidirectional_attention
from pallas_kernels.products import product

NORM_EPSILON = 2.0**-23  # float32's
LONGEST_WAVE = 10_000  # of the encodings of time, rows and columns


class Block(nnx.Module):
    def __init__(self, config: VisionConfig, init: Initializer) -> None:
        self.heads, inner = config.heads, config.heads * config.head_width
        self.attention_norm, self.mlp_norm = RMSNorm(config.width, NORM_EPSILON), RMSNorm(config.width, NORM_EPSILON)
        self.qkv = init.normal(Role.MATRIX, width=config.width, channels=3 * inner)
        self.out = init.normal(Role.MATRIX, inputs=inner, width=config.width)
        self.up = init.normal(Role.MATRIX, width=config.width, channels=config.mlp_width)
        self.down = init.normal(Role.MATRIX, inputs=config.mlp_width, width=config.width)

    def __call__(
        self, x: Float[Array, "P N"], items: Int[Array, " P"], angles: Float[Array, "P K"], compute: Compute
    ) -> Float[Array, "P N"]:
        q, k, v = jnp.unstack(project(self.attention_norm(x), self.qkv).reshape(len(x), 3, self.heads, -1), axis=1)
        backend, interpret = compute.vision_attention_backend, compute.interpret
        mixed = bidirectional_attention(_rotate(q, angles), _rotate(k, angles), v, items, backend, interpret)
        x += project(mixed.reshape(len(x), -1).astype(x.dtype), self.out)
        return x + project(_gelu(project(self.mlp_norm(x), self.up), approximate=True), self.down)


class Projector(nnx.Module):
    def __init__(self, merged: int, width: int, init: Initializer) -> None:
        self.hidden = init.normal(Role.MATRIX, width=merged, channels=merged)
        self.out = init.normal(Role.MATRIX, inputs=merged, width=width)
        self.norm = RMSNorm(width)

    def __call__(self, x: Float[Array, "M N"]) -> Float[Array, "M D"]:
        return self.norm(project(_gelu(project(x, self.hidden), approximate=False), self.out))


class Vision(nnx.Module):
    def __init__(self, model: ModelConfig, config: VisionConfig, key: Array) -> None:
        own_key, block_key = jax.random.split(key)
        init, side = Initializer(own_key, model.init_std), config.table_side
        self.head_width = config.head_width
        self.embedding = init.normal(Role.TABLE, inputs=PATCH_VALUES, width=config.width)
        self.positions = init.normal(Role.TABLE, rows=side, columns=side, width=config.width)
        create = jax.vmap(lambda key: Block(config, Initializer(key, model.init_std)))
        self.blocks = create(jax.random.split(block_key, config.layers))
        self.final_norm = RMSNorm(config.width, NORM_EPSILON)
        self.projector = Projector(QUAD * config.width, model.width, init)

    def __call__(self, patches: Patches, compute: Compute, remat: bool = True) -> Float[Array, "quads D"]:
        """A token's features lie at the quad of its first frame."""
        grids = jnp.maximum(patches.grids, 1)  # a quad of padding is an item of its own
        frames, rows, columns = (x[:, None] for x in grids.T)
        token, frame = jnp.divmod(patches.numbers[:, None], frames)
        row = MERGE * (token // columns) + jnp.arange(QUAD) // MERGE
        column = MERGE * (token % columns) + jnp.arange(QUAD) % MERGE

        pixels = (patches.pixels.reshape(-1, QUAD, PATCH_VALUES) / 127.5 - 1).astype(compute.dtype)
        x = project(pixels, self.embedding, jnp.float32)
        x += self._resized_table((row + 0.5) / (MERGE * rows), (column + 0.5) / (MERGE * columns), compute)
        times = frame * _frequencies(x.shape[-1] // 2)
        x += jnp.where(frames > 1, jnp.concatenate([jnp.sin(times), jnp.cos(times)], axis=-1), 0)[:, None]

        channel = jnp.arange(self.head_width)  # a pair of them turns by the column, and the next by the row
        place = jnp.where(channel % 4 < 2, column.reshape(-1, 1), row.reshape(-1, 1))
        angles = place * jnp.repeat(_frequencies(self.head_width // 4), 4)
        items = jnp.repeat(jnp.arange(len(grids)) - patches.numbers, QUAD)

        def apply(x: Array, block: Block) -> tuple[Array, None]:
            return block(x, items, angles, compute), None

        x = lax.collapse(x, 0, 2).astype(compute.dtype)
        x, _ = lax.scan(jax.checkpoint(apply) if remat else apply, x, self.blocks)
        quads = self.final_norm(x).reshape(len(grids), -1).astype(jnp.float32)
        total = sum(jnp.where(later < frames, jnp.roll(quads, -later, axis=0), 0) for later in range(MAX_FRAMES))
        return self.projector((total / frames).astype(x.dtype))

    def _resized_table(self, down: Array, across: Array, compute: Compute) -> Array:
        """Bilinear samples at these fractions of its sides. As a product, so that the gradient is no scatter-add."""
        side, table = self.positions.shape[0], lax.collapse(self.positions[...], 0, 2)
        centres = (jnp.clip(fraction.reshape(-1, 1) * side - 0.5, 0, side - 1) for fraction in (down, across))
        by_row, by_column = (jnp.maximum(1 - abs(centre - jnp.arange(side)), 0) for centre in centres)
        shares = lax.collapse(by_row[:, :, None] * by_column[:, None], 1)
        return product("pn,nd->pd", shares, table, compute.dtype).reshape(*down.shape, -1)


def _frequencies(count: int) -> Array:
    return LONGEST_WAVE ** (-jnp.arange(count) / count)


def _rotate(x: Float[Array, "P H K"], angles: Float[Array, "P K"]) -> Float[Array, "P H K"]:
    """Turns each adjacent pair of channels by its angle. A last axis of 2 would waste a TPU's lanes."""
    partner = jnp.where(jnp.arange(x.shape[-1]) % 2, jnp.roll(x, 1, axis=-1), -jnp.roll(x, -1, axis=-1))
    return (x * jnp.cos(angles)[:, None] + partner * jnp.sin(angles)[:, None]).astype(x.dtype)


def _gelu(x: Array, approximate: bool) -> Array:
    return jax.nn.gelu(x.astype(jnp.float32), approximate).astype(x.dtype)
