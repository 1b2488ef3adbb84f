"""A step's time and memory by formula: quick enough to rank every placement. None of it is measured."""

import functools
from dataclasses import dataclass, replace

import jax.numpy as jnp

from k3jax.data.patches import PATCH_VALUES
from k3jax.model.blueprint import VISION, Blueprint
from k3jax.model.windows import window_patches
from k3jax.optim.muon import ADAMW_ROLES, NEWTON_SCHULZ_STEPS
from k3jax.parallel.experts import round_size
from k3jax.parallel.placement import Placement
from k3jax.planning.chips import Chip
from k3jax.planning.traffic import Exchange, Part, bytes_by_link, exchanges, held_weights
from k3jax.weights import Role

FLOP_EFFICIENCY, LINK_EFFICIENCY = 0.6, 0.8
BLOCKWISE_ATTENTION = 1.25  # times the cost of one call, for expanding latents and merging blocks
HOST_RATE = 25e9
ASSUMPTIONS = (
    f"Times assume {FLOP_EFFICIENCY:.0%} of the peak FLOP/s, {LINK_EFFICIENCY:.0%} of each link's rate, no overlap of "
    "the two, rows that are one document, routing even enough for no extra round, and pictures that fill a stage's "
    "budget of patches, up to a quarter of its tokens."
)


@dataclass(frozen=True)
class Estimate:
    placement: Placement
    seconds: float  # of a step
    memory: dict[str, float]  # bytes on a device, by kind
    exchanges: list[Exchange]
    links: dict[str, float]  # bytes that a device sends in a step

    @property
    def bytes(self) -> float:
        return sum(self.memory.values())


