"""What a person sees while a run trains: a bar on a terminal, and plain lines in a pipe."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from k3jax.parallel.hosts import is_leader
from k3jax.units import count, duration

SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    """Once for all hosts, and above the bar."""
    if is_leader():
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


class Progress:
    def __init__(self, step: int, last_step: int) -> None:
        self._last_step = last_step
        self._last_line = -float("inf")
        self._bar = tqdm(
            total=last_step,
            initial=step,
            file=sys.stdout,
            disable=not (is_leader() and sys.stdout.isatty()),
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            leave=False,
        )

    def show_step(self, row: Mapping[str, Any], seconds_left: float) -> None:
        line = (
            f"stage {row['stage']}  step {row['step']}/{self._last_step}  loss {row['loss']:.3f}  "
            f"{count(row['tokens_per_s'])} tokens/s  {duration(seconds_left)} left"
        )
        if not self._bar.disable:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(row["step"] - self._bar.n)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES or row["step"] == self._last_step:
            self._last_line = time.monotonic()
            say(line)

    def show_evaluation(self, row: Mapping[str, Any]) -> None:
        say(
            f"Stage {row['stage']} done at step {row['step']}: held-out loss {row['val_loss']:.3f}, evidence accuracy "
            f"{row['evidence_accuracy']:.1%} at {row['seq_len']:,} tokens (chance {row['evidence_chance']:.1%})"
        )
        tasks = [name.removeprefix("evidence_accuracy/") for name in row if name.startswith("evidence_accuracy/")]
        for task in tasks:
            accuracy, chance, blanked = (
                row.get(f"evidence_{name}/{task}") for name in ("accuracy", "chance", "blanked")
            )
            if len(tasks) > 1 or blanked is not None:
                without = "" if blanked is None else f"; {blanked:.1%} with its pictures blanked"
                say(f"  {task:{max(map(len, tasks))}}  {accuracy:6.1%} (chance {chance:.1%}{without})")

    def close(self) -> None:
        self._bar.close()
