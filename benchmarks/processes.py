"""Runs a command, and measures it."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

SECONDS_BETWEEN_SAMPLES = 0.1


class Finished(NamedTuple):
    lines: list[tuple[float, str]]  # of its output and errors, each with the seconds after which it came
    seconds: float
    peak_gib: float  # resident, in all its processes together

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)

    def seconds_until(self, words: str) -> float:
        return next(seconds for seconds, line in self.lines if words in line)


def command(name: str, *arguments: object) -> list[str]:
    """One of k3jax's."""
    return [sys.executable, "-m", f"k3jax.{name}", *map(str, arguments)]


def run(words: Sequence[str], status: int = 0, **environment: str) -> Finished:
    """Any other exit status ends the benchmark, with the command's output."""
    start, ended = time.perf_counter(), threading.Event()
    process = subprocess.Popen(
        words, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert process.stdout
    with ThreadPoolExecutor(1) as sampler:
        sampled = sampler.submit(_sample_peak, psutil.Process(process.pid), ended)
        try:
            lines = [(time.perf_counter() - start, line) for line in process.stdout]
            _, ending, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        finally:
            ended.set()
    # Linux's own figure misses no moment, but is of one process, and starts from the peak of the one that started it.
    is_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    finished = Finished(lines, seconds, max(sampled.result(), 1024 * usage.ru_maxrss * is_own) / 2**30)
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(f"{' '.join(words)} ended with status {os.waitstatus_to_exitcode(ending)}:\n{finished.output}")
    return finished


def _sample_peak(process: psutil.Process, ended: threading.Event) -> int:
    peak = 0
    while not ended.wait(SECONDS_BETWEEN_SAMPLES):
        with contextlib.suppress(psutil.Error):  # one has just ended
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
    return peak
