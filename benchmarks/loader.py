"""The loader's rate, start-up and memory, on a corpus of one size and on one of ten times it.

python -m benchmarks.loader [--tokens=1e8]
"""

import argparse
import dataclasses
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from tabulate import tabulate

from curricula import K3_STAGES
from k3jax.config import PRESETS, Config, Data
from k3jax.config.timeline import Timeline
from k3jax.corpus.formats import megatron
from k3jax.data.layout import BatchLayout
from k3jax.prepare import prepare
from k3jax.training.fitting import load_data

HOSTS, STEPS = 16, 8  # this host reads its share of that many steps of 32M tokens


def write_megatron(prefix: Path, tokens: int) -> None:
    """Random bytes, in documents whose lengths are spread like the web's: a median of 400, and a long tail."""
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(6, 1.1, tokens // 740).astype("<i4") + 2
    with prefix.with_suffix(".bin").open("wb") as file:
        for part in np.array_split(sizes, 100):
            rng.integers(256, size=part.sum(), dtype="<u2").tofile(file)
    header = megatron.HEADER.pack(megatron.MAGIC, megatron.VERSION, 8, len(sizes), len(sizes) + 1)
    tables = sizes, 2 * (np.cumsum(sizes, dtype="<i8") - sizes), np.arange(len(sizes) + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))


def measure(data: Data, stage: int, at_end: bool, evidence: bool) -> list[float]:
    """In a fresh process, on one core, in a run of 15T tokens."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    plain = [dataclasses.replace(s, evidence=dataclasses.replace(s.evidence, share=0)) for s in K3_STAGES]
    model = dataclasses.replace(PRESETS["k3"].model, vision=None)
    config = Config(stages=K3_STAGES if evidence else tuple(plain), model=model, budget=PRESETS["k3"].budget, data=data)
    start = time.perf_counter()
    config, pipeline, _ = load_data(config)
    phase = Timeline(config).phases[stage]
    first = phase.last_step - STEPS + 1 if at_end else phase.steps_before + 1
    pipeline.training_row(phase, (first - phase.steps_before - 1) * phase.rows)
    started, layout = time.perf_counter(), BatchLayout(phase.stage.seq_len, 1, phase.rows // HOSTS, HOSTS, (0,))
    tokens = sum(batch.tokens.size for batch in pipeline.training_batches(phase, range(first, first + STEPS), layout))
    return [tokens / (time.perf_counter() - started) / 1e6, started - start, psutil.Process().memory_info().rss / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=float, default=1e8)
    size, table = int(parser.parse_args().tokens), []
    os.environ["JAX_PLATFORMS"] = "cpu"
    for tokens in (size, 10 * size):
        with tempfile.TemporaryDirectory() as folder:
            write_megatron(Path(folder, "raw"), tokens)
            prepare([f"{folder}/raw", f"--out={folder}/corpus"])
            kinds = {name: Data(paths=(f"{folder}/{name}",), cache=f"{folder}/cache") for name in ("corpus", "raw")}
            load_data(
                Config(stages=K3_STAGES, model=PRESETS["k3"].model, budget=PRESETS["k3"].budget, data=kinds["raw"])
            )
            cases = [("corpus", 0, False, False), ("corpus", 0, True, False), ("corpus", 3, True, False)]
            cases += [(kind, stage, True, kind == "corpus") for kind in kinds for stage in (0, 3)]
            for kind, stage, at_end, evidence in cases:
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    figures = fresh.submit(measure, kinds[kind], stage, at_end, evidence).result()
                name = "Megatron, in place" if kind == "raw" else "prepared" + ", with evidence rows" * evidence
                table.append([f"{tokens:.0e}", name, K3_STAGES[stage].name, "end" if at_end else "start", *figures])
    print(
        tabulate(
            table,
            ["tokens", "corpus", "stage", "from its", "M tokens/s", "first row, s", "MB"],
            floatfmt=".2f",
            disable_numparse=[0],
        )
    )


if __name__ == "__main__":
    main()
