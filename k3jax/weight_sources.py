"""The weights that a name stands for: a run, a checkpoint or a released folder."""

import re
from typing import NamedTuple

from k3jax.config import ModelConfig
from k3jax.errors import UserError
from k3jax.hf.config import CONFIG_FILE, UNFINISHED_FILE, read_config
from k3jax.storage import Folder
from k3jax.training.workdir import CHECKPOINTS, RUN_FILE, Run, find_saved


class WeightSource(NamedTuple):
    folder: str
    model: ModelConfig
    run: Run | None = None  # None for the released layout
    steps: tuple[int, ...] = ()  # of the run's checkpoints to try, newest first


def find_weights(name: str) -> WeightSource:
    """Reads only the run's record or `config.json`, and writes nothing."""
    if not name.strip():
        raise UserError("the name of the weights is empty; give a run, a checkpoint or a Hugging Face folder")
    folder = Folder(name)
    if folder.local and folder.local.is_file():
        raise UserError(f"{folder} is a file; name the folder of a run, of a checkpoint or of a Hugging Face model")
    if folder.read(RUN_FILE) is None:
        if folder.read(UNFINISHED_FILE) is not None:
            raise UserError(f"{folder} holds a conversion that is still running or was killed")
        if (content := folder.read(CONFIG_FILE)) is not None:
            return WeightSource(str(folder), read_config(content, folder / CONFIG_FILE))
        if not re.search(rf"(^|/){CHECKPOINTS}\d+/*$", name):
            folder.names(RUN_FILE)  # tells of a missing bucket
            raise UserError(f"{folder} holds no run and no model: it has neither {RUN_FILE} nor {CONFIG_FILE}")
    workdir, run, steps = find_saved(name)
    return WeightSource(workdir, run.config.model, run, steps)
