"""Each command but training as a process of its own: at a usual size, at ten times it, and with --help or a mistake."""

import argparse
import dataclasses
import os
import statistics
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.convert import call
from benchmarks.made_up import make_run
from benchmarks.prepare import read_samples, write_files
from benchmarks.processes import command, run
from k3jax.config.presets import NANO
from k3jax.errors import UserError

TRIES = 3
# RUN stands for a run with a checkpoint.
MISTAKES = (
    "train --config=1m_stage.py --optimizer.peak_rl=1",
    "train --config=1m_stage.py --model.experts_per_token=999",
    "train --config=1m_stage.py --model=k3",
    "train --config=1m_stage.py --data=nowhere",
    "train --config=quickstart.py --stages.64.evidence.facts=16",
    "train --config=1m_stage.py --stages.1m.evidence.facts=99",
    "show --config=1m_stage.py --data=nowhere",
    "prepare nowhere --out=corpus",
    "plan --config=1m_stage.py --model.experts_per_token=999",
    "plan --config=1m_stage.py --data=nowhere",
    "evaluate nowhere",
    "evaluate RUN --tasks=recal",
    "evaluate RUN --data=nowhere",
    "generate RUN --prompt=a --top_p=2",
    "generate RUN --prompt=a --image=nowhere.png",
    "convert RUN RUN",
    "report nowhere",
)


class Work(NamedTuple):
    arguments: Sequence[object]
    amount: float
    unit: str


def prepare(folder: Path, scale: int) -> Work:
    """With bytes as tokens, which leaves all the time to k3jax. `benchmarks.prepare` has real tokenizers."""
    (raw := folder / "raw").mkdir()
    samples = read_samples(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    size = write_files(samples, 50 * 10**6 * scale, raw, "jsonl")
    return Work([raw, f"--out={folder}/corpus"], size / 1e6, "MB")


def plan(_folder: Path, scale: int) -> Work:
    devices = 1024 * scale
    return Work(["--config=1m_stage.py", "--model=k3", f"--devices={devices}", "--quick"], devices, "devices")


def evaluate(folder: Path, scale: int) -> Work:
    """A question costs an eighth of a row."""
    length, tokens, questions = 2048, 2**15 * scale, 64 * scale
    flags = [f"--lengths={length}", f"--text_tokens={tokens}", f"--questions={questions}", "--all_text", "--no_save"]
    return Work([_nano_run(folder), *flags], 2 * tokens + questions * length / 8, "tokens")


def generate(folder: Path, scale: int) -> Work:
    (prompt := folder / "prompt.txt").write_text("def main():\n" * 80 * scale)
    flags = [f"--prompt_file={prompt}", f"--max_tokens={256 * scale}", "--stop"]
    return Work([_nano_run(folder), *flags], 256 * scale, "new tokens")


def convert(folder: Path, scale: int) -> Work:
    """Nearly all weights are experts."""
    model = dataclasses.replace(NANO, layers=13, latent_width=256, expert_width=256, experts=16 * scale)
    run(call("save_run", model, str(source := folder / "run")))
    size = sum(file.stat().st_size for file in source.rglob("*"))
    return Work([source, folder / "exported", "--experts=mxfp4"], size / 1e6, "MB")


def report(folder: Path, scale: int) -> Work:
    """Of K3's whole run, with every tenth step logged, and then with every step."""
    make_run(folder, "1m_stage.py", "k3", {"logging.every_steps": 10 // scale})
    with (folder / "metrics.jsonl").open("rb") as lines:
        return Work([folder], sum(1 for _ in lines), "logged steps")


COMMANDS: dict[str, Callable[[Path, int], Work]] = {
    work.__name__: work for work in (prepare, plan, evaluate, generate, convert, report)
}
COMPILING = ("evaluate", "generate")


def _nano_run(folder: Path) -> Path:
    if not (workdir := folder.parent / "nano").exists():
        run(call("save_run", dataclasses.replace(NANO, vision=None), str(workdir)))
    return workdir


def time_work(name: str, scratch: Path) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            arguments, amount, unit = COMMANDS[name](Path(folder), scale)
            os.sync()
            for label in [name, f"{name}, again"][: 1 + (name in COMPILING and scale == 1)]:
                _, seconds, peak = run(command(name, *arguments), XDG_CACHE_HOME=f"{scratch}/cache of {name} {scale}")
                figures = {"seconds": seconds, "peak GiB": peak, "a second": f"{amount / seconds:,.0f}"}
                rows.append({"command": label, "size": f"{amount:,.0f} {unit}"} | figures)
    return rows


def time_answers(scratch: Path) -> list[dict[str, object]]:
    workdir, rows = str(_nano_run(scratch / "answers")), list[dict[str, object]]()
    for line in [*(f"{name} --help" for name in ("train", "show", *COMMANDS)), *MISTAKES]:
        words = command(*(workdir if word == "RUN" else word for word in line.split()))
        tries = [run(words, UserError.status * (line in MISTAKES)).seconds for _ in range(TRIES)]
        rows.append({"command": line, f"seconds, the median of {TRIES}": statistics.median(tries)})
    return rows


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), [*COMMANDS, "answers"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for name in COMMANDS if name in chosen for row in time_work(name, Path(scratch))]
        print(tabulate(rows, "keys", floatfmt=".2f"), end="\n\n", flush=True)
        if "answers" in chosen:
            print(tabulate(time_answers(Path(scratch)), "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
