"""Training runs by the command that users call, one on each core. A finished run is never trained again."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from k3jax.evaluation.results import TaskAccuracy
from k3jax.evaluation.saved import read_evaluations
from k3jax.storage import Folder
from k3jax.training.metrics import Row, read_rows

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Arm:
    config: Path
    settings: dict[str, Any] = field(default_factory=dict)

    def but(self, setting: str, value: Any) -> "Arm":
        return replace(self, settings=self.settings | {setting: value})


@dataclass(frozen=True)
class Run:
    workdir: Path

    @property
    def steps(self) -> list[Row]:
        return [row for row in read_rows(Folder(str(self.workdir))) if "loss" in row]

    @property
    def loss(self) -> float:
        """On held-out text, at the end."""
        return float([row for row in read_rows(Folder(str(self.workdir))) if "val_loss" in row][-1]["val_loss"])


class Lab:
    def __init__(self, folder: Path, data: Sequence[str], seeds: int) -> None:
        self.folder, self.seeds, self.data_flags = folder.absolute(), range(seeds), [f"--data={path}" for path in data]
        self._cores: queue.Queue[int] = queue.Queue()
        for core in os.sched_getaffinity(0):
            self._cores.put(core)
        self._locks: dict[str, threading.Lock] = {}
        self._finished: set[str] = set()

    def train(self, arm: Arm, seed: int = 0) -> Run:
        settings = dict(sorted(arm.settings.items())) | {"seed": seed}
        name = ",".join([arm.config.stem, *(f"{_short(key)}={value}" for key, value in settings.items())])
        with self._locks.setdefault(name, threading.Lock()):  # studies share runs
            if name not in self._finished:
                flags = [f"--config={arm.config}", f"--workdir={self.folder / name}", *self.data_flags]
                self._call("train", *flags, *(f"--{key}={value}" for key, value in settings.items()))
                self._finished.add(name)
        return Run(self.folder / name)

    def recall(self, run: Run, lengths: Sequence[int], questions: int) -> list[TaskAccuracy]:
        """At the run's end. What the run already holds is not measured again."""

        def stored() -> dict[int, TaskAccuracy]:
            rows = read_evaluations(Folder(str(run.workdir)))[-1].evidence
            return {row.length: row for row in rows if row.questions >= questions}

        if missing := ",".join(str(length) for length in lengths if length not in stored()):
            self._call(
                "evaluate", str(run.workdir), "--parts=evidence", f"--lengths={missing}", f"--questions={questions}"
            )
        return [stored()[length] for length in lengths]

    def repeat(self, arm: Arm) -> list[Run]:
        return side_by_side(lambda seed: self.train(arm, seed), self.seeds)

    def tune(
        self, arm: Arm, setting: str, first: float, factor: float, cost: Callable[[Run], float]
    ) -> tuple[Arm, dict[float, float]]:
        """Tries values a factor apart, with seed 0, until the best has a worse one on each side. With all the costs."""
        costs: dict[int, float] = {}

        def value(power: int) -> float:
            return float(f"{first * factor**power:.3g}")

        best = 0
        while new := [power for power in (best - 1, best, best + 1) if power not in costs]:
            runs = side_by_side(lambda power: self.train(arm.but(setting, value(power))), new)
            costs |= dict(zip(new, map(cost, runs), strict=True))
            best = min(costs, key=lambda power: costs[power])
        return arm.but(setting, value(best)), {value(power): costs[power] for power in sorted(costs)}

    def _call(self, command: str, *arguments: str) -> None:
        core = self._cores.get()
        try:
            print(f"k3jax.{command}", *arguments, file=sys.stderr, flush=True)
            subprocess.run(
                ["taskset", "--cpu-list", str(core), sys.executable, "-m", f"k3jax.{command}", *arguments],
                env={"JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled"), **os.environ},
                stdout=subprocess.DEVNULL,
                check=True,
            )
        finally:
            self._cores.put(core)


def _short(setting: str) -> str:
    """Without its section."""
    return setting.split(".", 1)[-1]


def side_by_side(function: Callable[[In], Out], inputs: Iterable[In]) -> list[Out]:
    with ThreadPoolExecutor(max_workers=64) as pool:
        return list(pool.map(function, inputs))
