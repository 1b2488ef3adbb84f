"""The two kinds of work that make a corpus. Each task's output is a pure function of its input, written atomically."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import pyarrow as pa

from k3jax.corpus.documents import Scanner, token_type
from k3jax.corpus.manifest import Dropped
from k3jax.corpus.parts import write_part
from k3jax.corpus.recipe import Piece, Recipe
from k3jax.corpus.runs import join, read_runs, write_run
from k3jax.storage import Folder
from k3jax.tokenizers import Tokenizer

LAST = ".last"


class Bench(NamedTuple):
    """What all tasks of a process share."""

    folder: Folder
    recipe: Recipe
    tokenizer: Tokenizer
    file_numbers: dict[str, int]  # of the Megatron files
    threads: int
    advance: Callable[[int], None]


@dataclass(frozen=True)
class Scan:
    """Reads and tokenises a unit into runs, named by their number. The last one's name says so."""

    name: str
    pieces: list[Piece]
    written: int  # runs that an earlier job left

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def __call__(self, bench: Bench) -> None:
        scanner = Scanner(bench.recipe, bench.tokenizer, bench.file_numbers, bench.advance)
        tables: list[pa.Table] = []
        number = size = 0
        with ThreadPoolExecutor(bench.threads) as pool:
            waiting: collections.deque[Future[pa.Table]] = collections.deque()

            def finish(keep: int) -> Iterator[pa.Table]:
                while len(waiting) > keep:
                    yield waiting.popleft().result()

            for block in scanner.blocks(self.pieces):
                if size >= bench.recipe.run_bytes * 1.25:  # a unit that is a little over stays in one
                    if number >= self.written:
                        write_run(bench.folder, f"{self.name}/{number}", join([*tables, *finish(0)], Dropped()), 0)
                    tables, number, size = [], number + 1, 0
                size += block.size
                if number < self.written:
                    continue
                if bench.threads == 1:
                    tables.append(block.encode(bench.tokenizer, bench.recipe.in_place))
                else:
                    waiting.append(pool.submit(block.encode, bench.tokenizer, bench.recipe.in_place))
                    tables += finish(2 * bench.threads)
            write_run(bench.folder, f"{self.name}/{number}{LAST}", join([*tables, *finish(0)], scanner.dropped), 0)


@dataclass(frozen=True)
class Merge:
    """Joins one subrange of some runs into a run, or in the last round into a part and its totals."""

    name: str
    runs: list[str]
    subrange: int
    bits: int  # of the subrange
    prefix_bits: int  # with those
    part: str | None
    size = 1

    def __call__(self, bench: Bench) -> None:
        run = read_runs([bench.folder / name for name in self.runs], self.subrange, self.bits)
        if self.part is None:
            write_run(bench.folder, self.name, run, self.prefix_bits)
        else:
            totals = write_part(bench.folder, self.part, run, bench.recipe, token_type(bench.tokenizer))
            bench.folder.write(self.name, msgspec.json.encode(totals))
        bench.advance(self.size)
