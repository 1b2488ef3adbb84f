"""Reads rows of the tensors in a folder with the released layout."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from k3jax.config import ModelConfig
from k3jax.errors import UserError
from k3jax.hf import mxfp4
from k3jax.hf.layout import PADDED_ENDING, ROUTED_PART, Form, placements
from k3jax.hf.shards import DTYPES, Spec, read_headers
from k3jax.large_files import LargeFiles
from k3jax.model.blueprint import Blueprint, check_shapes

BAND_VALUES = 2**20  # that one thread works on at a time


class Release:
    """A folder that has exactly the tensors of `blueprint`, with or without MXFP4 and padding."""

    def __init__(self, folder: str, blueprint: Blueprint) -> None:
        self._folder = LargeFiles(folder)
        self._tensors = read_headers(self._folder)
        self._has_mxfp4 = any(name.endswith(mxfp4.PACKED) for name in self._tensors)
        self.placements = list(placements(blueprint))
        if self._has_mxfp4:
            check_groups(blueprint.config)
        expected: dict[str, Spec] = {}
        for place in self.placements:
            expected |= stored_as(place.released, Spec("F32", place.form.released), self._has_mxfp4)

        found = {name: stored.spec.shape for name, stored in self._tensors.items()}
        padded = [name for name in expected if name.endswith(PADDED_ENDING) and len(found.get(name, ())) == 1]
        found |= {name: min(found[name], expected[name].shape) for name in padded}
        check_shapes(found, {name: spec.shape for name, spec in expected.items()}, folder)
        for name, spec in expected.items():
            if (spec.dtype == "U8") != ((dtype := self._tensors[name].spec.dtype) == "U8"):
                needed = "U8" if spec.dtype == "U8" else "a floating-point type"
                raise UserError(f"{name}: {folder} has it as {dtype}, but it should be {needed}")
        for name in padded:
            heads, length = found[name][0], self._tensors[name].spec.shape[0]
            if length > heads and self._read(name, range(heads, length), 1).any():
                raise UserError(f"{name}: {folder} has values other than zero after those of its {heads} heads")

    def read(self, name: str, rows: range, columns: int) -> Float[np.ndarray, "rows columns"]:
        """In float32."""
        if self._has_mxfp4 and ROUTED_PART in name:
            packed = self._read(name + mxfp4.PACKED, rows, columns // 2)
            values = mxfp4.decode(packed, self._read(name + mxfp4.SCALE, rows, columns // mxfp4.GROUP))
        else:
            values = self._read(name, rows, columns).astype(np.float32)
        if not np.isfinite(values).all():
            raise UserError(f"{name}: {self._folder} has values that are not finite")
        return values

    def _read(self, name: str, rows: range, columns: int) -> np.ndarray:
        spec, file, start = self._tensors[name]
        row_bytes = columns * DTYPES[spec.dtype].itemsize
        content = self._folder.read_range(file, start + rows.start * row_bytes, start + rows.stop * row_bytes)
        return np.frombuffer(content, DTYPES[spec.dtype]).reshape(len(rows), columns)


def bands(form: Form, rows: range) -> Iterator[range]:
    step = max(BAND_VALUES // form.columns, 1)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def stored_as(name: str, spec: Spec, as_mxfp4: bool) -> dict[str, Spec]:
    """The tensors that stand for this one in the files."""
    if not (as_mxfp4 and ROUTED_PART in name):
        return {name: spec}
    rows, columns = spec.shape
    packed, scales = Spec("U8", (rows, columns // 2)), Spec("U8", (rows, columns // mxfp4.GROUP))
    return {name + mxfp4.PACKED: packed, name + mxfp4.SCALE: scales}


def check_groups(model: ModelConfig) -> None:
    for name, size in {"latent_width": model.latent_width, "expert_width": model.expert_width}.items():
        if size % mxfp4.GROUP:
            raise UserError(f"MXFP4 experts need model.{name} to be a multiple of {mxfp4.GROUP} (got {size})")
