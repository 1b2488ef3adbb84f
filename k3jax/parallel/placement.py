"""How one stage's steps are laid on the devices."""

from dataclasses import dataclass

from k3jax.config.values import Remat
from k3jax.data.patches import Capacity
from k3jax.parallel.mesh import Degrees


@dataclass(frozen=True)
class Placement:
    """A *group* is the devices that share a row. In each micro-batch it takes `rows` rows, joined into one."""

    degrees: Degrees
    remat: Remat
    seq_len: int
    micro_batches: int
    rows: int
    patches: Capacity | None = None  # of a device in a micro-batch

    @property
    def groups(self) -> int:
        return self.degrees.devices // self.degrees.context

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a batch."""
        return self.micro_batches, self.groups, self.rows * self.seq_len

    @property
    def tokens(self) -> int:
        """That a device takes at once."""
        return self.rows * self.seq_len // self.degrees.context
