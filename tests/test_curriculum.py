"""The command that shows a row, and a run with a user's task and with pictures."""

import dataclasses
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from running import ROOT, environment, launch, metrics, train
from solver import read_figure

import k3jax
from k3jax.config import PRESETS, Evaluation
from k3jax.config.loading import read_config_file, resolve
from k3jax.config.timeline import Timeline
from k3jax.data.layout import BatchLayout
from k3jax.data.patches import Capacity
from k3jax.errors import UserError
from k3jax.evaluation.scorer import Scorer, Scores
from k3jax.model.probes import Activity
from k3jax.show import show
from k3jax.training.evaluation import as_metrics, evaluate_stage
from k3jax.training.fitting import load_data
from k3jax.training.trainer import Trainer

DOCUMENTED = re.search(r"```python\n(.*?)```", (ROOT / "docs/curriculum.md").read_text(), re.DOTALL)[1]
SMALL_RUN = f"""{DOCUMENTED}
import dataclasses, pathlib
from k3jax.config import Budget, Evaluation, VisionConfig
from tiny_run import config as tiny

pathlib.Path("ran").touch()
tasks = (Task(name="total", kind=total, facts=3), Task(name="picture_recall", facts=5, difficulty={{"pixels": 28}}))
config = dataclasses.replace(
    tiny,
    stages=(Stage(name="only", seq_len=128, share=1, evidence=Evidence(share=0.5, tasks=tasks)),),
    model=dataclasses.replace(tiny.model, vision=VisionConfig(width=16, layers=1, heads=1, head_width=8, mlp_width=12)),
    budget=Budget(tokens=4 * 256, batch_tokens=256),
    evaluation=Evaluation(questions=14),
)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests")
    (tmp_path / "mine.py").write_text(SMALL_RUN)
    (tmp_path / "text.txt").write_text("".join(f"\x1b[2J{number} is a number.\n" for number in range(3000)))


@pytest.fixture
def shown(capsys):
    def run(*flags):
        show(["--data=text.txt", "--data.cache=cache", *flags])
        return capsys.readouterr().out

    return run


def small_run():
    flags = {"data.paths": "text.txt", "data.cache": "cache"}
    return load_data(resolve(read_config_file("mine.py"), PRESETS["nano"], flags))


def table(output, title):
    """Each line's position, and its other columns."""
    lines = output.split(f"\n{title}: ")[1].split("\n\n")[0].splitlines()[2:]
    return {int(line.split()[0].replace(",", "")): line.split(maxsplit=2)[2] for line in lines}


def test_a_row_of_a_million_tokens_fits_a_screen_or_two(shown):
    printed = shown("--config=1m_stage.py", "--model=small", "--task=chain")
    output = re.sub(r"\APreparing the data, once, in .*\n", "", printed)  # as long as the test's folder makes it
    assert "Stage 1m, row" in output
    assert "1,048,576 tokens, with the task chain" in output
    assert len(output.splitlines()) < 45
    assert max(map(len, output.splitlines())) < 120
    assert output.replace("\n", "").isprintable()
    assert re.search(r"^evidence +\|[1-9]{80}\|$", output, re.MULTILINE)
    assert re.search(r"^questions +\|\.{79}#\|$", output, re.MULTILINE)

    # The pieces that it marks lead from the first prompt to its answer.
    marked = [
        re.search(r"\[\[(.*)]]", line)[1].split() for line in table(output, "Evidence").values() if line[0] == "*"
    ]
    links, question = (
        {tuple(link[:2]): tuple(link[2:]) for link in marked},
        next(iter(table(output, "Questions").values())),
    )
    name = tuple(question.split()[:2])
    for _ in range(4):
        name = links.pop(name)
    assert (name, links) == ((question.split()[2],), {})


def test_it_shows_the_row_that_the_run_trains_on_and_saves_its_pictures(shown, tmp_path):
    output = shown("--config=mine.py", "--task=picture_recall", "--row=1", "--pictures=new/folder")
    config, pipeline, _ = small_run()
    row = pipeline.training_row(Timeline(config).phases[0], int(re.search(r"row (\d+)", output)[1]))
    assert list(table(output, "Pictures")) == [item.start for item in row.items]
    figures = {int(file.stem): read_figure(np.array(Image.open(file))) for file in (tmp_path / "new/folder").iterdir()}
    assert len(table(output, "Questions")) == len(figures) == 5
    for position, columns in table(output, "Questions").items():
        (picture,) = (start for start in figures if row.tokens[start + 2] == row.tokens[position])
        assert columns.split()[1] == f"V{figures[picture]}"
    with pytest.raises(UserError, match="new or empty folder"):
        shown("--config=mine.py", "--pictures=new/folder")


