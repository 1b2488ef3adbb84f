"""Plans each stage of a run for hardware that need not be present: its mesh, memory, traffic and time."""

import functools
import json
import os
import sys
from collections.abc import Sequence

from k3jax.config.flags import ConfigParser
from k3jax.config.timeline import Timeline
from k3jax.errors import UserError, run_command, suggest
from k3jax.planning.chips import CHIPS, MAX_DEVICES, Cluster
from k3jax.preflight import check_inputs


def plan(arguments: Sequence[str]) -> str:
    parser = ConfigParser("plan", __doc__)
    parser.add_data_flag()
    parser.add_argument("--hardware", default="h100", metavar="NAME", help=f"{', '.join(CHIPS)}; h100 by default")
    parser.add_argument("--devices", type=int, default=8, metavar="N", help="8 by default")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--quick", action="store_true", help="compile nothing: memory by formula, in seconds")
    parser.add_argument("--stage", metavar="NAME", help="plan only this stage")
    flags = parser.read_flags(arguments)
    hardware = flags.hardware.lower().removeprefix("tpu").lstrip("-_")
    if hardware not in CHIPS:
        raise UserError(f"unknown hardware {flags.hardware!r}; {suggest(hardware, CHIPS)}")
    if not 1 <= flags.devices <= MAX_DEVICES:
        parser.error(f"--devices should be from 1 to {MAX_DEVICES} (got {flags.devices})")
    cluster = Cluster.of(CHIPS[hardware], flags.devices)

    def largest() -> str:
        from k3jax.training.hardware import largest_preset

        return largest_preset(cluster.memory * cluster.devices)

    config = parser.read_config(flags, largest, inherited=None, check=check_inputs)
    # Slow to import, so only once the flags are right.
    from k3jax.data.epochs import count_epochs, describe_epochs
    from k3jax.planning.table import as_text
    from k3jax.training.fitting import fit_without_data, load_data
    from k3jax.training.forecast import make_plan

    if config.data.all_paths:
        config, pipeline, _ = load_data(config, say=functools.partial(print, file=sys.stderr))
    else:
        config, pipeline = fit_without_data(config), None
    phases = Timeline(config).phases
    chosen = [phase for phase in phases if flags.stage in (None, phase.stage.name)]
    result = make_plan(config, chosen, cluster, compiles=not flags.quick)
    if flags.json:
        return json.dumps(result | {"sources": count_epochs(pipeline, phases) if pipeline else []}, indent=2)
    return as_text(result) + (f"\n\n{describe_epochs(pipeline, phases)}" if pipeline else "")


def main(arguments: Sequence[str]) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"  # leave this machine's accelerators to whoever is using them
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns that the GPUs are absent
    return run_command(lambda arguments: print(plan(arguments)), arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
