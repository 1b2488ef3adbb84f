"""The page, as a parser of HTML sees it."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

from benchmarks.made_up import evaluation, make_run
from k3jax.config.timeline import Timeline
from k3jax.errors import run_command
from k3jax.evaluation.saved import as_file
from k3jax.report import report
from k3jax.reporting.history import read_histories
from k3jax.reporting.thinning import POINTS, thin
from k3jax.storage import Folder

NASTY = "<img src=x onerror=alert(1)>$^{$ \"'&amp;{{7*7}}<!--"
SMALL = {"budget.tokens": 200_000}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(path.read_text())
        self.root = self._builder.close()
        self.text = text(self.root)

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("meta", "link"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def section(self, title):
        (found,) = (section for section in self.root.iter("section") if section.findtext("h2") == title)
        return found

    def table(self, title, number=0):
        return [[text(cell) for cell in row] for row in list(self.section(title).iter("table"))[number].iter("tr")]

    def picture(self, title):
        """The first in that panel, with its rows from the bottom."""
        data = next(self.section(title).iter("image")).get("xlink:href").partition(",")[2]
        return np.array(Image.open(io.BytesIO(base64.b64decode(data))))


def text(element):
    return " ".join(" ".join(element.itertext()).split())


def page_of(*runs):
    out = runs[0].parent / "page.html"
    report([*map(str, runs), f"--out={out}"])
    return Page(out)


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """A run that has stopped in its third stage, with a later evaluation of its second at other lengths."""
    run = tmp_path_factory.mktemp("runs") / NASTY
    config = make_run(run, "1m_stage.py", settings={"data.paths": (NASTY,)}, until=2000, tasks=("a", NASTY))
    later = evaluation(config, Timeline(config).phases[1], [65536, 2**20], ("a", NASTY), sources=[NASTY])
    Folder(run).write(*as_file(later))
    return run, later


@pytest.fixture(scope="module")
def page(evaluated):
    return page_of(evaluated[0])


def test_a_real_run_gets_its_page_without_jax(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    command = [sys.executable, "-X", "importtime", "-m", "k3jax.report", run]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert modules & {"jax", "flax", "matplotlib"} == {"matplotlib"}

    page, last = Page(run / "report.html"), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"Held-out loss {last['val_loss']:.3f} at step 12" in page.text
    assert {"short", "long"} < {label.text for label in page.section("Loss").iter("text")}
    assert "1 x cpu" in page.text
    scores = [f"{100 * last[name]:.0f}" for name in ("evidence_accuracy", "evidence_chance")]
    assert page.table("Accuracy by length and depth")[-1][-2:] == scores
    for title in ("Throughput", "FLOP rate (no MFU)", "Overload by layer", "Attention-residual weights"):
        assert page.section(title).find(".//svg") is not None


def test_the_page_needs_nothing_else_and_users_text_stays_text(page):
    assert not {element.tag for element in page.root.iter()} & {"script", "img", "a", "iframe", "object"}
    for name, value in (pair for element in page.root.iter() for pair in element.items()):
        assert not name.startswith("on")
        assert not name.endswith(("href", "src")) or value.startswith(("#", "data:"))
    assert not any("url(" in style.text or "@import" in style.text for style in page.root.iter("style"))
    assert page.root.findtext(".//h1") == NASTY
    assert ["data.paths", NASTY] in page.table("About the run")
    assert NASTY in [row[0] for row in page.table("Held-out loss by source")]
    assert NASTY in [caption.text for caption in page.root.iter("caption")]


def test_the_map_weights_tasks_by_their_questions_and_tells_which_step_each_length_is_from(page, evaluated):
    first, second = (
        f"step {phase.last_step:,}" for phase in read_histories([Folder(evaluated[0])])[0].timeline.phases[:2]
    )
    title = "Accuracy by length and depth"
    # 100 questions with all of a depth's share right, and 200 with half of it.
    pooled = ["13", "27", "40", "53", "67", "40", "10"]
    assert page.table(title)[1:] == [[name, *pooled] for name in (f"8K {first}", f"64K {second}", f"1M* {second}")]
    assert page.table(title, 2)[1][1:] == ["20", "40", "60", "80", "100", "60", "10"]


def test_the_pictures_of_layers_hold_the_measured_numbers(page, evaluated):
    probes = evaluated[1].probes
    loads = np.array([sorted(layer.load, reverse=True) for layer in probes.experts])
    expected = colormaps["RdBu_r"]((np.log2(loads) + 2) / 4, bytes=True)
    np.testing.assert_array_equal(page.picture("Expert load by layer"), expected)

    shown = page.picture("Attention-residual weights")
    for column, mix in zip(shown.swapaxes(0, 1), probes.mixes, strict=True):
        weights = [mix.embedding, *mix.blocks, mix.running]
        np.testing.assert_array_equal(
            column[column[:, 3] > 0], colormaps["viridis"](1 + np.log10(weights) / 3, bytes=True)
        )


def test_thinning_keeps_every_extreme_and_each_stage_apart(tmp_path):
    spikes = {4321: 50.0, 9000: 0.01}
    settings = {"budget.tokens": 8192 * 15_000, "logging.every_steps": 1}
    make_run(
        tmp_path,
        "1m_stage.py",
        settings=settings,
        change=lambda row: row | {"loss": spikes.get(row["step"], row["seq_len"] % 13.5)},
    )
    (history,) = read_histories([Folder(tmp_path)])
    curve = thin(history, "loss")
    assert len(history.steps["loss"]) > 12_000
    assert POINTS / 2 < len(curve.tokens) <= POINTS + 4
    (up,), (down,) = np.flatnonzero(curve.high == 50), np.flatnonzero(curve.low == 0.01)
    assert curve.last_tokens[up - 1] < 4321 * 8192 <= curve.last_tokens[up]
    levels = np.array([phase.stage.seq_len % 13.5 for phase in history.timeline.phases])[curve.stage]
    np.testing.assert_allclose(np.delete(curve.mean, [up, down]), np.delete(levels, [up, down]))


def test_the_page_of_k3_stays_small(tmp_path):
    make_run(tmp_path / "k3", "1m_stage.py", "k3", {"logging.every_steps": 100})
    page = page_of(tmp_path / "k3")
    assert page.picture("Expert load by layer").shape[:2] == (92, 896)
    assert page.section("Model FLOPs utilisation").find(".//svg") is not None
    assert (tmp_path / "page.html").stat().st_size < 600_000


def test_several_runs_show_how_they_differ(tmp_path, monkeypatch):
    make_run(tmp_path / "x/run", settings=SMALL)
    make_run(tmp_path / "y/run", settings=SMALL | {"model.residuals": "plain", "seed": 3})
    make_run(tmp_path / "new", settings=SMALL, until=0)
    monkeypatch.chdir(tmp_path)
    report(["x/run", "y/run/", "new", "./x/run"])
    page = Page(tmp_path / "comparison.html")
    assert page.table("Settings that differ") == [
        ["run", "seed", "model.residuals"],
        ["x/run", "0", "attention"],
        ["y/run", "3", "plain"],
        ["new", "0", "attention"],
    ]
    notes = [figure.findtext("p") for figure in page.section("Attention-residual weights").iter("figure")]
    assert [note.split()[0] for note in notes] == ["Step", "This", "No"]


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_has_hardly_begun_gets_a_partial_page(tmp_path, capsys, steps):
    make_run(tmp_path / "run", settings=SMALL, until=steps)
    with (tmp_path / "run/metrics.jsonl").open("ab") as file:
        file.write(b'\0\xff}\n[]\n{"step": 2, "tokens": 9, "loss": "high"}\n\n{"step": 2, "tokens": 4096, "lo')
    page = page_of(tmp_path / "run")
    assert f"Step {steps} of" in page.text
    assert "It has no checkpoint yet. 4 lines of its metrics are cut off or damaged" in page.text
    assert "4 lines" in capsys.readouterr().err
    assert len(page.section("Loss").findall(".//svg")) == 2 * steps
    assert "No evaluation" in text(page.section("KDA's memory horizons"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: RUN"),
        (["absent"], "absent holds no run"),
        (["run", "."], "holds no run"),
        (["notes.html"], "is a file, and a run needs a folder"),
        (["run", "--out=notes.html"], "notes.html is not a k3jax report"),
        (["run", "--out=run/metrics.jsonl"], "metrics.jsonl is not a k3jax report"),
        (["a\\b"], "has a backslash"),
        (["caf\udce9"], "not UTF-8"),
        (["run", "--out=run"], "run is a folder"),
        (list(map(str, range(29))), "up to 28 runs"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    make_run(tmp_path / "run", until=1)
    (tmp_path / "notes.html").write_text("<!doctype html>")
    monkeypatch.chdir(tmp_path)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert run_command(report, arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_run_in_a_bucket_gets_its_page_there(gcs, tmp_path):
    make_run(run := tmp_path / "run", settings=SMALL)
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    local = page_of(run)
    for path in run.rglob("*.json"):
        gcs.put(str(path.relative_to(tmp_path)), path.read_bytes())
    gcs.put("run/metrics/00000000.jsonl", b"".join(lines[:-7]))
    gcs.put("run/metrics/00000001.jsonl", b"".join(lines[-7:]))
    subprocess.run(
        [sys.executable, "-m", "k3jax.report", "gs://bucket/run"], env=os.environ | gcs.variables, check=True
    )
    remote = Page(gcs.download("run", tmp_path / "copy") / "report.html")
    assert list(map(text, remote.root.iter("section")))[:-1] == list(map(text, local.root.iter("section")))[:-1]
