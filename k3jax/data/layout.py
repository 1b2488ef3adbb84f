"""How a batch's rows spread over micro-batches, and over the groups of devices that each share a row."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax

from k3jax.data.batch import Batch, join
from k3jax.data.patches import Capacity, Patches, cut
from k3jax.data.rows import Row, empty_row


@dataclass(frozen=True)
class BatchLayout:
    """A group takes its rows of a micro-batch joined into one. Empty rows fill what is left over."""

    seq_len: int
    micro_batches: int
    rows_per_group: int  # in a micro-batch
    groups: int
    own_groups: tuple[int, ...] | None = None  # that this host has devices of; by default all
    patches: Capacity | None = None  # of each context shard
    shards: int = 1
    own_shards: tuple[int, ...] | None = None  # likewise. Only these get their pictures

    @property
    def capacity(self) -> int:
        return self.micro_batches * self.rows_per_group * self.groups

    @property
    def own_places(self) -> list[int]:
        """Which rows of a batch this host holds, in the order in which it holds them."""
        return [
            (micro_batch * self.groups + group) * self.rows_per_group + row
            for micro_batch in range(self.micro_batches)
            for group in self.own_groups or range(self.groups)
            for row in range(self.rows_per_group)
        ]

    def gather(self, make_row: Callable[[int], Row], rows: range, threads: int = 1) -> Batch:
        """This host's part of a batch of the numbered `rows`, as [micro-batches, own groups, tokens]."""

        def row_at(place: int) -> Row:
            return make_row(rows[place]) if place < len(rows) else empty_row(self.seq_len)

        with ThreadPoolExecutor(threads) as pool:
            made = list((pool.map if threads > 1 else map)(row_at, self.own_places))
        shape = self.micro_batches, -1, self.rows_per_group * self.seq_len
        return jax.tree.map(lambda field: field.reshape(shape), join(made))._replace(patches=self._pack(made))

    def _pack(self, rows: Sequence[Row]) -> Patches | None:
        """Each shard gets every picture that its tokens show some of."""
        items = [row.items for row in rows]
        if self.patches is None:
            if any(items):
                raise ValueError("rows have pictures, but their stage has no budget of patches, or the model no tower")
            return None
        joined, shards = self.rows_per_group * self.seq_len, self.own_shards or range(self.shards)
        count, length = len(rows) // self.rows_per_group, joined // self.shards
        patches = Patches.empty(self.patches, count, len(shards))
        for number, (place, shard) in itertools.product(range(count), enumerate(shards)):
            first = number * joined + shard * length
            patches.fill(cut(items, self.seq_len, range(first, first + length)), number, place)
        return jax.tree.map(
            lambda x: x.reshape(self.micro_batches, count // self.micro_batches, -1, *x.shape[3:]), patches
        )
