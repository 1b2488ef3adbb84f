"""From a run, or a folder in the released layout, to a new such folder. The model is never loaded."""

import re
from collections.abc import Mapping

import numpy as np

from k3jax.errors import UserError
from k3jax.hf.config import CONFIG_FILE, make_config, parse, with_experts
from k3jax.hf.reading import Release, bands
from k3jax.hf.writing import Tensor, plan_shards, plan_tensors, write_folder
from k3jax.large_files import LargeFiles
from k3jax.pretrained import stored_blueprint
from k3jax.storage import Folder
from k3jax.tokenizers import Bytes
from k3jax.tokenizers.byte_files import byte_tokenizer_files
from k3jax.training.checkpoints import first_sound
from k3jax.training.slices import Slices
from k3jax.training.workdir import CHECKPOINTS, RUN_FILE, saved_tokenizer
from k3jax.weight_sources import WeightSource

WEIGHT_FILES = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf")
MAX_COMPANION_BYTES = 2**28

Shards = Mapping[str, list[Tensor]]


def export(source: WeightSource, destination: str, as_mxfp4: bool, shard_bytes: float) -> tuple[int | None, Shards]:
    """Returns the step that it took of a run, and what it wrote."""
    if source.model.residuals != "attention":
        raise UserError(f"{source.folder} has model.residuals=plain, which the released layout cannot describe")
    folder = LargeFiles(destination)
    _check_outside_checkpoints(folder)
    shards = plan_shards(plan_tensors(stored_blueprint(source), as_mxfp4), shard_bytes)
    if not source.run:
        _convert_release(source, folder, shards, as_mxfp4)
        return None, shards
    return first_sound(source.steps, lambda step: _export_step(source, step, folder, shards, as_mxfp4))[0], shards


def _check_outside_checkpoints(folder: Folder) -> None:
    path = folder / ""
    for slash in re.finditer(f"(?<!/)/(?={CHECKPOINTS})", path):  # a bucket may have that name too
        if (run := Folder(path[: slash.end()])).read(RUN_FILE) is not None:
            raise UserError(f"{folder} is among the checkpoints that the run {run} deletes; choose another destination")


def _export_step(source: WeightSource, step: int, folder: LargeFiles, shards: Shards, as_mxfp4: bool) -> None:
    slices = Slices(Folder(source.folder), step, stored_blueprint(source).variables)

    def fill(tensor: Tensor, matrix: np.ndarray) -> None:
        for ours, where, _, form in tensor.places:
            for region, values in slices.read(ours, where):
                matrix[form.locate(region)] = form.by_rows(values)

    tokenizer = saved_tokenizer(source.folder) or Bytes()
    settings = with_experts(make_config(source.model, tokenizer.end_of_document), as_mxfp4)
    write_folder(folder, shards, fill, settings, tokenizer.files or byte_tokenizer_files())


def _convert_release(source: WeightSource, folder: LargeFiles, shards: Shards, as_mxfp4: bool) -> None:
    """The config keeps its other settings. The tokenizer, the licence and the like are copied."""
    release, origin = Release(source.folder, stored_blueprint(source)), LargeFiles(source.folder)

    def fill(tensor: Tensor, matrix: np.ndarray) -> None:
        form = tensor.places[0].form
        for band in bands(form, range(form.height)):
            matrix[band.start : band.stop] = release.read(tensor.name, band, form.columns)

    names = [
        name
        for name, size in origin.sizes().items()
        if size <= MAX_COMPANION_BYTES and not name.startswith(".") and not name.endswith(WEIGHT_FILES)
    ]
    files = dict(zip(names, origin.read_all(names), strict=True))
    settings = with_experts(parse(files.pop(CONFIG_FILE), origin / CONFIG_FILE), as_mxfp4)
    write_folder(folder, shards, fill, settings, files)
