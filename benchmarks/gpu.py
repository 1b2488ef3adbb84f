"""Everything to measure on one GPU: python -m benchmarks.gpu [--fla=PYTHON] [--only PART...] [TRAINING FLAGS...]

With --rehearse, the same code runs on a CPU at toy sizes, with the Triton kernels interpreted.
"""

import argparse
import subprocess
import sys

from benchmarks import gpu_kda
from benchmarks.gpu_step import measure_step
from k3jax.parallel.hosts import claim_gpu_memory
from pallas_kernels.timing import hardware

MODELS = {
    "small": ["--model=small"],
    # Layers as wide as a pod's, and few enough for one device.
    "wide": ["--model=large", "--model.layers=4", "--model.residual_block=1", "--model.experts=16"],
}
TOY = ["--model=nano", "--stages.8k.seq_len=256", "--budget.batch_tokens=256"]
PARTS = (*MODELS, "kda_accuracy", "kda_speed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fla", default=sys.executable, help="a Python that has torch and fla-core")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true")
    flags, training_flags = parser.parse_known_args()
    if len(flags.only) > 1:  # a process each, so that each has its own peak of memory
        command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--only"]
        return max(abs(subprocess.run([*command, part]).returncode) for part in flags.only)

    claim_gpu_memory()
    (part,), cases = flags.only, gpu_kda.speed_cases(flags.rehearse)
    fla_seconds = gpu_kda.time_fla(flags.fla, cases) if part == "kda_speed" else []
    print(f"== {part}: {hardware()}", flush=True)
    if "on cpu" in hardware() and not flags.rehearse:
        parser.error("JAX finds no GPU; install k3jax[cuda], or pass --rehearse")
    if part == "kda_accuracy":
        return int(not gpu_kda.check_accuracy(flags.rehearse))
    if part == "kda_speed":
        gpu_kda.compare_speed(cases, fla_seconds)
    else:
        measure_step([*(TOY if flags.rehearse else MODELS[part]), *training_flags])
    return 0


if __name__ == "__main__":
    sys.exit(main())
