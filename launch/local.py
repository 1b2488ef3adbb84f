"""Runs training as several processes on this machine, each standing in for a host with CPU devices.

python launch/local.py --processes=2 --devices_per_process=2 -- --config=quickstart.py
"""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

NOT_RESTARTED = (0, 2, 128 + signal.SIGINT, 128 + signal.SIGTERM)  # done, the user's error, or told to stop
SECONDS_TO_FOLLOW = 5  # after one host exits, for the others to do so in good order


def host_variables(processes: int, devices_per_process: int) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices_per_process),
        "JAX_COORDINATOR_BIND_ADDRESS": coordinator,
        "K3JAX_COORDINATOR": coordinator,
        "K3JAX_HOSTS": str(processes),
    }
    return [shared | {"K3JAX_HOST": str(host)} for host in range(processes)]


def wait_for(hosts: list[subprocess.Popen[bytes]]) -> int:
    """The job's exit status. When one host fails the others are ended."""
    failure, deadline = 0, float("inf")
    try:
        while True:
            statuses = [host.poll() for host in hosts]
            if not failure and (failure := next(filter(None, statuses), 0)):
                deadline = time.monotonic() + (SECONDS_TO_FOLLOW if failure > 0 else 0)
            if None not in statuses or time.monotonic() >= deadline:
                status = 2 if 2 in statuses else failure
                return status if status >= 0 else 128 - status  # as a shell reports a signal
            time.sleep(0.1)
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def launch(command: list[str], processes: int, devices_per_process: int, restarts: int) -> int:
    hosts: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def pass_on(number: int, _frame: object = None) -> None:
        signals.append(number)
        for host in hosts:
            host.terminate()  # a terminal has sent them Ctrl-C too, and a second one would cut the save short

    signal.signal(signal.SIGINT, pass_on)
    signal.signal(signal.SIGTERM, pass_on)
    while True:
        variables = host_variables(processes, devices_per_process)
        hosts[:] = [subprocess.Popen(command, env=os.environ | own) for own in variables]
        if signals:
            pass_on(signals[0])
        status = wait_for(hosts)
        if signals and status in NOT_RESTARTED[2:]:
            return 128 + signals[0]
        if signals or status in NOT_RESTARTED or not restarts:
            return status
        restarts -= 1
        print(f"A host ended with status {status}. Restarting all.", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=2, help="hosts to stand in for; 2 by default")
    parser.add_argument("--devices_per_process", type=int, default=1, help="virtual CPU devices; 1 by default")
    parser.add_argument("--restarts", type=int, default=0, help="how often to start again after a crash")
    parser.add_argument("--dry_run", action="store_true", help="print the commands instead")
    parser.add_argument("train_flags", nargs="+", help="for k3jax.train, after --")
    flags = parser.parse_args()
    if min(flags.processes, flags.devices_per_process) < 1 or flags.restarts < 0:
        parser.error("--processes and --devices_per_process should be at least 1, and --restarts at least 0")
    command = [sys.executable, "-m", "k3jax.train", *flags.train_flags]
    if flags.dry_run:
        for variables in host_variables(flags.processes, flags.devices_per_process):
            print(shlex.join(["env", *map("=".join, variables.items()), *command]), "&")
        return 0
    return launch(command, flags.processes, flags.devices_per_process, flags.restarts)


if __name__ == "__main__":
    sys.exit(main())
