import shutil
import subprocess
import sys

from running import environment

PROGRAM = """
import k3jax
k3jax.load("run")

class Other:
    def __del__(self):
        raise RuntimeError("Event loop is closed")

Other()
"""


def test_a_damaged_checkpoint_is_not_buried_in_tracebacks_and_others_still_show(home, whole, tmp_path):
    index = shutil.copytree(whole, tmp_path / "run") / "checkpoints/12/model/manifest.ocdbt"
    index.write_bytes(index.read_bytes()[:50])
    command = [sys.executable, "-c", PROGRAM]
    errors = subprocess.run(command, cwd=tmp_path, env=environment(home), capture_output=True, text=True).stderr
    assert "falling back to step 10" in errors
    assert errors.count("Traceback") == 1
    assert "Other.__del__" in errors
