"""A decode state's file: safetensors, with a JSON header and a checksum among its arrays.

It can have many gigabytes, so reading and writing it have no time limit. A request that stalls still fails.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from k3jax.errors import UserError, check_version
from k3jax.files import locate_file

FORMAT_VERSION = 1
NOT_A_FILE = ", but a decode state is a file"
VERSION, HEADER, CHECKSUM = "k3jax_decode_state", "header", "checksum"
DTYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "I32": np.int32, "U8": np.uint8}


def write(path: str | os.PathLike[str], header: Any, arrays: Mapping[str, np.ndarray], overwrite: bool) -> None:
    stored = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    stored |= {
        VERSION: np.array([FORMAT_VERSION], np.int32),
        HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8),
    }
    content = safetensors.numpy.save(stored | {CHECKSUM: np.frombuffer(_checksum(stored), np.uint8)})
    folder, name = locate_file(path, NOT_A_FILE)
    if overwrite:
        folder.wait(folder.start_write(name, content), timeout=None)
    elif not folder.replace(name, check_absent(path), content, timeout=None):
        raise UserError(f"{path} appeared while the state was being saved; choose another name")


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
    folder, name = locate_file(path, NOT_A_FILE)
    if (content := folder.read_versioned(name, timeout=None).content) is None:
        raise UserError(f"the decode state {path} does not exist")
    try:
        stored = dict(safetensors.deserialize(content))
        check_version(int.from_bytes(stored[VERSION]["data"], "little"), FORMAT_VERSION, path)
        arrays = {name: np.frombuffer(x["data"], DTYPES[x["dtype"]]).reshape(x["shape"]) for name, x in stored.items()}
        checksum = arrays.pop(CHECKSUM).tobytes()
    except (safetensors.SafetensorError, KeyError):
        raise UserError(f"{path} is no decode state, or is damaged or incomplete") from None
    if checksum != _checksum(arrays):
        raise UserError(f"the decode state {path} is damaged: its checksum does not match")
    del arrays[VERSION]
    return json.loads(arrays.pop(HEADER).tobytes()), arrays


def check_absent(path: str | os.PathLike[str]) -> bytes:
    """The version that the file has while it is absent."""
    folder, name = locate_file(path, NOT_A_FILE)
    if name in folder.names(name) or (found := folder.read_versioned(name)).content is not None:
        raise UserError(f"{path} already exists; choose another name for the state")
    return found.version


def _checksum(arrays: Mapping[str, np.ndarray]) -> bytes:
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.digest()
