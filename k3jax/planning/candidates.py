"""Every placement that a stage's settings allow."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TypeVar, get_args

from k3jax.config import Config, MeshShape, Stage
from k3jax.config.timeline import Phase
from k3jax.config.values import Remat
from k3jax.data.patches import Capacity
from k3jax.parallel.mesh import Degrees
from k3jax.parallel.placement import Placement
from k3jax.planning.chips import GIB, Cluster

T = TypeVar("T")

MIN_SHARD = 4  # tokens: a convolution's halo comes from one neighbour
MAX_UNROLLED_LAYERS = 16  # without rematerialisation, compile time grows with depth


@dataclasses.dataclass(frozen=True)
class Wishes:
    """What the user fixed for a stage. None leaves the choice to us."""

    replica: int | None = None
    fsdp: int | None = None
    context: int | None = None
    expert: int | None = None
    remat: Remat | None = None
    micro_batch_tokens: int | None = None

    @classmethod
    def of(cls, config: Config, stage: Stage) -> "Wishes":
        sections = {field.name: (stage.mesh, config.mesh) for field in dataclasses.fields(MeshShape)}
        both = sections | dict.fromkeys(["remat", "micro_batch_tokens"], (stage, config.compute))
        return cls(**{name: getattr(own, name) or getattr(run, name) for name, (own, run) in both.items()})

    def fixed(self) -> dict[str, object]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


def placements(config: Config, phase: Phase, wishes: Wishes, cluster: Cluster) -> Iterator[Placement]:
    on_cpu = cluster.chip.platform == "cpu"  # where larger micro-batches only leave the cache
    limits = [2**power for power in range(11, 14 if on_cpu else 17)]
    policies = [
        remat
        for remat in get_args(Remat)
        if (remat != "none" or config.model.layers <= MAX_UNROLLED_LAYERS) and (remat != "offload" or not on_cpu)
    ]
    offloaded = config.model.layers * config.model.width * (4 if config.compute.dtype == "float32" or on_cpu else 2)
    for degrees in meshes(config, phase.stage, wishes, cluster):
        rows = -(-phase.rows * degrees.context // degrees.devices)
        most = (limit * degrees.context // phase.stage.seq_len for limit in _or(wishes.micro_batch_tokens, limits))
        for count, remat in itertools.product(
            sorted({-(-rows // max(1, n)) for n in most}), _or(wishes.remat, policies)
        ):
            placement = Placement(degrees, remat, phase.stage.seq_len, count, -(-rows // count))
            if remat != "offload" or placement.tokens * offloaded <= cluster.offload_memory:
                yield with_patches(placement, config, phase.stage)


def with_patches(placement: Placement, config: Config, stage: Stage) -> Placement:
    """With room for the pictures of any stage whose rows could fill this shape, so that those share one program."""
    if not (config.model.vision and stage.patches.row):
        return placement
    tokens, shards = placement.rows * placement.seq_len, placement.degrees.context
    alike = (other for other in (stage, *config.stages) if tokens % other.seq_len == 0)
    needs = [Capacity.of(other.patches, other.seq_len, tokens // other.seq_len, shards) for other in alike]
    return dataclasses.replace(placement, patches=Capacity(*map(max, zip(*needs, strict=True))))


def meshes(config: Config, stage: Stage, wishes: Wishes, cluster: Cluster) -> Iterator[Degrees]:
    divisors = [n for n in range(1, cluster.devices + 1) if cluster.devices % n == 0]
    contexts = [n for n in _or(wishes.context, divisors) if not context_problem(stage.seq_len, n)]
    experts = [n for n in _or(wishes.expert, divisors) if config.model.experts % n == 0]
    for context, expert, replica in itertools.product(contexts, experts, _or(wishes.replica, divisors)):
        fsdp, rest = divmod(cluster.devices, replica * math.lcm(context, expert))
        if not rest and wishes.fsdp in (None, fsdp) and config.model.width % fsdp == replica % cluster.slices == 0:
            yield Degrees(replica, fsdp, context, expert)


def context_problem(seq_len: int, context: int) -> str | None:
    if context > 1 and (seq_len % (2 * context) or seq_len // context < MIN_SHARD):
        return f"context={context} does not divide {seq_len} tokens into even shards of {MIN_SHARD} or more"
    return None


def why_none(config: Config, stage: Stage, wishes: Wishes, cluster: Cluster) -> str:
    model = config.model
    if any(meshes(config, stage, wishes, cluster)):
        return f"offloading needs more than the {cluster.offload_memory / GIB:.1f} GiB that the host has for a device"
    if problem := context_problem(stage.seq_len, wishes.context or 1):
        return problem
    if model.experts % (wishes.expert or 1):
        return f"expert={wishes.expert} does not divide the model's {model.experts} experts"
    if wishes.fsdp and cluster.devices % wishes.fsdp == 0 and model.width % wishes.fsdp:
        return f"fsdp={wishes.fsdp} does not divide the model's width of {model.width}"
    asked = " ".join(f"{name}={size}" for name, size in wishes.fixed().items() if name in Degrees._fields)
    slices = f" in {cluster.slices} slices, which only replicas may span" if cluster.slices > 1 else ""
    return f"a mesh of {asked} does not divide {cluster.devices} device(s){slices}"


def _or(wish: T | None, choices: list[T]) -> list[T]:
    return choices if wish is None else [wish]
