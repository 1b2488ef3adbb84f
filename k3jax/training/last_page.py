"""The report that a job leaves when it ends. A process of its own makes it, so that it cannot fail the job."""

import subprocess
import sys

from k3jax.config import Config
from k3jax.errors import warn
from k3jax.parallel.hosts import is_leader
from k3jax.storage import Folder, brief
from k3jax.training.progress import say

SECONDS = 120  # JAX lets the other hosts wait 300 for this one to exit


def leave_report(config: Config) -> None:
    if not (config.logging.report and is_leader()):
        return
    command = [sys.executable, "-m", "k3jax.report", str(Folder(config.workdir))]
    try:
        made = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        why = brief(error)
    else:
        if not made.returncode:
            return say(made.stdout.strip())
        why = made.stderr.strip().rpartition("\n")[2].removeprefix("error: ") or f"status {made.returncode}"
    warn(f"no report was written ({why}); the run is unharmed, and python -m k3jax.report makes one")
