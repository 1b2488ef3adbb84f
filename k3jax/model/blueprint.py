"""A model without its values. Training, checkpoints and conversion hold flat dictionaries of arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from k3jax.config import Compute, ModelConfig
from k3jax.data.patches import QUAD
from k3jax.errors import UserError
from k3jax.model.decoder import Model
from k3jax.weights import Role, RouterBias, Weight
from pallas_kernels.platform import target_platform

Arrays = dict[str, Array]

VISION, MTP = "vision.", "mtp."  # how the names of these parts' variables begin


class Blueprint:
    def __init__(self, config: ModelConfig, compute: Compute, mtp_weight: float = 0.0) -> None:
        self.config, self.compute, self.mtp_weight = config, with_dtype(compute), mtp_weight
        self.dtype = str(self.compute.dtype)
        abstract = jax.eval_shape(lambda: self._create(jax.random.key(0)))
        self._structure = jax.tree.structure(abstract)
        self.variables = _variables(abstract)
        self.weights = {name: v for name, v in self.variables.items() if isinstance(v, Weight)}
        self.biases = {name: v for name, v in self.variables.items() if isinstance(v, RouterBias)}

    def initialize(self, key: Array) -> Arrays:
        return {name: v[...] for name, v in _variables(self._create(key)).items()}

    def assemble(self, arrays: Mapping[str, Any]) -> Model:
        return jax.tree.unflatten(self._structure, [arrays[name] for name in self.variables])

    def count(self, prefix: str) -> int:
        """The parameters whose names begin so. With the router biases, as in the released checkpoint."""
        return sum(variable.size for name, variable in self.variables.items() if name.startswith(prefix))

    @property
    def parameters(self) -> int:
        """With the vision tower. Like the release, no count here includes multi-token prediction."""
        return self.count("") - self.count(MTP)

    @property
    def text_parameters(self) -> int:
        return self.parameters - self.count(VISION)

    @property
    def routed_parameters(self) -> int:
        return sum(w.size for name, w in self.weights.items() if w.role is Role.EXPERTS and not name.startswith(MTP))

    @property
    def active_parameters(self) -> int:
        """What one token uses, without the input embedding and the vision tower."""
        return self.text_parameters - self._idle(self.routed_parameters) - self.weights["embedding"].size

    @property
    def trained_layers(self) -> tuple[int, int]:
        """KDA and MLA layers, with multi-token prediction's."""
        mla_layers = len(self.config.mla_layers)
        return self.config.layers - mla_layers, mla_layers + (self.mtp_weight > 0)

    def flops_per_token(self, seq_len: int) -> int:
        """Of the forward and backward pass, in a row of text that is one document. Recomputation is not counted."""
        config, (kda_layers, mla_layers), active = self.config, self.trained_layers, self.active_parameters
        if self.mtp_weight:
            active += self.count(MTP) - self._idle(self.count(f"{MTP}ffn.experts.")) + self.weights["head"].size
        attention = seq_len * (config.content_key_width + config.shared_key_width + config.value_width)
        mixing = config.heads * (mla_layers * attention + kda_layers * 6 * config.kda_head_width**2)
        return 3 * (2 * active + mixing)

    def flops_per_patch(self, item: int) -> int:
        """The same for the tower and the projector, in an image of `item` patches."""
        if not (tower := self.config.vision):
            return 0
        projector = self.count(f"{VISION}projector.")
        used = self.count(VISION) - projector + projector // QUAD
        return 3 * (2 * used + 4 * item * tower.layers * tower.heads * tower.head_width)

    def _idle(self, routed: int) -> int:
        """Of these parameters of routed experts, those that a token does not use."""
        return routed // self.config.experts * (self.config.experts - self.config.experts_per_token)

    def _create(self, key: Array) -> Model:
        return Model(self.config, self.compute, key, mtp=self.mtp_weight > 0)


def with_dtype(compute: Compute) -> Compute:
    return dataclasses.replace(
        compute, dtype=compute.dtype or ("float32" if target_platform() == "cpu" else "bfloat16")
    )


def check_shapes(found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]], source: object) -> None:
    """Refuses a missing, extra or reshaped weight."""
    for name in (*expected, *found):
        if found.get(name) != expected.get(name):
            stored, needed = (shapes.get(name, "no such weight") for shapes in (found, expected))
            raise UserError(f"{name}: {source} has {stored}, but the model has {needed}")


def _variables(model: Model) -> dict[str, nnx.Variable]:
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="."): variable for path, variable in leaves}
