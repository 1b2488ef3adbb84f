"""The golden folders in the released layout, and readers of such folders that go through the safetensors library."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from k3jax.hf.shards import INDEX_FILE

DATA = Path(__file__).parent / "data"
GOLDEN = {"bfloat16": DATA / "golden", "mxfp4": DATA / "golden/mxfp4"}


def tensors_of(folder):
    return {name: x for file in Path(folder).glob("model*.safetensors") for name, x in load_file(file).items()}


def unpack(packed, scales):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * np.repeat(2.0 ** (scales - 127.0), 32, axis=1)


def assert_like_golden(folder, experts):
    """A value has several spellings in MXFP4, so those are compared unpacked."""
    written, golden = tensors_of(folder), tensors_of(GOLDEN[experts])
    assert {n: (x.dtype, x.shape) for n, x in written.items()} == {n: (x.dtype, x.shape) for n, x in golden.items()}
    for name in golden:
        if name.endswith("_packed"):
            values = (unpack(tensors[name], tensors[name[:-6] + "scale"]) for tensors in (written, golden))
            np.testing.assert_array_equal(*values, name)
        elif not name.endswith("_scale"):
            assert written[name].tobytes() == golden[name].tobytes(), name
    index = json.loads((folder / INDEX_FILE).read_text())
    assert index["weight_map"] == {name: file.name for file in folder.glob("*.safetensors") for name in load_file(file)}
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in written.values())
    settings = json.loads((folder / "config.json").read_text())
    assert ("quantization_config" in settings["text_config"]) == (experts == "mxfp4")
