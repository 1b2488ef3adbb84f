"""`python -m k3jax.prepare` against its tokenizer library's own batch call, at one size and at ten times it.

python -m benchmarks.prepare FOLDER_OF_TEXT [--tokenizer=openai-community/gpt2] [--megabytes=200] [--format=parquet]
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from tabulate import tabulate

from benchmarks.processes import command, run
from k3jax.corpus.formats.reader import zstd
from k3jax.corpus.workers import usable_cores
from k3jax.tokenizers import HUGGING_FACE_FILE, load_tokenizer
from k3jax.tokenizers.kimi import Kimi

DOCUMENT_CHARACTERS, FILE_BYTES, BATCH = 4000, 50 * 10**6, 1000  # about as in FineWeb


def read_samples(files: Iterable[Path]) -> list[str]:
    texts = (path.read_text(errors="replace") for path in sorted(files) if path.is_file())
    return [text[at : at + DOCUMENT_CHARACTERS] for text in texts for at in range(0, len(text), DOCUMENT_CHARACTERS)]


def files_of(samples: Sequence[str], size: int) -> Iterator[list[str]]:
    """The samples over and over, numbered so that none is a duplicate."""
    texts = (f"{number} {text}" for number, text in enumerate(itertools.cycle(samples)))
    for _ in range(-(-size // FILE_BYTES)):
        yield list(itertools.islice(texts, FILE_BYTES * len(samples) // sum(map(len, samples))))


def write_files(samples: Sequence[str], size: int, folder: Path, kind: str) -> int:
    total = 0
    for number, texts in enumerate(files_of(samples, size)):
        total += sum(len(text.encode()) for text in texts)
        if kind == "parquet":
            pq.write_table(pa.table({"text": texts}), folder / f"{number}.parquet", row_group_size=BATCH)
        else:
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
            (folder / f"{number}.{kind}").write_bytes(zstd.compress(lines) if kind.endswith("zst") else lines)
    return total


def library_seconds(name: str, samples: Sequence[str], size: int) -> float:
    """On all cores, with the texts in memory and the results thrown away."""
    tokenizer = load_tokenizer(name)
    encode: Callable[[list[str]], object]
    if isinstance(tokenizer, Kimi):
        encode = lambda texts: tokenizer.encoding.encode_ordinary_batch(texts, num_threads=usable_cores())  # noqa: E731
    else:
        encode = tokenizers.Tokenizer.from_str(tokenizer.files[HUGGING_FACE_FILE].decode()).compile().encode_batch
    seconds = 0.0
    for texts in files_of(samples, size):
        start = time.perf_counter()
        for first in range(0, len(texts), BATCH):
            encode(texts[first : first + BATCH])
        seconds += time.perf_counter() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--format", choices=["jsonl", "jsonl.zst", "parquet"], default="parquet")
    flags = parser.parse_args()
    samples, table = read_samples(flags.text.rglob("*")), []
    for size in (flags.megabytes * 10**6, flags.megabytes * 10**7):
        with tempfile.TemporaryDirectory() as raw, tempfile.TemporaryDirectory() as out:
            total = write_files(samples, size, Path(raw), flags.format) / 1e6
            os.sync()
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                library = fresh.submit(library_seconds, flags.tokenizer, samples, size).result()
            _, seconds, peak = run(command("prepare", raw, f"--out={out}", f"--tokenizer={flags.tokenizer}"))
        table.append([total, total / library, total / seconds, f"{library / seconds:.0%}", seconds, peak])
    print(
        tabulate(
            table, ["MB of text", "library, MB/s", "prepare, MB/s", "ratio", "seconds", "peak GiB"], floatfmt=".2f"
        )
    )


if __name__ == "__main__":
    main()
