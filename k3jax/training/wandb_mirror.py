"""Copies the rows of metrics to Weights & Biases. Its client has a process to itself, and nothing there stops a run."""

import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from k3jax.config import Logging
from k3jax.config.loading import flatten
from k3jax.errors import CRASHED, Stopped, UserError, warn
from k3jax.storage import Folder, brief
from k3jax.training.metrics import Row
from k3jax.training.workdir import WANDB, find_run

ID_FILE = f"{WANDB}run_id"
FINISH_SECONDS = 30


def check_installed(logging: Logging) -> None:
    """By its metadata: a folder of its logs would import under the same name."""
    if logging.wandb_project and not any(importlib.metadata.distributions(name="wandb")):
        raise UserError("logging.wandb_project needs the wandb package; in k3jax's folder, pip install '.[wandb]'")


class WandbMirror:
    """The process starts with the first row, so only on the host that logs."""

    def __init__(self, workdir: Folder, logging: Logging) -> None:
        self._workdir, self._is_on = workdir, bool(logging.wandb_project)
        self._process: subprocess.Popen[bytes] | None = None
        self._sender = ThreadPoolExecutor(max_workers=1)  # a pipe that is full or broken concerns only this thread

    def __enter__(self) -> "WandbMirror":
        return self

    def log(self, row: Row) -> None:
        if self._is_on and not self._process:
            command = [sys.executable, "-m", __name__, str(self._workdir)]
            try:
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            except OSError as error:
                self._is_on = False
                _warn(brief(error))
        self._send(row)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._process:
            return
        self._send(0 if error is None or isinstance(error, Stopped) else CRASHED)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(FINISH_SECONDS)
        if self._process.poll() is None:
            self._process.kill()
            _warn(f"it did not finish within {FINISH_SECONDS} s")
        elif self._process.returncode:
            _warn(f"its process ended with status {self._process.returncode}")

    def _send(self, message: Row | int) -> None:
        if self._process and (pipe := self._process.stdin):
            self._sender.submit(lambda: (pipe.write(f"{json.dumps(message)}\n".encode()), pipe.flush()))


def _forward(workdir: Folder, messages: Iterable[Row | int]) -> None:
    """Rows, and then the job's exit status, unless it was killed."""
    import wandb

    config = find_run(workdir).config
    workdir.create(ID_FILE, uuid.uuid4().hex.encode())
    run = wandb.init(
        project=config.logging.wandb_project,
        id=(workdir.read(ID_FILE) or b"").decode().strip(),
        resume="allow",
        name=os.environ.get("WANDB_NAME") or os.path.basename(str(workdir)),
        dir=os.environ.get("WANDB_DIR") or workdir.local,
        config=flatten(config),
        settings=wandb.Settings(quiet=True, console="off"),
    )
    # W&B's own step must rise, and would drop the steps that are trained again after a crash or --go_back_to.
    run.define_metric("*", step_metric="step")
    status = CRASHED
    for message in messages:
        if isinstance(message, int):
            status = message
            break
        run.log({name: value for name, value in message.items() if not isinstance(value, list | dict)})
    run.finish(status)


def _warn(why: str) -> None:
    warn(f"Weights & Biases may lack rows of this job ({why}); the work directory gets them all")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to all, and the last rows come after it
    try:
        _forward(Folder(sys.argv[1]), map(json.loads, sys.stdin))
    except Exception as error:
        _warn(brief(error))
