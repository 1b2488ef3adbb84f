"""Training runs by the command that users call, one on each core. A finished run is never trained again."""

import os
import queue
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from k3jax.storage import Folder
from k3jax.training.metrics import Row, read_rows

In, Out = TypeVar("In"), TypeVar("Out")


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
    def last_evaluation(self) -> Row:
        return [row for row in read_rows(Folder(str(self.workdir))) if "val_loss" in row][-1]


class Lab:
    def __init__(self, folder: Path, data: Sequence[str], seeds: int) -> None:
        self.folder, self.seeds, self._data = folder.absolute(), range(seeds), [f"--data={path}" for path in data]
        self._cores: queue.Queue[int] = queue.Queue()
        for core in os.sched_getaffinity(0):
            self._cores.put(core)
        self._runs: dict[str, Run] = {}

    def train(self, arm: Arm, seed: int = 0) -> Run:
        settings = dict(sorted(arm.settings.items())) | {"seed": seed}
        name = ",".join([arm.config.stem, *(f"{key.split('.')[-1]}={value}" for key, value in settings.items())])
        if name not in self._runs:
            flags = [f"--config={arm.config}", f"--workdir={self.folder / name}", *self._data]
            self.call("train", *flags, *(f"--{key}={value}" for key, value in settings.items()))
            self._runs[name] = Run(self.folder / name)
        return self._runs[name]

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

    def call(self, command: str, *arguments: str) -> str:
        core = self._cores.get()
        try:
            print(f"k3jax.{command}", *arguments, file=sys.stderr, flush=True)
            return subprocess.run(
                ["taskset", "--cpu-list", str(core), sys.executable, "-m", f"k3jax.{command}", *arguments],
                env={"JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled"), **os.environ},
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            ).stdout
        finally:
            self._cores.put(core)


def side_by_side(function: Callable[[In], Out], inputs: Iterable[In]) -> list[Out]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, inputs))
