"""Rows of metrics, as JSON Lines and as TensorBoard events."""

import contextlib
import itertools
import json
import math
import os
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from k3jax.errors import StorageError
from k3jax.storage import Folder
from k3jax.training.workdir import METRICS_FILE, METRICS_PARTS, TENSORBOARD, metrics_files

Row = dict[str, Any]
UPLOAD_SECONDS = 30


class MetricsLog:
    def __init__(self, workdir: Folder, step: int) -> None:
        """Drops what was logged after the checkpoint at `step`, so that no step comes twice."""
        files = metrics_files(workdir)
        for name in reversed(files):
            content = workdir.read(name) or b""
            kept = next((content[:end] for end, row in _newest_first(content) if row["step"] <= step), None)
            # Always a new file, so that a frozen job that wakes appends to the old one.
            if kept != content or name == METRICS_FILE:
                workdir.write(name, kept)
            if kept:
                break
        events = f"{TENSORBOARD}events.out.tfevents.{time.time():.6f}"
        if workdir.local:
            self._rows: _File | _Parts = _File(workdir.local / METRICS_FILE)
            self._events: _File | _Parts = _File(workdir.local / events)
        else:
            first = max((int(Path(name).stem) + 1 for name in files if name != METRICS_FILE), default=0)
            self._rows = _Parts(workdir, METRICS_PARTS + "{:08}.jsonl", first)
            self._events = _Parts(workdir, events + ".{:08}", 0)
        # TensorBoard forgets what came at or after the step of a restart.
        self._events.append(_framed(Event(file_version="brain.Event:2")))
        self._events.append(_framed(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START))))

    def write(self, row: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}
        not_finite = {name: None for name, value in numbers.items() if not math.isfinite(value)}  # JSON has no NaN
        self._rows.append(f"{json.dumps({**row, **not_finite})}\n".encode())
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._events.append(_framed(Event(step=row["step"], summary=Summary(value=values))))

    def sync(self) -> None:
        """Returns once all rows are safe."""
        self._rows.sync()
        self._events.sync()

    def close(self) -> None:
        self._rows.close()
        self._events.close()


def read_rows(workdir: Folder) -> list[Row]:
    contents = workdir.read_all(metrics_files(workdir))
    return [row for content in contents for _, row in reversed(list(_newest_first(content)))]


def is_evaluated(workdir: Folder, step: int) -> bool:
    """Looks no further back than that step."""
    rows = (row for name in reversed(metrics_files(workdir)) for _, row in _newest_first(workdir.read(name) or b""))
    recent = itertools.takewhile(lambda row: row["step"] >= step, rows)
    return any(row["step"] == step and "val_loss" in row for row in recent)


def _newest_first(content: bytes) -> Iterator[tuple[int, Row]]:
    """Each row with its line's end. A crash may garble those after the last save, which a resume drops anyway."""
    end = len(content)
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        with contextlib.suppress(ValueError):
            if content.endswith((b"}\n", b"}\r\n"), start, end):
                yield end, json.loads(content[start:end])
        end = start


def _framed(event: Event) -> bytes:
    """As a TFRecord."""
    event.wall_time = time.time()
    data = event.SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


class _File:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._stream = path.open("ab", buffering=0)

    def append(self, content: bytes) -> None:
        try:
            while content:
                content = content[self._stream.write(content) :]
        except OSError as error:
            raise StorageError(f"cannot write {self._stream.name} ({error.strerror})") from None

    def sync(self) -> None:
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self._stream.close()


class _Parts:
    """An object cannot be appended to. The open part is uploaded again as it grows, and `sync` starts the next."""

    def __init__(self, workdir: Folder, pattern: str, number: int) -> None:
        self._workdir, self._pattern, self._number = workdir, pattern, number
        self._content = bytearray()
        self._upload: Any = None
        self._uploaded_at = time.monotonic()

    def append(self, content: bytes) -> None:
        self._content += content
        if time.monotonic() - self._uploaded_at > UPLOAD_SECONDS:
            self._start_upload()

    def sync(self) -> None:
        if self._content:
            self._start_upload()
            self._workdir.wait(self._upload)
            self._content, self._number = bytearray(), self._number + 1

    def close(self) -> None:
        """Nothing is held open."""

    def _start_upload(self) -> None:
        if self._upload is not None:
            self._workdir.wait(self._upload)
        self._upload = self._workdir.start_write(self._pattern.format(self._number), bytes(self._content))
        self._uploaded_at = time.monotonic()
