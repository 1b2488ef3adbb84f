"""A folder on a disk or in a GCS bucket. Writes are atomic, and no failure reads as "absent"."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorstore as ts

from k3jax.errors import StorageError, UserError

GCS = "gs://"
REQUEST_SECONDS, TIMEOUT_SECONDS = 30, 120  # for one try, and for all
CONTEXT = {
    "gcs_request_retries": {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"},  # not a quarter of an hour
    "gcs_request_concurrency": {"limit": 32},  # a queue for each Folder, so that none waits behind a checkpoint
}
# These reach Orbax too: give up on a stalled request, and use GCS's plain HTTP interface, which is what we test.
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(REQUEST_SECONDS))
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "256")
os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")


class Versioned(NamedTuple):
    content: bytes | None
    version: bytes  # changes with each write; an absent file has one too


class Folder:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        name = os.fspath(name)
        self.local = None if "://" in name else _local_path(name)
        if self.local:
            self._name, spec = str(self.local), {"driver": "file", "path": os.path.join(self.local, "")}
        elif parts := re.fullmatch(r"gs://([a-z0-9][a-z0-9._-]+[a-z0-9])((?:/+[^/?#*\[\]]+)*)/*", name):
            path = re.sub("/+", "/", parts[2])
            self._name = f"{GCS}{parts[1]}{path}"
            spec = {"driver": "gcs", "bucket": parts[1], "path": f"{path}/".removeprefix("/")}
        else:
            raise UserError(f"{name} is neither a local path nor gs://BUCKET/FOLDER (in which ? # * [ ] cannot stand)")
        self._spec, self._has_written = spec, False
        self._store = self.wait(ts.KvStore.open(spec, context=ts.Context(CONTEXT)))

    def __str__(self) -> str:
        return self._name

    def __truediv__(self, name: str) -> str:
        return f"{self}/{name}"

    def spec(self, name: str) -> dict[str, str]:
        """TensorStore's, for the folder of that name in this one."""
        return self._spec | {"path": f"{self._spec['path']}{name}/"}

    def names(self, prefix: str = "") -> list[str]:
        """Of the files, at any depth, whose names start with `prefix`. Only a listing tells of a missing bucket."""
        if self.local:
            return sorted(key.decode() for key in self.wait(self._store.list(_starting_with(prefix))))
        return sorted(self.objects(prefix))

    def objects(self, prefix: str) -> dict[str, tuple[int, str]]:
        """Their sizes and generations. Through gcsfs: TensorStore takes a refused listing for an empty one."""
        bucket, _, path = (self / "").removeprefix(GCS).partition("/")
        try:
            found = gcs_client(REQUEST_SECONDS).find(bucket, prefix=path + prefix, detail=True)
        except Exception as error:
            denied = getattr(error, "code", None) == 401 or str(error).startswith("Forbidden")
            raise self._explain(error, isinstance(error, FileNotFoundError), denied) from None
        files = (entry for entry in found.values() if not entry["name"].endswith("/"))
        return {
            entry["name"].removeprefix(f"{bucket}/{path}"): (int(entry["size"]), str(entry["generation"]))
            for entry in files
        }

    def read(self, name: str) -> bytes | None:
        return self.read_versioned(name).content

    def read_versioned(self, name: str, timeout: float | None = TIMEOUT_SECONDS) -> Versioned:
        result = self.wait(self._store.read(name), timeout)
        return Versioned(result.value if result.state == "value" else None, result.stamp.generation)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """The file must exist."""
        return self.finish_read(name, self.start_read(name, start, stop))

    def start_read(self, name: str, start: int, stop: int) -> Any:
        """A future of those bytes, for `wait`."""
        return self._store.read(name, byte_range=slice(start, stop))

    def read_all(self, names: Iterable[str]) -> Iterator[bytes]:
        """Concurrently. Each must exist."""
        for name, reading in [(name, self._store.read(name)) for name in names]:
            yield self.finish_read(name, reading)

    def finish_read(self, name: str, reading: Any) -> bytes:
        if (result := self.wait(reading, timeout=None)).state != "value":
            raise StorageError(f"{self / name} went away while it was being read")
        return result.value

    def write(self, name: str, content: bytes | None) -> None:
        """None deletes."""
        self.wait(self.start_write(name, content))
        self._has_written = True

    def start_write(self, name: str, content: bytes | None) -> Any:
        """A future, for `wait`."""
        return self._store.write(name, content)

    def replace(
        self, name: str, version: bytes, content: bytes | None, timeout: float | None = TIMEOUT_SECONDS
    ) -> bool:
        """Writes only if the file still has that version."""
        return bool(self.wait(self._store.write(name, content, if_equal=version), timeout).generation)

    def create(self, name: str, content: bytes) -> None:
        """Leaves an existing file as it is."""
        if (found := self.read_versioned(name)).content is None:
            self.replace(name, found.version, content)

    def delete_folder(self, name: str) -> None:
        if self.local:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.local / name)
        else:
            for deletion in [self.start_write(file, None) for file in self.names(f"{name}/")]:
                self.wait(deletion)

    def folders(self, name: str) -> set[str]:
        """Directly under that one."""
        if self.local:
            return {path.name for path in (self.local / name).glob("*") if path.is_dir()}
        return {parts[1] for file in self.names(f"{name}/") if len(parts := file.split("/")) > 2}

    def wait(self, future: Any, timeout: float | None = TIMEOUT_SECONDS) -> Any:
        try:
            return future.result(timeout)
        except TimeoutError:
            raise StorageError(f"{self} gave no answer in {timeout:.0f} s") from None
        except ValueError as error:
            code = str(error).partition(":")[0]
            raise self._explain(error, code == "NOT_FOUND", code in ("UNAUTHENTICATED", "PERMISSION_DENIED")) from None

    def _explain(self, error: Exception, missing: bool, denied: bool) -> Exception:
        """What has worked before is no mistake of the user's, and may work again after a restart."""
        if missing and not self.local and not self._has_written:
            return UserError(f"the bucket of {self} does not exist; create it, or name another")
        if denied and not self._has_written:
            advice = "; give this host credentials, as with `gcloud auth application-default login`"
            return UserError(f"no access to {self} ({brief(error)}){'' if self.local else advice}")
        return StorageError(f"cannot use {self} ({brief(error)})")


def gcs_client(request_seconds: float) -> Any:
    import gcsfs

    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs the traceback of what it raises
    return gcsfs.GCSFileSystem(requests_timeout=request_seconds, use_listings_cache=False)


def brief(error: BaseException) -> str:
    """On one line, without the source locations and specs that TensorStore appends."""
    return " ".join(re.split(r" \[\w[\w ]*='", str(error))[0].split())[:500] or type(error).__name__


def _local_path(name: str) -> Path:
    path = os.path.expanduser(name)
    if path.startswith("~"):
        raise UserError(f"{name} starts with an unknown user's home; did you mean ~/{name[1:]}?")
    # TensorStore takes a backslash for a slash, and would write elsewhere.
    if re.search(r"[\\\udc80-\udcff]", str(resolved := Path(path).resolve())):
        raise UserError(f"{str(resolved)!r} has a backslash, or bytes that are not UTF-8; use another path")
    return resolved


def _starting_with(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix and prefix[:-1] + chr(ord(prefix[-1]) + 1))
