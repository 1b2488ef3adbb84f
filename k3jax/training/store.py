"""All that a job writes to its work directory. Each host saves its own shards, and the first writes the rest."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from k3jax.config.timeline import Timeline
from k3jax.errors import StorageError, UserError
from k3jax.evaluation.saved import delete_after
from k3jax.parallel.hosts import is_leader, on_all_hosts, on_leader
from k3jax.storage import Folder, brief
from k3jax.tokenizers import Tokenizer, store_tokenizer
from k3jax.training import checkpoints
from k3jax.training.lease import Lease, check_shared
from k3jax.training.metrics import MetricsLog, Row
from k3jax.training.state import TrainState
from k3jax.training.workdir import CHECKPOINTS, Contents, Run, read_contents, write_newest, write_run


class Store:
    def __init__(
        self, workdir: Folder, run: Run, timeline: Timeline, mirror: Callable[[Row], None] = lambda _: None
    ) -> None:
        self._workdir, self._run, self._mirror = workdir, run, mirror
        self._stage_ends = {phase.last_step for phase in timeline.phases}
        self._lease: Lease | None = None  # the leader's, as are the next two
        self._log: MetricsLog | None = None
        self._steps: list[int] = []
        self._finisher = ThreadPoolExecutor(max_workers=1)
        self._saving: Future[None] = self._finisher.submit(lambda: None)
        self._saved_at = time.monotonic()

    def open(self, free_version: bytes, seen: Contents, step: int, tokenizer: Tokenizer) -> None:
        """Takes the lease, and removes all that came after `step`. The directory must still be as `seen`."""
        seconds = self._run.config.limits.lease_seconds

        def take() -> str:
            self._lease = Lease(self._workdir, free_version, seconds)
            if read_contents(self._workdir) != seen:
                raise UserError(f"another job changed {self._workdir} while this one was starting; start it again")
            return self._lease.token

        token = on_leader(take)
        on_all_hosts(lambda: check_shared(self._workdir, token, seconds))
        on_leader(lambda: self._cut_back(seen, step, tokenizer))

    def log(self, row: Row) -> None:
        if self._log and self._leads():
            self._log.write(row)
            self._mirror(row)

    def sync_log(self) -> None:
        if self._log and self._leads():
            self._log.sync()

    def write(self, name: str, content: bytes) -> None:
        if self._leads():
            self._workdir.write(name, content)

    def is_saving(self) -> bool:
        """Raises if the last save has failed."""
        if done := self._saving.done():
            self._saving.result()
        return not done

    def save_is_overdue(self) -> bool:
        """By the leader's clock, and never while the last one is being written. Raises if that has failed."""
        minutes = (time.monotonic() - self._saved_at) / 60
        return not self.is_saving() and is_leader() and minutes > self._run.config.checkpoint.every_minutes

    def save(self, step: int, tokens: int, state: TrainState) -> None:
        """Returns once the state is in host memory. The step is the data position: batches follow from it."""
        self._saving.result()
        self.sync_log()  # so that no checkpoint is ahead of the metrics
        record = self._run.to_json() | {"position": {"step": step, "tokens": tokens}}
        try:
            response = checkpoints.start_saving(
                self._workdir, step, state, record, self._run.config.limits.setup_seconds
            )
        except UserError:
            raise
        except Exception as error:
            raise self._failure(step, error) from None
        self._saving, self._saved_at = self._finisher.submit(self._finish, step, response), time.monotonic()

    def close(self) -> None:
        """Waits for the save in flight, and raises if it failed."""
        try:
            self._finisher.shutdown()
            self._saving.result()
            self.sync_log()
        finally:
            if self._log:
                self._log.close()
            if self._lease:
                self._lease.close()

    def _leads(self) -> bool:
        """Whether this host holds the lease, as of now."""
        if self._lease:
            self._lease.check()
        return self._lease is not None

    def _cut_back(self, seen: Contents, step: int, tokenizer: Tokenizer) -> None:
        """After a crash at any point in here, the same command does the rest."""
        workdir, self._steps = self._workdir, [saved for saved in seen.steps if saved <= step]
        if seen.run and self._steps:
            write_newest(workdir, step)
        delete_after(workdir, step)
        for later in reversed(seen.steps[len(self._steps) :]):
            checkpoints.delete(workdir, later)
        for folder in workdir.folders(CHECKPOINTS.removesuffix("/")) - set(map(str, self._steps)):
            if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", folder):  # a save or a deletion that was cut short
                workdir.delete_folder(CHECKPOINTS + folder)
        if tokenizer.files and not seen.run:
            store_tokenizer(workdir, tokenizer)
        write_run(workdir, self._run)
        self._log = MetricsLog(workdir, step)
        self._prune()

    def _finish(self, step: int, response: Any) -> None:
        try:
            response.result()
        except Exception as error:
            raise self._failure(step, error) from None
        if self._leads():
            self._steps.append(step)
            write_newest(self._workdir, step)
            self._prune()

    def _prune(self) -> None:
        """Keeps the newest few, and the last of each stage."""
        for step in set(self._steps[: -self._run.config.checkpoint.keep]) - self._stage_ends:
            if self._leads():
                checkpoints.delete(self._workdir, step)
                self._steps.remove(step)

    def _failure(self, step: int, error: Exception) -> StorageError:
        return StorageError(f"saving step {step} to {self._workdir} failed ({brief(error)}); earlier checkpoints stand")
