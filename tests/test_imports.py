"""Imports run one way, by Ruff's graph of them. Those inside functions count too."""

import fnmatch
import graphlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

# A file may import from its own layer and the earlier ones. The commands come last.
LAYERS = [
    ["pallas_kernels/*"],
    ["k3jax/errors.py", "k3jax/units.py", "k3jax/config/*", "curricula/*"],
    ["k3jax/storage.py", "k3jax/files.py", "k3jax/large_files.py", "k3jax/tokenizers/*"],
    ["k3jax/data/images.py", "k3jax/data/rows.py", "k3jax/data/patches.py"],
    ["k3jax/corpus/*"],
    ["k3jax/data/lines.py", "k3jax/data/mixture.py", "k3jax/data/held_out.py"],
    ["k3jax/evidence/*"],
    ["k3jax/weights.py", "k3jax/parallel/*"],
    ["k3jax/optim/*"],
    ["k3jax/model/*"],
    ["k3jax/hf/*"],
    ["k3jax/data/*"],
    ["k3jax/planning/*", "k3jax/evaluation/*"],
    ["k3jax/training/workdir.py", "k3jax/training/resuming.py", "k3jax/weight_sources.py", "k3jax/preflight.py"],
    ["k3jax/reporting/*"],
    ["k3jax/training/*", "k3jax/pretrained.py"],
    ["k3jax/generation/*", "k3jax/exporting.py", "k3jax/program_cache.py"],
]


@pytest.fixture(scope="module")
def graph():
    command = [sys.executable, "-m", "ruff", "analyze", "graph", "k3jax", "pallas_kernels", "curricula"]
    found = json.loads(subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True).stdout)
    assert "k3jax/training/loop.py" in found["k3jax/train.py"]
    return found


def layer_of(file):
    matching = (number for number, layer in enumerate(LAYERS) for pattern in layer if fnmatch.fnmatch(file, pattern))
    return next(matching, len(LAYERS))


def test_no_imports_form_a_cycle(graph):
    graphlib.TopologicalSorter(graph).prepare()


def test_no_file_imports_from_a_later_layer(graph):
    assert [(file, used) for file in graph for used in graph[file] if layer_of(used) > layer_of(file)] == []
