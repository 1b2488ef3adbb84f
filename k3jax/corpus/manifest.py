"""The record that makes a folder a corpus. It is written last, so a half-written corpus never passes for whole."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Int
from tabulate import tabulate

from k3jax.config.data import LONG_DOCUMENTS
from k3jax.errors import UserError, check_version
from k3jax.storage import Folder

FORMAT_VERSION = 1
MANIFEST_FILE = "k3jax_corpus.json"
UNFINISHED = json.dumps({"format_version": FORMAT_VERSION, "unfinished": True}).encode()
# A part holds its documents shelf by shelf: the held-out ones, then the others by their least length.
HELD_OUT, SHELF_LENGTHS = 0, (0, *LONG_DOCUMENTS)
SHELVES = 1 + len(SHELF_LENGTHS)
EXAMPLES = 3


class Dropped(msgspec.Struct):
    """What was left out, by reason."""

    counts: dict[str, int] = {}
    examples: dict[str, list[str]] = {}

    def note(self, reason: str, example: str = "", count: int = 1) -> None:
        if count:
            self.counts[reason] = self.counts.get(reason, 0) + count
        if example and self.wants_example(reason):  # a file's name need not be UTF-8
            self.examples.setdefault(reason, []).append(example.encode(errors="backslashreplace").decode())

    def wants_example(self, reason: str) -> bool:
        return len(self.examples.get(reason, ())) < EXAMPLES

    def add(self, other: "Dropped") -> None:
        for reason, count in other.counts.items():
            self.note(reason, count=count)
            for example in other.examples.get(reason, ()):
                self.note(reason, example, count=0)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.counts.items())) or "nothing"


class Totals(msgspec.Struct):
    """Of one part, or of all."""

    documents: list[int]  # on each shelf
    tokens: list[int]
    lengths: dict[int, int]  # how many documents have a length of so many bits
    digest: int  # the sum of the documents' hashes
    pictures: int
    most_patches: int  # in one picture
    most_frames: int
    dropped: Dropped

    @classmethod
    def of(cls, parts: Iterable["Totals"]) -> "Totals":
        total = cls([0] * SHELVES, [0] * SHELVES, {}, 0, 0, 0, 0, Dropped())
        for part in parts:
            total.documents = [sum(pair) for pair in zip(total.documents, part.documents, strict=True)]
            total.tokens = [sum(pair) for pair in zip(total.tokens, part.tokens, strict=True)]
            total.lengths = dict(Counter(total.lengths) + Counter(part.lengths))
            total.digest, total.pictures = (total.digest + part.digest) % 2**64, total.pictures + part.pictures
            total.most_patches = max(total.most_patches, part.most_patches)
            total.most_frames = max(total.most_frames, part.most_frames)
            total.dropped.add(part.dropped)
        return total


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    recipe: str  # a digest of the inputs and settings, and the name of the parts' folder
    tokenizer: dict[str, str]  # its name and fingerprint
    held_out: float
    max_patches: int
    totals: Totals
    shelf_sizes: bytes  # `part_tokens`, as 64-bit numbers
    megatron_files: list[tuple[str, str, int]]  # the path, type and size of each .bin file that the parts point into

    @property
    def part_tokens(self) -> Int[np.ndarray, "parts shelves"]:
        return np.frombuffer(self.shelf_sizes, "<i8").reshape(-1, SHELVES)

    @property
    def fingerprint(self) -> str:
        """Of all that a run reads. Names, formats, order and the number of jobs make no difference."""
        totals = self.totals
        shrunk_to = self.max_patches if totals.pictures else None
        return digest(
            self.tokenizer["fingerprint"], totals.digest, totals.documents, totals.tokens, self.held_out, shrunk_to
        )


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def read_manifest(folder: Folder) -> Manifest | None:
    """None unless the corpus is whole."""
    if (content := folder.read(MANIFEST_FILE)) in (None, UNFINISHED):
        return None
    try:
        check_version(json.loads(content or b"")["format_version"], FORMAT_VERSION, folder)
        return msgspec.json.decode(content or b"", type=Manifest)
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeError, msgspec.DecodeError) as error:
        raise UserError(f"{folder / MANIFEST_FILE} is damaged ({error!r}); prepare the corpus again") from None


def summarise(manifest: Manifest) -> str:
    totals = manifest.totals
    facts = {
        "Documents": f"{sum(totals.documents):,}, of which {totals.documents[HELD_OUT]:,} held out",
        "Tokens": f"{sum(totals.tokens):,}, of which {totals.tokens[HELD_OUT]:,} held out",
        "Held out": "" if totals.documents[HELD_OUT] else "nothing, so a run on this alone sets some of its text aside",
        "Pictures": f"{totals.pictures:,}, of up to {totals.most_patches:,} patches" if totals.pictures else "",
        "Tokenizer": "{name} (fingerprint {fingerprint})".format(**manifest.tokenizer),
        "Fingerprint": manifest.fingerprint,
        "Dropped": str(totals.dropped),
        **{f"{reason}, such as": "\n".join(examples) for reason, examples in totals.dropped.examples.items()},
    }
    most = max(totals.lengths.values())
    histogram = [
        (f"{2 ** (bits - 1):,} to {2**bits - 1:,}", f"{count:,}", "#" * -(-40 * count // most))
        for bits in range(min(totals.lengths), max(totals.lengths) + 1)
        for count in [totals.lengths.get(bits, 0)]
    ]
    lengths = tabulate(histogram, ("tokens", "documents", ""), colalign=("right", "right"), disable_numparse=True)
    return (
        f"{tabulate([fact for fact in facts.items() if fact[1]], tablefmt='plain', disable_numparse=True)}\n\n{lengths}"
    )
