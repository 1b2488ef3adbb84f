"""`python -m k3jax.generate`, in real processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_close, two_hosts
from running import ROOT, environment
from scipy.special import log_softmax

import k3jax
from k3jax.generate.__main__ import group_parts, parse_command
from k3jax.generation.generator import Generator
from k3jax.generation.state import State
from k3jax.program_cache import trim
from k3jax.tokenizers import Bytes

GOLDEN = ROOT / "tests/data/golden"


def command(home, *flags, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = [sys.executable, "-m", "k3jax.generate", *map(str, flags)]
    return subprocess.Popen(words, env=environment(home, **variables), cwd=ROOT, **pipes)


def finish(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return errors if status else output


def test_the_command_streams_from_a_run_and_continues_its_state(home, whole, tmp_path):
    (tmp_path / "prompt.txt").write_text("1 and", "utf-8-sig")
    state, more = tmp_path / "state", ["--max_tokens=6", "--top_k=5"]
    first = finish(
        command(home, whole, f"--prompt_file={tmp_path}/prompt.txt", "--seed=2", f"--save_state={state}", *more)
    )
    rest = json.loads(finish(command(home, whole / "checkpoints/12", f"--state={state}", "--json", *more)))
    tokens = [*State.load(state).texts[0].tokens, *rest["tokens"]]
    assert first[:-1] + rest["text"] == Bytes().decode(tokens[5:])
    assert tokens[:5] == list(b"1 and")
    logits = np.asarray(k3jax.load(whole)([tokens]))[0, -7:-1]
    assert_close(np.array(rest["log_probs"]), log_softmax(logits, axis=1)[range(6), rest["tokens"]], 1e-4)


@pytest.mark.slow
def test_the_command_on_two_hosts_gives_one_devices_samples(home, tmp_path):
    meeting = two_hosts() | {"JAX_NUM_CPU_DEVICES": "2"}
    prompts = ["ONE", "AND 2"]  # whose bytes lie within the golden vocabulary
    flags = [
        GOLDEN,
        "--tokenizer=bytes",
        *(f"--prompt={p}" for p in prompts),
        "--max_tokens=4",
        f"--save_state={tmp_path}/state",
    ]
    hosts = [command(home, *flags, **meeting, K3JAX_HOST=str(host)) for host in range(2)]
    first, second = ([json.loads(line) for line in finish(host).splitlines() if line[:1] == "{"] for host in hosts)
    golden = Generator(GOLDEN, devices=jax.devices()[:1], chunk_tokens=7)
    rest = golden.generate(state=tmp_path / "state", max_tokens=4)
    assert not second
    expected = golden.generate([list(prompt.encode()) for prompt in prompts], max_tokens=8).tokens
    assert [row["tokens"] + more for row, more in zip(first, rest.tokens, strict=True)] == expected


def test_the_cache_of_programs_drops_those_that_were_read_longest_ago(tmp_path):
    for name, read_at in {"old": 1, "newest": 4, "older": 0, "new": 3}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (read_at, 10 - read_at))
    trim(tmp_path, room=25)
    assert {file.name for file in tmp_path.iterdir()} == {"new", "newest"}


def test_the_commands_pictures_stay_in_their_places(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        Path(name).touch()
    flags, _ = parse_command(["RUN", "--image=a", "--prompt=x", "--clip", "b", "c", "--prompt=y", "--image=d"])
    assert group_parts(flags.parts) == [[Path("a"), "x"], [[Path("b"), Path("c")], "y", Path("d")]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --prompt"),
        (["--prompt="], "prompt is empty"),
        (["--prompt=A", "--top_p=2"], "top_p should be"),
        (["--prompt_file=absent.txt"], "cannot read absent.txt"),
        (["--prompt=A"], "has no tokenizer; name one with --tokenizer"),
        (["--prompt=A", "--save_state=README.md"], "README.md already exists"),
    ],
)
def test_the_command_answers_bad_input_with_one_line(home, flags, message):
    assert re.fullmatch(f"error: .*{message}.*\n", finish(command(home, GOLDEN, *flags), status=2))
