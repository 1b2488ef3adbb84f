"""Where each of our stacked weights lies among the released tensors."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from k3jax.config import ModelConfig
from k3jax.data.images import PATCH
from k3jax.model.blueprint import MTP, Blueprint
from k3jax.model.stacking import lay_out

Shape = tuple[int, ...]
Region = tuple[slice, ...]

_OUTSIDE_LAYERS = {
    "embedding": "language_model.model.embed_tokens.weight",
    "final_mix.query": "language_model.model.output_attn_res_proj.weight",
    "final_mix.gain": "language_model.model.output_attn_res_norm.weight",
    "final_norm.gain": "language_model.model.norm.weight",
    "head": "language_model.lm_head.weight",
    "vision.embedding": "vision_tower.patch_embed.proj.weight",
    "vision.positions": "vision_tower.patch_embed.pos_emb.weight",
    "vision.final_norm.gain": "vision_tower.encoder.final_layernorm.weight",
    "vision.projector.hidden": "mm_projector.proj.0.weight",
    "vision.projector.out": "mm_projector.proj.2.weight",
    "vision.projector.norm.gain": "mm_projector.post_norm.weight",
}
_IN_A_VISION_BLOCK = {
    "vision.blocks.attention_norm.gain": "norm0.weight",
    "vision.blocks.qkv": "wqkv.weight",
    "vision.blocks.out": "wo.weight",
    "vision.blocks.mlp_norm.gain": "norm1.weight",
    "vision.blocks.up": "mlp.fc0.weight",
    "vision.blocks.down": "mlp.fc1.weight",
}
_IN_A_LAYER = {
    "attention_mix.query": "self_attention_res_proj.weight",
    "attention_mix.gain": "self_attention_res_norm.weight",
    "attention_norm.gain": "input_layernorm.weight",
    "ffn_mix.query": "mlp_res_proj.weight",
    "ffn_mix.gain": "mlp_res_norm.weight",
    "ffn_norm.gain": "post_attention_layernorm.weight",
    "attention.gate": "self_attn.g_proj.weight",
    "attention.out": "self_attn.o_proj.weight",
    # KDA
    **{f"attention.{x}.projection": f"self_attn.{x}_proj.weight" for x in "qkv"},
    **{f"attention.{x}.taps": f"self_attn.{x}_conv1d.weight" for x in "qkv"},
    "attention.beta": "self_attn.b_proj.weight",
    "attention.decay_down": "self_attn.f_a_proj.weight",
    "attention.decay_up": "self_attn.f_b_proj.weight",
    "attention.log_decay_rate": "self_attn.A_log",
    "attention.decay_bias": "self_attn.dt_bias",
    "attention.out_norm.gain": "self_attn.o_norm.weight",
    # MLA
    "attention.query_down": "self_attn.q_a_proj.weight",
    "attention.query_norm.gain": "self_attn.q_a_layernorm.weight",
    "attention.query_up": "self_attn.q_b_proj.weight",
    "attention.latent_down": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.latent_norm.gain": "self_attn.kv_a_layernorm.weight",
    "attention.key_up": "self_attn.kv_b_proj.weight",
    "attention.value_up": "self_attn.kv_b_proj.weight",
}
_DENSE = {f"ffn.{x}": f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")}
_MOE = {
    "ffn.router": "block_sparse_moe.gate.weight",
    "ffn.bias": "block_sparse_moe.gate.e_score_correction_bias",
    "ffn.down": "block_sparse_moe.routed_expert_down_proj.weight",
    "ffn.norm.gain": "block_sparse_moe.routed_expert_norm.weight",
    "ffn.up": "block_sparse_moe.routed_expert_up_proj.weight",
    "ffn.experts.gate": "block_sparse_moe.experts.{}.w1.weight",
    "ffn.experts.down": "block_sparse_moe.experts.{}.w2.weight",
    "ffn.experts.up": "block_sparse_moe.experts.{}.w3.weight",
    **{f"ffn.shared.{x}": f"block_sparse_moe.shared_experts.{x}_proj.weight" for x in ("gate", "up", "down")},
}
# All other tensors are bfloat16.
FLOAT32_ENDINGS = (".A_log", ".dt_bias", "_conv1d.weight", ".o_norm.weight", ".e_score_correction_bias")
PADDED_ENDING, ROUTED_PART = ".A_log", ".experts."


@dataclass(frozen=True)
class Form:
    """How one layer's or expert's weight lies in its released tensor, which is seen as a matrix.

    One of our axes runs along the columns, unless the weight is a vector. The others pick the row.
    """

    ours: Shape
    released: Shape
    column_axis: int | None
    first_row: int = 0
    head_rows: int = 0  # from one head's first row to the next one's, where others lie between

    @property
    def columns(self) -> int:
        return 1 if self.column_axis is None else self.ours[self.column_axis]

    @property
    def height(self) -> int:
        return math.prod(self.released) // self.columns

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The row of each place along our other axes."""
        *heads, size = (size for axis, size in enumerate(self.ours) if axis != self.column_axis)
        starts = np.arange(math.prod(heads)).reshape(*heads, 1) * (self.head_rows or size)
        return self.first_row + starts + np.arange(size)

    def locate(self, region: Region) -> tuple[np.ndarray, slice]:
        """The rows and the columns that hold this part of our weight."""
        others = tuple(part for axis, part in enumerate(region) if axis != self.column_axis)
        return self.rows[others], slice(None) if self.column_axis is None else region[self.column_axis]

    def by_rows(self, part: np.ndarray) -> np.ndarray:
        """A view of a part of our weight, with the columns last."""
        return part[..., None] if self.column_axis is None else np.moveaxis(part, self.column_axis, -1)

    def arrange(self, matrices: Any) -> Any:
        """From [..., rows, some columns] to our axes, in NumPy or JAX."""
        picked, leading = matrices[..., self.rows, :], matrices.ndim - 2
        if self.column_axis is None:
            return picked[..., 0]
        return picked.__array_namespace__().moveaxis(picked, -1, leading + self.column_axis)


