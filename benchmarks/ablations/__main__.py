"""Trains each part of the recipe against its alternatives, and prints the tables. The same command resumes."""

import argparse
from pathlib import Path

from benchmarks.ablations import studies
from benchmarks.ablations.runs import Lab, side_by_side

STUDIES = {
    study.__name__: study
    for study in (studies.curriculum, studies.reach, studies.loss, studies.balancing, studies.many_experts)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablations", description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"), help="the folder of all the runs")
    parser.add_argument("--data", action="append", default=[], help="text to use in place of the built-in corpus")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    lab = Lab(flags.out, flags.data, flags.seeds)
    side_by_side(lambda name: print(f"{STUDIES[name].__doc__}\n\n{STUDIES[name](lab)}\n", flush=True), flags.studies)


if __name__ == "__main__":
    main()