class Estimator:
    def __init__(self, blueprint: Blueprint, chip: Chip, muon: bool) -> None:
        self.blueprint, self.model, self.chip, self.muon = blueprint, blueprint.config, chip, muon
        self.item = jnp.dtype(blueprint.dtype).itemsize
        self._held = functools.cache(functools.partial(held_weights, blueprint))
        self._flops_per_token = functools.cache(blueprint.flops_per_token)
        self._flops_per_patch = functools.cache(blueprint.flops_per_patch)
        self._layers, self._tower = sum(blueprint.trained_layers), blueprint.count(VISION)
        self._routed = sum(w.size for w in blueprint.weights.values() if w.role is Role.EXPERTS)
        self._muon_flops = muon * sum(
            w.size * NEWTON_SCHULZ_STEPS * 5 * min(w.sizes[-2 - (w.role is Role.HEADS)], w.sizes[-1])
            for w in blueprint.weights.values()
            if w.role not in ADAMW_ROLES
        )

    def __call__(self, placement: Placement) -> Estimate:
        found = exchanges(self.blueprint, placement, self._held(placement.degrees), self.muon)
        links, chip = bytes_by_link(found, placement.degrees, self.chip.island), self.chip
        waiting = (links["fast"] / chip.fast_link_rate + links["network"] / chip.network_rate) / LINK_EFFICIENCY
        return Estimate(placement, self._busy_seconds(placement) + waiting, self._memory(placement), found, links)

    def with_pipeline(self, placement: Placement, depth: int) -> Estimate:
        """If `depth` such meshes each ran a part of the layers, one forward and one backward pass in turn.

        k3jax has no pipeline axis. This says what one would gain.
        """
        whole, model = self(placement), self.model
        stream = placement.tokens * model.width * (model.residual_blocks / 2 + 1) * (self.item + 4)
        each = whole.seconds / depth / placement.micro_batches + stream / self.chip.network_rate / LINK_EFFICIENCY
        memory = whole.memory | {kind: whole.memory[kind] / depth for kind in ("weights", "optimizer", "gradients")}
        return replace(whole, seconds=each * (placement.micro_batches + depth - 1), memory=memory)

    def vision_flops(self, placement: Placement) -> float:
        """Of one device in a step, without recomputation."""
        if not (capacity := placement.patches):
            return 0
        patches = min(capacity.total, placement.tokens) * placement.micro_batches
        return patches * self._flops_per_patch(capacity.item)

    def _busy_seconds(self, placement: Placement) -> float:
        model, degrees, again = self.model, placement.degrees, placement.remat != "none"
        flops = plain = float(self._flops_per_token(placement.seq_len))
        if degrees.context > 1:
            flops += (BLOCKWISE_ATTENTION - 1) * (plain - self._flops_per_token(0))
            flops += 1.5 * 18 * (model.layers - len(model.mla_layers)) * model.heads * model.kda_head_width**2
        flops *= 4 / 3 if again else 1
        if degrees.expert > 1:  # its backward pass recomputes each round
            flops += 2 * self._routed * model.experts_per_token / model.experts
        flops = flops * placement.tokens * placement.micro_batches + self._muon_flops / degrees.devices
        flops += self.vision_flops(placement) * (4 + again) / 3  # its backward pass recomputes each window

        # Every micro-batch reads the weights, and writes and adds up their gradients.
        moved = self._gathered(placement, "layers") * (self.item * (2 + again) + 16)
        offloaded = 2 * self._layer_inputs(placement) * (placement.remat == "offload")
        each = moved / self.chip.memory_rate + offloaded / HOST_RATE
        return flops / (self.chip.flops * FLOP_EFFICIENCY) + each * placement.micro_batches

    def _memory(self, placement: Placement) -> dict[str, float]:
        """The factors of the activations were fitted to compiled steps."""
        model, degrees, tokens, item = self.model, placement.degrees, placement.tokens, self.item
        held = self._held(degrees)
        weights = 4 * sum(held.values())
        second_moments = 4 * sum(size for kind, size in held.items() if kind.role in ADAMW_ROLES or not self.muon)

        rows = at_once = tokens * model.experts_per_token
        if degrees.expert > 1:
            at_once = round_size(rows, degrees.expert)[0] * degrees.expert
        inner = model.heads * model.kda_head_width
        heads = tokens * inner * (12 * item + 16)
        mixing = heads + tokens * (8 * item * model.width + 16 * model.experts)
        experts = item * (2 * rows * model.latent_width + at_once * (model.latent_width + 4 * model.expert_width))
        latents = tokens * degrees.context * (model.key_value_rank + model.shared_key_width) * (degrees.context > 1)
        layer_weights = self._gathered(placement, "layers") / (self._layers - 1)
        layer = mixing + experts + layer_weights * item
        everything = (layer + latents * item) * self._layers
        kept = {"none": everything, "layer": self._layer_inputs(placement), "offload": 0}[placement.remat]
        kept += (self._layers - model.layers) * tokens * model.width * item  # the embeddings' gradient from MTP
        kept += placement.patches.total * placement.micro_batches * PATCH_VALUES if placement.patches else 0

        head = self._gathered(placement, "tables") / 2 * (item + 8)
        logits = 12 * min(tokens * model.vocab_size, 2**28)
        blocks = tokens * model.width * model.residual_blocks * (item + 8)
        beyond_kda = max(0, latents * (item + 4) - heads / 2)  # an MLA layer keeps less for its heads
        working = blocks + max(layer + beyond_kda + layer_weights * 4, head + logits, self._window(placement))
        gradients = weights * (1 if placement.micro_batches == 1 else 2)
        state = {"weights": weights, "optimizer": weights + second_moments, "gradients": gradients}
        unfused = 1.6 if self.chip.platform == "cpu" else 1
        return state | {"activations": kept * unfused, "working": working * unfused}

    def _window(self, placement: Placement) -> float:
        """The tower's backward pass: its whole weights, two gradients, and the activations of one window."""
        if not (placement.patches and (tower := self.model.vision)):
            return 0
        inner = tower.heads * tower.head_width
        kept = self.item * (4 * tower.width + 4 * inner + tower.mlp_width) + 4 * (inner + 4 * tower.mlp_width)
        each = kept if placement.remat == "none" else self.item * tower.width
        patch = tower.layers * each + kept + (14 * self.item + 16) * inner + self.item * tower.table_side**2
        return 12 * self._tower + patch * window_patches(placement.patches, self.chip.platform)

    def _gathered(self, placement: Placement, part: Part) -> float:
        held = self._held(placement.degrees).items()
        return sum(size * placement.degrees.size(kind.gathering) for kind, size in held if kind.part == part)

    def _layer_inputs(self, placement: Placement) -> float:
        return self.model.layers * placement.tokens * self.model.width * self.item