class Placement(NamedTuple):
    """`ours[where]` lies in the released tensor as `form` says."""

    ours: str
    where: tuple[int, ...]
    released: str
    form: Form


def placements(blueprint: Blueprint) -> Iterator[Placement]:
    """Variable by variable. The release has no place for multi-token prediction."""
    config, layout = blueprint.config, lay_out(blueprint.config)
    for name, variable in blueprint.variables.items():
        if name in _OUTSIDE_LAYERS:
            yield Placement(name, (), _OUTSIDE_LAYERS[name], _form(name, variable.shape, config))
        elif name in _IN_A_VISION_BLOCK:
            form = _form(name, variable.shape[1:], config)
            for block in range(variable.shape[0]):
                yield Placement(name, (block,), f"vision_tower.encoder.blocks.{block}.{_IN_A_VISION_BLOCK[name]}", form)
        elif not name.startswith(MTP):
            _, stack, inner = name.split(".", 2)
            place = layout[int(stack)]
            released = (_IN_A_LAYER | (_DENSE if place.is_dense else _MOE))[inner]
            stacked = 3 if ROUTED_PART in released else 2
            form = _form(name, variable.shape[stacked:], config)
            for where in itertools.product(*map(range, variable.shape[:stacked])):
                layer = f"language_model.model.layers.{place.layers[where[0]][where[1]]}"
                yield Placement(name, where, f"{layer}.{released.format(where[-1])}", form)


def _form(name: str, shape: Shape, config: ModelConfig) -> Form:
    """Released matrices are [out, in], and ours [in, out]."""
    outputs = math.prod(shape[1:])
    if name.endswith((".key_up", ".value_up")):
        head_rows = config.content_key_width + config.value_width
        first_row = 0 if name.endswith(".key_up") else config.content_key_width
        return Form(shape, (config.heads * head_rows, shape[0]), 0, first_row, head_rows)
    if name.endswith(".taps"):
        return Form(shape, (outputs, 1, shape[0]), 0)
    if name == "vision.embedding":
        return Form(shape, (outputs, 3, PATCH, PATCH), 0)
    if name in ("embedding", "vision.positions"):
        return Form(shape, shape, len(shape) - 1)
    if len(shape) == 1:
        return Form(shape, (1, *shape) if name.endswith("_mix.query") else shape, None)
    return Form(shape, (outputs, shape[0]), 0)
