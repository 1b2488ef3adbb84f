"""How a batch's rows spread over micro-batches, and over the groups of devices that each share a row."""

from collections.abc import Callable
from dataclasses import dataclass

from k3jax.data.batch import Batch, join
from k3jax.data.rows import Row, empty_row


@dataclass(frozen=True)
class BatchLayout:
    """A group takes its rows of a micro-batch joined into one. Empty rows fill what is left over."""

    seq_len: int
    micro_batches: int
    rows_per_group: int  # in a micro-batch
    groups: int
    own_groups: tuple[int, ...] | None = None  # that this host has devices of; by default all

    @property
    def capacity(self) -> int:
        return self.micro_batches * self.rows_per_group * self.groups

    def gather(self, make_row: Callable[[int], Row], rows: range) -> Batch:
        """This host's part of a batch of the numbered `rows`, as [micro-batches, own groups, tokens]."""
        places = [
            (micro_batch * self.groups + group) * self.rows_per_group + row
            for micro_batch in range(self.micro_batches)
            for group in self.own_groups or range(self.groups)
            for row in range(self.rows_per_group)
        ]
        joined = join([make_row(rows[place]) if place < len(rows) else empty_row(self.seq_len) for place in places])
        return Batch(*(field.reshape(self.micro_batches, -1, self.rows_per_group * self.seq_len) for field in joined))
