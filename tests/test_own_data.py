"""Runs on a mixture of users' own corpora, in real processes."""

import dataclasses
import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest
from corpora import documents, json_lines, prepared, random_texts, write, write_megatron, write_ranks
from running import environment, launch, metrics, train
from test_images import noise, saved
from test_prepare import parquet

import k3jax
from k3jax.config import Start
from k3jax.corpus.manifest import read_manifest
from k3jax.errors import UserError
from k3jax.plan import plan
from k3jax.storage import Folder
from k3jax.tokenizers import load_tokenizer, store_tokenizer
from k3jax.train import parse_command
from k3jax.training.fitting import load_data
from k3jax.training.workdir import COMMIT_FILE, Run, saved_tokenizer, write_run
from k3jax.weight_sources import find_weights

TOWER = {"width": 8, "layers": 1, "heads": 2, "head_width": 12, "mlp_width": 20, "table_side": 3}
CONFIG = f"""
import dataclasses, runpy
from k3jax.config import *
tiny = runpy.run_path({os.path.dirname(__file__)!r} + "/tiny_run.py")["config"]
sources = (
    Source(name="web", paths="web", weight=2),
    Source(name="tokens", paths="tokens", weight=1, stage_weights={{"long": 0}}),
    Source(name="photos", paths="photos/*.jsonl", weight=1),
)
model = dataclasses.replace(tiny.model, vocab_size=520, vision=VisionConfig(**{TOWER}))
config = dataclasses.replace(tiny, model=model, data=Data(sources=sources, held_out=0.1))
"""


@pytest.mark.slow
def test_a_mixture_saved_on_four_hosts_resumes_on_two_with_the_same_batches(home, tmp_path):
    ranks = write_ranks(tmp_path / "tiktoken.model", [b"ab", b"cd"])
    prepared(
        write(tmp_path / "a.jsonl", random_texts(60, longest=30)),
        out=tmp_path / "web",
        tokenizer=load_tokenizer(str(ranks)),
        held_out=0.1,
    )
    ranks.unlink()  # the corpus has it
    write_megatron(tmp_path / "tokens", [[list(range(n, 2 * n))] for n in range(1, 40)])
    for n in range(20):
        write(tmp_path / f"photos/{n}.png", saved(noise(n, 20 + 2 * n, 25)))
    write(
        tmp_path / "photos/a.jsonl",
        "\n".join(json.dumps({"text": f"photo {n}", "image": f"{n}.png"}) for n in range(20)).encode(),
    )
    settings = [f"--config={write(tmp_path / 'mixed.py', CONFIG.encode())}", "--until=short"]

    def run(name, *more, **options):
        return train(home, tmp_path / name, *settings, *more, cwd=tmp_path, **options)

    output = run("moved", "--stop_after_steps=3", "--mesh.context=2", under=launch(4, 1)).stdout
    assert all(part in output for part in ("a vision tower", "tiktoken.model, with a vocabulary", "epochs", "photos"))
    assert "Preparing" not in run("moved", under=launch(2, 1)).stdout
    run("alone")
    for row, expected in zip(metrics(tmp_path / "moved"), metrics(tmp_path / "alone"), strict=True):
        key = "loss" if "loss" in row else "val_loss"  # other batches would move it by a few percent
        assert (row["step"], row[key]) == (expected["step"], pytest.approx(expected[key], rel=1e-4))

    assert "was trained on other text" in run("alone", "--data.sources.tokens.paths=web", status=2).stderr
    assert "has the tokenizer" in run("alone", "--data.tokenizer=bytes", status=2).stderr
    assert "data.sources.web.weight is 2.0 there" in run("alone", "--data.sources.web.weight=3", status=2).stderr
    shutil.rmtree(tmp_path / "web")
    assert saved_tokenizer(f"{tmp_path}/alone/checkpoints/7").encode("abc").tolist() == [256, 99]
    assert k3jax.load(tmp_path / "alone").config.vision.placeholder == 258 + 21


def test_the_plan_follows_the_tokenizer_and_counts_epochs(tmp_path):
    ranks = write_ranks(tmp_path / "tiktoken.model", [b"%d" % n for n in range(10, 1000)])
    paths = [write(tmp_path / f"{name}.jsonl", [f"{name} {n}" for n in range(900)]) for name in "ab"]
    sources = [f"--data.sources.{path.stem}.{setting}" for path in paths for setting in (f"paths={path}", "weight=1")]
    common = ["--config=quickstart.py", "--devices=1", "--quick", "--json"]
    plain = json.loads(plan(common))
    mixed = json.loads(plan([*common, f"--data.tokenizer={ranks}", *sources, "--data.sources.b.stage_weights.8k=0"]))
    assert mixed["parameters"] - plain["parameters"] == 2 * 64 * (256 + 990 + 256 - 384)
    assert [entry["shares"]["8k"] for entry in mixed["sources"]] == [1, 0]
    tokens = sum(stage["steps"] * stage["batch_tokens"] for stage in mixed["stages"])
    assert sum(entry["epochs"] * entry["tokens"] for entry in mixed["sources"]) == pytest.approx(tokens)