def test_it_shows_plain_rows_and_those_of_evaluation(shown):
    plain = shown("--config=mine.py", "--row=3")
    assert "row 3 (step 2): 128 tokens, without a task" in plain
    assert "is a number.\\n\\x1b[2J" in table(plain, "Documents")[0]
    held_out = shown("--config=mine.py", "--evaluation", "--row=1", "--task=total")
    assert "row 2 (evaluation)" in held_out
    assert len(table(held_out, "Questions")) == 2
    assert all(re.search(r'\[\[K\d+ " gains \d\."]]', line) for line in table(held_out, "Evidence").values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stage=onyl"], "did you mean only"),
        (["--task=totl"], "did you mean total"),
        (["--row=-1"], "should be a whole number"),
        (["--row=8"], "has 8 rows"),
        (["--task=total", "--stages.only.evidence.share=0"], "none from 0 on has the task total"),
        (["--start.weights=nowhere"], "nowhere"),
        (["--pictures=text.txt"], "new or empty folder"),
    ],
)
def test_bad_flags_get_one_clear_line(shown, flags, message):
    with pytest.raises(UserError, match=message):
        shown("--config=mine.py", *flags)


def test_evaluation_scores_each_task_and_then_the_same_rows_blanked():
    config, pipeline, _ = small_run()
    timeline, seen = Timeline(config), []

    def right_if_it_sees_a_picture(batch):
        seen.append(batch)
        right = np.full(batch.targets.shape, batch.patches.pixels.any())
        layers, kda_layers = config.model.layers, config.model.layers - len(config.model.mla_layers)
        activity = Activity(1, np.ones((layers - 1, 2)), -np.ones((kda_layers, 2, 3)), None)
        return Scores(np.full(right.shape, 2.0), right), activity

    layout = BatchLayout(128, micro_batches=1, rows_per_group=2, groups=1, patches=Capacity(40, 4))
    config = dataclasses.replace(config, evaluation=Evaluation(questions=14))
    job = SimpleNamespace(config=config, pipeline=pipeline, timeline=timeline)
    scores = as_metrics(evaluate_stage(job, timeline.phases[0], Scorer(layout, right_if_it_sees_a_picture)))
    chances = scores.pop("evidence_chance/total"), (1 / 5 + 1 / 4 + 1 / 3) / 3
    assert scores == pytest.approx(
        {"val_loss": 2, "val_bits_per_byte": 2 / np.log(2)}
        | {"evidence_accuracy": 9 / 17, "evidence_chance": np.dot(chances, [8, 9]) / 17}
        | {"evidence_questions": 17, "evidence_questions/total": 8, "evidence_questions/picture_recall": 9}
        | {"evidence_accuracy/total": 0, "evidence_accuracy/picture_recall": 1, "evidence_blanked/picture_recall": 0}
        | {"evidence_chance/picture_recall": chances[1]}
    )
    for whole, blanked in zip(seen[-4:-2], seen[-2:], strict=True):
        assert (whole.tokens == blanked.tokens).all()
        assert (whole.patches.positions == blanked.patches.positions).all()
        assert not blanked.patches.pixels.any()


def test_no_batch_is_built_for_a_skipped_step():
    job = SimpleNamespace(training_batches=lambda phase, steps: steps)
    trainer = Trainer(job, (range(1, 4), range(6, 8), range(9, 20)), *[None] * 5)
    assert list(trainer._batches(None, range(3, 12))) == [4, 5, 8]
    assert list(trainer._batches(None, range(5, 9))) == [5, 8]
    assert list(trainer._batches(None, range(10, 12))) == []


@pytest.mark.slow
def test_a_run_with_a_users_task_resumes_and_its_weights_load_without_that_code(home, tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "k3jax.train", "--config=mine.py", "--data=text.txt", *flags]
        variables = environment(home, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    first = run()
    assert first.returncode == 0, first.stderr
    assert re.search(r"picture_recall +[\d.]+% \(chance 26.1%; [\d.]+% with its pictures blanked\)", first.stdout)
    assert {"evidence_accuracy/total", "evidence_blanked/picture_recall"} < set(metrics(tmp_path / "runs/k3")[-1])
    assert "Nothing to do" in run().stdout
    with pytest.raises(UserError, match="name that file with --config"):
        k3jax.evaluate("runs/k3")
    again = as_metrics(k3jax.evaluate("runs/k3", config="mine.py", micro_batch_tokens=128))
    assert again == pytest.approx({name: metrics(tmp_path / "runs/k3")[-1][name] for name in again}, rel=1e-5)
    (tmp_path / "mine.py").write_text(SMALL_RUN.replace("integers(10", "integers(9"))
    assert "tasks.total.kind is total@" in run().stderr

    (tmp_path / "ran").unlink()
    assert k3jax.load("runs/k3").vision is not None
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_hosts_that_build_different_rows_agree_on_the_chance(home, tmp_path):
    flags = "--until=short", "--mesh.context=1", "--stages.short.micro_batch_tokens=32"
    train(home, tmp_path / "run", *flags, under=launch(2, 1))
    scores = metrics(tmp_path / "run")[-1]
    assert (scores["evidence_questions"], scores["evidence_chance"]) == (8, pytest.approx((1 / 3 + 1 / 2) / 2))
