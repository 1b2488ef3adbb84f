import atexit
import os
import shutil
import tempfile

import pytest

# Before JAX starts, and for the processes that tests start: no search for cloud hardware or
# credentials, enough devices for the mesh tests, and quick compilation.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="k3jax-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

pytest.register_assert_rewrite("releases", "running", "soak")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """The folder that commands run in."""
    from running import TEXT

    folder = tmp_path_factory.mktemp("home")
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture(scope="session")
def whole(home):
    """An undisturbed run."""
    from running import train

    (home / "output.txt").write_text(train(home, home / "whole").stdout)
    return home / "whole"


@pytest.fixture
def small_pieces(monkeypatch):
    """So that tiny tensors are read in several, as large ones are."""
    monkeypatch.setattr("k3jax.hf.reading.BAND_VALUES", 1500)
    monkeypatch.setattr("k3jax.training.slices.PIECE_BYTES", 2500)


@pytest.fixture
def gcs(tmp_path_factory):
    from emulator import Emulator

    with Emulator(tmp_path_factory.mktemp("gcloud")) as emulator:
        yield emulator
