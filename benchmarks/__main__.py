"""The speed figures, one benchmark after another: python -m benchmarks --peers=PATH/TO/THE/PEERS/bin/python"""

import argparse
import subprocess
import sys

NAMES = ("training_step", "kda", "step_parts", "flops", "commands", "movements")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has MaxText and Tokamax")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    flags = parser.parse_args()
    for name in flags.only:
        python = flags.peers if name == "kda" else sys.executable
        options = [f"--peers={flags.peers}"] if name == "training_step" else []
        print(f"\n== {name}", flush=True)
        subprocess.run([python, "-m", f"benchmarks.{name}", *options], check=True)


if __name__ == "__main__":
    main()
