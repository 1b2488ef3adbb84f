"""Signals, hangs, divergence, rival jobs and failing disks, in real processes."""

import json
import os
import resource
import signal
import socket
import time

import jax
import numpy as np
import psutil
import pytest
from running import ENDLESS, Running, checkpoint, launch, metrics, saved_steps, snapshot, train, wait_until
from soak import Disk, soak


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def host(number, address):
    names = ["K3JAX_COORDINATOR", "JAX_COORDINATOR_BIND_ADDRESS"]
    return dict.fromkeys(names, address) | {"K3JAX_HOSTS": "2", "K3JAX_HOST": str(number)}


def hosts_of(job):
    return sorted(psutil.Process(job.pid).children(), key=lambda process: process.environ()["K3JAX_HOST"])


def assert_saved_where_it_stopped(workdir):
    (step,) = saved_steps(workdir)
    assert [row["step"] for row in metrics(workdir)] == list(range(1, step + 1))
    assert checkpoint(workdir, step)["optimizer"]["count"] == step
    assert not (workdir / "lease.json").exists()


def test_sigterm_to_one_host_saves_and_stops_all(home, tmp_path):
    with Running(home, tmp_path, *ENDLESS, under=launch(2, 1, "--restarts=3")) as job:
        job.read_until("tokens/s")
        hosts_of(job)[1].terminate()
        assert job.finish(143).stdout.count("Stopped, with step") == 1
    assert_saved_where_it_stopped(tmp_path)


def test_ctrl_c_in_a_terminal_saves_and_stops(home, tmp_path):
    with Running(home, tmp_path, *ENDLESS, "--logging.report=True", under=launch(1, 1)) as job:
        job.read_until("tokens/s")
        os.killpg(job.pid, signal.SIGINT)
        job.finish(130)
    assert not (tmp_path / "report.html").exists()
    assert_saved_where_it_stopped(tmp_path)


@pytest.mark.slow
def test_a_host_that_cannot_save_in_its_grace_period_exits(home, tmp_path):
    with Running(home, tmp_path, *ENDLESS, "--limits.grace_seconds=1", under=launch(2, 1)) as job:
        job.read_until("tokens/s")
        first, second = hosts_of(job)
        second.suspend()
        first.terminate()
        assert "no save within 1 s of the signal" in job.finish(143).stderr


@pytest.mark.slow
def test_a_hang_ends_with_stack_traces_and_the_launcher_restarts(home, tmp_path):
    limits = ["--limits.step_seconds=3", "--checkpoint.every_minutes=0.01"]
    with Running(home, tmp_path, *ENDLESS, *limits, under=launch(2, 1, "--restarts=1")) as job:
        wait_until((tmp_path / "newest.json").exists)  # by the clock, as no step asks for a save
        frozen = hosts_of(job)[1]
        # A hang during a save has a longer limit.
        while frozen.is_running() and frozen.status() != psutil.STATUS_ZOMBIE:
            frozen.suspend()
            if psutil.wait_procs([frozen], timeout=15)[1]:
                frozen.resume()
                time.sleep(0.1)
        job.read_until("Resuming from step")
        job.read_until("tokens/s")
        job.terminate()
        errors = job.finish(143).stderr
    assert "took over 3 s (limits.step_seconds)" in errors
    assert "in run_steps" in errors
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, saved_steps(tmp_path)[-1] + 1))


def test_steps_that_are_not_finite_are_logged_and_then_stop_the_run(home, tmp_path):
    settings = ["--optimizer.peak_lr=1e30", "--checkpoint.every_steps=1", "--logging.report=True"]
    errors = train(home, tmp_path, *settings, status=2).stderr
    assert "5 steps from 2 to 6 were not finite" in (tmp_path / "report.html").read_text()
    assert "diverged: 5 steps in a row up to step 6" in errors
    assert [row.get("skipped") for row in metrics(tmp_path)] == [None] + 5 * ["not finite"]
    assert saved_steps(tmp_path) == [1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(checkpoint(tmp_path, 1)))


@pytest.mark.slow
def test_weights_that_overflow_are_not_saved(home, tmp_path):
    errors = train(home, tmp_path, "--optimizer.peak_lr=1e300", "--checkpoint.every_steps=1", status=2).stderr
    assert "not finite at step 1" in errors
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_a_live_job_keeps_its_directory_and_a_frozen_one_loses_it(home, tmp_path):
    settings = [*ENDLESS, "--limits.lease_seconds=4"]
    with Running(home, tmp_path, *settings) as first:
        first.read_until("tokens/s")
        assert f"another job (process {first.pid} on" in train(home, tmp_path, *settings, status=2).stderr
        assert first.poll() is None

        first.send_signal(signal.SIGSTOP)
        assert "Waiting up to 4 s" in train(home, tmp_path, *settings, "--stop_after_steps=3").stdout
        before = snapshot(tmp_path)
        first.send_signal(signal.SIGCONT)
        assert "another job took over" in first.finish(2).stderr
    old_events = min(tmp_path.glob("tensorboard/*"))  # its own file, which a row under way may still reach
    assert snapshot(tmp_path) | {old_events: None} == before | {old_events: None}
    assert_saved_where_it_stopped(tmp_path)


@pytest.mark.slow
def test_a_save_that_fails_in_the_background_stops_the_run_and_deletes_nothing(home, tmp_path):
    settings = ["--budget.tokens=1e9", "--checkpoint.keep=1", "--checkpoint.every_steps=20"]
    with Running(home, tmp_path, *settings, "--logging.every_steps=1e9") as job:
        wait_until((tmp_path / "newest.json").exists)
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
        assert "failed" in job.finish(1).stderr.splitlines()[-1]
    step = json.loads((tmp_path / "newest.json").read_text())["step"]
    assert checkpoint(tmp_path, step)["optimizer"]["count"] == step


@pytest.mark.parametrize("number", [0, 1])
def test_hosts_that_do_not_meet_say_so(home, tmp_path, number):
    errors = train(home, tmp_path, status=1, K3JAX_JOIN_SECONDS="2", **host(number, free_address())).stderr
    assert "the hosts did not meet at 127.0.0.1" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seed=1", "seed is 0 on host 0 and 1 on host 1"),
        (f"--data={__file__}", "the corpus's fingerprint is"),
        ("--data=absent.txt", "on host 1, nothing found"),
    ],
)
def test_hosts_that_differ_all_say_how(home, tmp_path, flag, message):
    address = free_address()
    with Running(home, tmp_path, **host(0, address)) as first:
        assert message in train(home, tmp_path, flag, status=2, **host(1, address)).stderr
        assert message in first.finish(2).stderr
    assert not snapshot(tmp_path)


@pytest.mark.slow
def test_hosts_must_share_the_directory(home, tmp_path):
    # One name, and another folder for each process.
    address, settings = free_address(), ["/proc/self/cwd/run", "--limits.lease_seconds=2"]
    for name in "ab":
        (tmp_path / name).mkdir()
    with Running(home, *settings, cwd=tmp_path / "a", **host(0, address)) as first:
        train(home, *settings, cwd=tmp_path / "b", status=2, **host(1, address))
        assert "is not the same folder on all hosts" in first.finish(2).stderr


@pytest.mark.slow
def test_a_short_soak_on_a_disk(home, tmp_path):
    assert soak(home, Disk(tmp_path, is_small=False), kills=4, seed=0)["stopped by a storage error"] >= 1