def test_files_in_a_bucket_give_the_corpus_that_they_give_on_a_disk(home, gcs, tmp_path):
    texts = random_texts(90)
    write(tmp_path / "raw/a [1].jsonl.gz", gzip.compress(json_lines(texts[:30])))
    write(tmp_path / "raw/b.parquet", parquet(texts[30:60], row_group_size=7))
    write_megatron(tmp_path / "raw/c", [[list(text.encode())] for text in texts[60:]])
    write(tmp_path / "raw/d/é.jsonl", b'{"text": "x", "images": ["../.hidden/e.png"]}')
    write(tmp_path / "raw/.hidden/e.png", saved(noise(0)))
    for path in filter(os.path.isfile, (tmp_path / "raw").rglob("*")):
        gcs.put(str(path.relative_to(tmp_path)), path.read_bytes())
    variables = environment(home, **gcs.variables)
    subprocess.run(
        [sys.executable, "-m", "k3jax.prepare", "gs://bucket/raw", "--out=gs://bucket/raw/out"],
        env=variables,
        check=True,
    )
    assert not gcs.names("raw/out/work")
    index = [sys.executable, "-m", "k3jax.prepare", "gs://bucket/raw/c", "--in_place", "--out=gs://bucket/index"]
    subprocess.run(index, env=variables, check=True)
    expected = prepared(tmp_path / "raw")
    assert read_manifest(Folder(gcs.download("raw/out", tmp_path / "out"))).fingerprint == expected.manifest.fingerprint

    code = """
import json, sys
from corpora import documents, load
from k3jax.config import Data
corpora = [load(Data(paths=(f"gs://bucket/{path}",)))[0].sources["data"][0] for path in ("raw/out", "raw/c", "index")]
print(json.dumps([documents(corpus) for corpus in corpora]))
"""
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    read = subprocess.run([sys.executable, "-c", code], env=variables, check=True, stdout=subprocess.PIPE).stdout
    whole, in_place, indexed = json.loads(read.splitlines()[-1])
    assert indexed == in_place
    assert whole == documents(expected)
    assert sorted(bytes(ids).decode() for ids in in_place) == sorted(texts[60:])


def test_weights_bring_their_tokenizer_or_are_refused(tmp_path):
    weights, text = tmp_path / "checkpoints/5", write(tmp_path / "a.jsonl", random_texts(9))
    flags = ["--config=quickstart.py", "--model=k3", f"--start.weights={weights}", f"--data={text}"]
    config = parse_command([*flags, f"--workdir={tmp_path}/run"])[0]
    with pytest.raises(UserError, match="holds no tokenizer"):
        load_data(config)
    write_ranks(weights / "tiktoken.model")
    fitted, pipeline, fingerprint = load_data(config)
    assert (pipeline.tokenizer.end_of_document, fitted.model.vocab_size) == (257, 163_840)
    stored = Run(fitted, fingerprint, tokenizer=store_tokenizer(Folder(config.workdir), pipeline.tokenizer))
    assert load_data(dataclasses.replace(config, start=Start()), stored).config.model == fitted.model


def test_a_run_may_lie_where_a_checkpoint_would(tmp_path):
    """As with --workdir=/checkpoints/$SLURM_JOB_ID."""
    workdir, tokenizer = Folder(tmp_path / "checkpoints/4711"), load_tokenizer(str(write_ranks(tmp_path / "ranks")))
    config = parse_command(["--config=quickstart.py", f"--workdir={workdir}"])[0]
    write_run(workdir, Run(config, "", tokenizer=store_tokenizer(workdir, tokenizer)))
    for step in (5, 7):
        workdir.write(f"checkpoints/{step}/{COMMIT_FILE}", b"done")
    for name, steps in {str(workdir): (7, 5), workdir / "checkpoints/5": (5,)}.items():
        source = find_weights(name)
        assert (source.folder, source.steps) == (str(workdir), steps)
        assert saved_tokenizer(source.folder).record == tokenizer.record
