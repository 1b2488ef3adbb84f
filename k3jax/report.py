"""Writes one self-contained HTML page about a run, or about several side by side. They may still be training."""

import sys
from collections.abc import Sequence

from k3jax.config.flags import CommandParser
from k3jax.errors import UserError, run_command, warn
from k3jax.files import locate_file, read_file
from k3jax.reporting.history import read_histories
from k3jax.storage import Folder
from k3jax.training.workdir import REPORT_FILE

MAX_RUNS = 28  # as many as have a line style of their own
COMPARISON_FILE = "comparison.html"
OPENING = b'<!doctype html>\n<html lang="en" data-generator="k3jax">'


def report(arguments: Sequence[str]) -> None:
    parser = CommandParser("report", __doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a work directory: a folder, or gs://BUCKET/FOLDER")
    default = f"RUN/{REPORT_FILE} for one run, and {COMPARISON_FILE} for several"
    parser.add_argument("--out", metavar="FILE", help=f"by default {default}. Only an earlier report is replaced")
    flags = parser.parse_intermixed_args(arguments)
    workdirs = list({str(workdir): workdir for workdir in map(Folder, flags.runs)}.values())
    if len(workdirs) > MAX_RUNS:
        parser.error(f"a page holds up to {MAX_RUNS} runs (got {len(workdirs)})")
    out = flags.out or (COMPARISON_FILE if workdirs[1:] else workdirs[0] / REPORT_FILE)
    folder, name = locate_file(out, f"; give --out a file's name, such as {REPORT_FILE}")

    histories = read_histories(workdirs)
    if not (read_file(folder / name, len(OPENING)) or OPENING).startswith(OPENING):
        raise UserError(f"{folder / name} is not a k3jax report, so it is left as it is; name another file with --out")
    for history in histories:
        if history.damage:
            warn(f"{history.workdir}: {history.damage}")
    from k3jax.reporting.page import render  # slow to import, so only once the runs are read

    folder.write(name, OPENING + render(histories).encode(errors="replace"))
    print(f"The report is {folder / name}")


if __name__ == "__main__":
    sys.exit(run_command(report, sys.argv[1:]))
