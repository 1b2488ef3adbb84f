"""The rounds that make a corpus. What is done is read off the folder, so any job can continue or join in."""

import collections
import dataclasses
import functools
import re
from collections.abc import Sequence

import msgspec
import numpy as np

from k3jax.corpus.formats import megatron
from k3jax.corpus.manifest import FORMAT_VERSION, MANIFEST_FILE, UNFINISHED, Manifest, Totals, digest, read_manifest
from k3jax.corpus.parts import PARTS, part_name
from k3jax.corpus.recipe import Piece, Recipe, plan_units
from k3jax.corpus.tasks import LAST, Merge, Scan
from k3jax.corpus.workers import Workers
from k3jax.errors import UserError
from k3jax.storage import Folder
from k3jax.tokenizers import Tokenizer, store_tokenizer

WORK = "work"
MAX_UNITS = 2**18  # of 64 MB: 16 TB of text


def recipe_digest(files: Sequence[Piece], recipe: Recipe, tokenizer: Tokenizer) -> str:
    return digest(FORMAT_VERSION, files, dataclasses.asdict(recipe), tokenizer.fingerprint)


class Preparation:
    def __init__(
        self, folder: Folder, files: Sequence[Piece], recipe: Recipe, tokenizer: Tokenizer, cores: int
    ) -> None:
        self._folder, self._recipe, self._tokenizer = folder, recipe, tokenizer
        self._digest = recipe_digest(files, recipe, tokenizer)
        self._rounds_folder = f"{WORK}/{self._digest}"
        self._megatron_files = [
            (piece.file.path, megatron.read_header(piece.idx).dtype, piece.file.size)
            for piece in files
            if recipe.in_place and piece.idx
        ]
        self._files = files
        file_numbers = {path: number for number, (path, *_) in enumerate(self._megatron_files)}
        self._workers = Workers(folder, recipe, tokenizer, file_numbers, cores)
        self._claim()

    def result(self) -> Manifest | None:
        if (manifest := read_manifest(self._folder)) and manifest.recipe != self._digest:
            raise UserError(f"{self._folder} holds a corpus of other files or settings; delete it, or name another")
        return manifest

    def work(self, job: int = 0, jobs: int = 1, merges_alone: bool = False) -> bool:
        """Does this job's share of the next round. False if there is none."""
        if self.result():
            return False
        round_number = 0
        try:
            round_number, tasks = self._next_round()
            if self.result():  # the listing may have met the clearing up that follows it
                return False
            if round_number and merges_alone:
                job, jobs = 0, 1
            if not tasks:
                self._finish()
                return True
            if own := [task for number, task in tasks.items() if number % jobs == job]:
                self._delete_inputs(round_number - 1)
                self._workers.run(own, f"Merging, round {round_number}" if round_number else "Tokenising")
            return bool(own)
        except OSError:
            if self.result() or self._next_round()[0] > round_number:  # another job was quicker, and cleared up
                return True
            raise

    def enlist(self, job: int, jobs: int) -> None:
        if not self.result():
            self._folder.write(f"{WORK}/jobs/{job}", f"{self._digest} of {jobs}".encode())

    def check_others(self, jobs: int) -> None:
        """Or each job would leave the end to another."""
        for job in range(jobs):
            if self._folder.read(f"{WORK}/jobs/{job}") not in (None, f"{self._digest} of {jobs}".encode()):
                raise UserError(
                    f"shard {job} of {self._folder} last ran with other settings or files; run every shard with the "
                    "same flags, on files with the same paths, sizes and times"
                )

    def close(self) -> None:
        self._workers.close()

    @functools.cached_property
    def _units(self) -> dict[str, list[Piece]]:
        """Each goes by its own files, so that mending one file repeats little. File numbers depend on all."""
        if len(units := plan_units(self._files, self._recipe)) > MAX_UNITS:
            raise UserError("that is past the limit of about 16 TB for one corpus; prepare it as several")
        whole = self._digest if self._megatron_files else ""
        return {f"{WORK}/units/{digest(recipe_digest(u, self._recipe, self._tokenizer), whole)}": u for u in units}

    def _claim(self) -> None:
        if self._folder.read(MANIFEST_FILE) is None:
            others = [name for name in self._folder.names() if not name.startswith(MANIFEST_FILE)]
            if others and self._folder.read(MANIFEST_FILE) is None:  # or another job has just begun
                raise UserError(f"{self._folder} holds other files, such as {others[0]}; name an empty folder")
            self._folder.create(MANIFEST_FILE, UNFINISHED)

    def _next_round(self) -> tuple[int, dict[int, Scan | Merge]]:
        """Its number, and its unfinished tasks by theirs. Round 0 scans. After the last there are no tasks."""
        done = set(self._folder.names(f"{WORK}/"))
        if f"{self._rounds_folder}/runs.json" not in done:
            found = [match for name in done if (match := re.fullmatch(rf"(.+)/(\d+)({re.escape(LAST)})?", name))]
            written = collections.Counter(run[1] for run in found)
            last = {run[1]: int(run[2]) for run in found if run[3]}  # a listing may miss what is written meanwhile
            scans = enumerate(Scan(unit, pieces, written[unit]) for unit, pieces in self._units.items())
            if pending := {number: scan for number, scan in scans if scan.name not in last}:
                return 0, {**pending}
            names = [f"{unit}/{n}{LAST * (n == last[unit])}" for unit in self._units for n in range(last[unit] + 1)]
            self._folder.create(f"{self._rounds_folder}/runs.json", msgspec.json.encode(names))
        if not (rounds := self._merges()):
            return 0, {}
        whole = [number for number, merges in enumerate(rounds, 1) if all(merge.name in done for merge in merges)]
        if (number := max(whole, default=0)) == len(rounds):
            return number + 1, {}
        return number + 1, {index: merge for index, merge in enumerate(rounds[number]) if merge.name not in done}

    def _merges(self) -> list[list[Merge]]:
        """Each round halves the runs of a range, and the range, up to `fan_bits` times."""
        if (listed := self._folder.read(f"{self._rounds_folder}/runs.json")) is None:
            return []  # the corpus has just been finished
        ranges, rounds, prefix_bits = [msgspec.json.decode(listed)], list[list[Merge]](), 0
        total_bits = (len(ranges[0]) - 1).bit_length()
        for left in range(max(1, -(-total_bits // self._recipe.fan_bits)), 0, -1):
            bits = -(-(total_bits - prefix_bits) // left)
            merges, subranges, prefix_bits = list[Merge](), [], prefix_bits + bits
            for runs in ranges:
                for subrange in range(2**bits):
                    first = len(merges)
                    for start in range(0, len(runs), 2**bits):
                        name = f"{self._rounds_folder}/{len(rounds) + 1}/{len(merges)}"
                        part = part_name(self._digest, len(merges)) if left == 1 else None
                        merges.append(Merge(name, runs[start : start + 2**bits], subrange, bits, prefix_bits, part))
                    subranges.append([merge.name for merge in merges[first:]])
            ranges = subranges
            rounds.append(merges)
        return rounds

    def _delete_inputs(self, round_number: int) -> None:
        """Of a round that is done."""
        if round_number > 0:
            earlier = f"{self._rounds_folder}/{round_number - 1}"
            self._folder.delete_folder(earlier if round_number > 1 else f"{WORK}/units")

    def _finish(self) -> None:
        if not (rounds := self._merges()):
            return
        parts = [msgspec.json.decode(x, type=Totals) for x in self._folder.read_all(m.name for m in rounds[-1])]
        if not sum((totals := Totals.of(parts)).documents):
            examples = [example for found in totals.dropped.examples.values() for example in found]
            such_as = f", such as {examples[0]}" if examples else ""
            raise UserError(f"the data holds no text (dropped: {totals.dropped}{such_as})")
        manifest = Manifest(
            recipe=self._digest,
            tokenizer=store_tokenizer(self._folder, self._tokenizer),
            held_out=self._recipe.held_out,
            max_patches=self._recipe.max_patches,
            totals=totals,
            shelf_sizes=np.array([part.tokens for part in parts], "<i8").tobytes(),
            megatron_files=self._megatron_files,
        )
        self._folder.write(MANIFEST_FILE, msgspec.json.encode(manifest))
        for name in (WORK, *(f"{PARTS}/{other}" for other in self._folder.folders(PARTS) - {self._digest})):
            self._folder.delete_folder(name)
