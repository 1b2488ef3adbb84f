"""Runs tasks on all cores, and shows their progress."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from tqdm import tqdm

from k3jax.corpus.recipe import Recipe
from k3jax.corpus.tasks import Bench, Merge, Scan
from k3jax.errors import StorageError
from k3jax.storage import Folder
from k3jax.tokenizers import Tokenizer

SECONDS_BETWEEN_LINES = 10

_done: Any  # in a worker, the count of progress that all share


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Processes start when there is work for several. With fewer tasks than cores, each task gets threads."""

    def __init__(
        self, folder: Folder, recipe: Recipe, tokenizer: Tokenizer, file_numbers: dict[str, int], cores: int
    ) -> None:
        self._folder, self._shared, self._cores = folder, (recipe, tokenizer, file_numbers), cores
        self._pool: ProcessPoolExecutor | None = None
        self._others = set(multiprocessing.active_children())

    def run(self, tasks: Sequence[Scan | Merge], title: str) -> None:
        threads = -(-self._cores // len(tasks))
        with contextlib.closing(_Progress(title, tasks)) as progress:
            if min(len(tasks), self._cores) == 1:
                for task in tasks:
                    task(Bench(self._folder, *self._shared, threads, progress.advance))
                return
            if not self._pool:
                context = multiprocessing.get_context("spawn")  # TensorStore's threads do not survive a fork
                self._done = context.Value("q")
                self._pool = ProcessPoolExecutor(self._cores, context, _start_worker, (self._done,))
                # It goes with each task. Given to a new worker, it would hold up the next until that one had started.
                self._pickled = pickle.dumps((str(self._folder), *self._shared))
            shown = self._done.value
            try:
                running = {self._pool.submit(_work, task, self._pickled, threads) for task in tasks}
                while running:
                    finished, running = wait(running, timeout=0.5, return_when=FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    progress.advance((done := self._done.get_obj().value) - shown)
                    shown = done
            except BrokenProcessPool:
                raise StorageError("a worker died, perhaps for want of memory; the same command continues") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            for worker in set(multiprocessing.active_children()) - self._others:
                worker.kill()
                worker.join()


class _Progress:
    """A bar on a terminal, and now and then a line in a pipe."""

    def __init__(self, title: str, tasks: Sequence[Scan | Merge]) -> None:
        units: dict[str, Any] = {"unit": "B", "unit_scale": True} if isinstance(tasks[0], Scan) else {"unit": "run"}
        self._meter = {"total": sum(task.size for task in tasks), **units}
        self._title, self._done, self._start = title, 0, time.monotonic()
        self._bar, self._printed = tqdm(desc=title, disable=None, leave=False, delay=1, **self._meter), self._start

    def advance(self, amount: int) -> None:
        self._done += amount
        self._bar.update(amount)
        if self._bar.disable and (now := time.monotonic()) - self._printed > SECONDS_BETWEEN_LINES:
            self._printed = now
            line = tqdm.format_meter(self._done, elapsed=now - self._start, prefix=self._title, ncols=0, **self._meter)
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


def _start_worker(done: Any) -> None:
    def end_with(wait_for_parent: Callable[[], None]) -> None:
        wait_for_parent()
        os._exit(1)

    global _done
    _done, parent = done, multiprocessing.parent_process()
    assert parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=end_with, args=[parent.join], daemon=True).start()


def _work(task: Scan | Merge, pickled: bytes, threads: int) -> None:
    task(_bench(pickled)._replace(threads=threads))


@functools.cache
def _bench(pickled: bytes) -> Bench:
    def advance(amount: int) -> None:
        with _done.get_lock():
            _done.value += amount

    folder, recipe, tokenizer, file_numbers = pickle.loads(pickled)
    return Bench(Folder(folder), recipe, tokenizer, file_numbers, 1, advance)
