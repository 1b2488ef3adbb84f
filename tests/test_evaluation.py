"""The parts of an evaluation: intervals, bytes, samples, tallies, probes and the saved files."""

import collections
import dataclasses
import functools
import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from corpora import BYTES, load, random_texts, texts_of, write, write_ranks
from helpers import assert_close, random_arrays, slow
from msgspec import structs
from scipy import special, stats
from stepping import Harness, make_rows
from tiny_run import TINY

from k3jax.config import Data, Evidence, Source, Stage, Task
from k3jax.data.layout import BatchLayout
from k3jax.data.rows import PADDING, empty_row
from k3jax.evaluation import intervals, saved
from k3jax.evaluation.layers import describe_layers
from k3jax.evaluation.results import HORIZON_QUANTILES, Evaluation, Measured, TaskAccuracy, TextLoss
from k3jax.evaluation.scorer import Scorer, Scores
from k3jax.evaluation.tasks import task_accuracy
from k3jax.evaluation.text import loss_by_position, loss_by_source
from k3jax.evidence.course import Course
from k3jax.model.kda import KDA
from k3jax.model.layer import Rows
from k3jax.model.moe import MoE
from k3jax.model.stacking import lay_out
from k3jax.parallel.mesh import Degrees
from k3jax.storage import Folder
from k3jax.tokenizers import load_tokenizer
from k3jax.training.step import evaluation_step

END, TRIALS = BYTES.end_of_document, 1000
LEAST_COVERAGE = 0.95 - 2 * np.sqrt(0.95 * 0.05 / TRIALS)  # less the error of counting it


def coverage(truth, measure):
    return np.mean([found.low <= truth <= found.high for found in (measure() for _ in range(TRIALS))])


@pytest.mark.parametrize("rows", [4, 16, 64])
@pytest.mark.parametrize("accuracy", [0.1, 0.6, 0.97])
@pytest.mark.parametrize("alike", [0.001, 0.3, 0.99])  # the correlation of a row's answers
def test_an_accuracy_s_interval_covers_the_truth_however_alike_a_row_s_answers_are(rows, accuracy, alike):
    rng, strength = np.random.default_rng(0), 1 / alike - 1

    def measure():
        asked = rng.integers(1, 17, rows)
        return intervals.proportion(
            rng.binomial(asked, rng.beta(accuracy * strength, (1 - accuracy) * strength, rows)), asked
        )

    assert coverage(accuracy, measure) >= LEAST_COVERAGE


def test_an_accuracy_s_interval_is_exact_for_rows_that_are_all_or_nothing_and_narrower_for_others():
    asked = np.full(20, 8)
    for right in (0, 1, 13, 20):
        found = intervals.proportion(asked * (np.arange(20) < right), asked)
        assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(right, 20).proportion_ci()))
    found = intervals.proportion(np.random.default_rng(0).binomial(8, 0.5, 500), np.full(500, 8))
    assert found.high - found.low == pytest.approx(2 * 1.96 * 0.5 / np.sqrt(4000), rel=0.12)


@pytest.mark.parametrize("documents", [3, 20, 300])
@pytest.mark.parametrize("spread", [0, 1, 2])  # of the logarithms of their lengths
def test_a_loss_s_interval_covers_the_truth_however_unequal_the_documents_are(documents, spread):
    rng = np.random.default_rng(0)

    def measure():
        tokens = np.ceil(rng.lognormal(6, spread, documents))
        return intervals.mean(rng.gamma(tokens, rng.gamma(25, 2 / 25, documents)), tokens)

    assert coverage(2, measure) >= LEAST_COVERAGE


def test_a_loss_s_interval_is_student_s_for_equal_documents_and_absent_for_one():
    losses = np.random.default_rng(0).gamma(25, 0.1, 9)
    found = intervals.mean(7 * losses, np.full(9, 7))
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_1samp(losses, 0).confidence_interval()))
    assert intervals.mean(np.array([6.0, 0]), np.array([4, 0])) == Measured(1.5, None, None)


def byte_level():
    """As GPT-2 spells a byte: with a letter. Its merges end inside characters."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, kept), *(chr(256 + n) for n in range(256 - len(kept)))]
    merges = [("Ġ", "t"), ("ä", "\xb8"), ("Ġ", "Ã"), ("Ã", "©")]
    vocabulary = {piece: n for n, piece in enumerate([*letters, *map("".join, merges)])}
    steps = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}, "pre_tokenizer": steps, "decoder": steps}


def byte_fallback():
    """As Llama 2, whose decoder drops a first space."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "t", "é", "\ufffd", "▁t", "▁é"]
    model = {"type": "BPE", "byte_fallback": True, "merges": [("▁", "t"), ("▁", "é")]}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    return {
        "model": model | {"vocab": {piece: n for n, piece in enumerate(pieces)}},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    }


@pytest.mark.parametrize("kind", ["bytes", "tiktoken", byte_level, byte_fallback])
def test_a_text_s_tokens_add_up_to_its_bytes_and_no_other_token_has_any(kind, tmp_path):
    if kind == "tiktoken":
        kind = write_ranks(tmp_path / "tiktoken.model", [b" t", "中".encode()[:2], "é".encode()])
    elif callable(kind):
        kind = write(tmp_path / "tokenizer.json", json.dumps({"version": "1.0", "added_tokens": []} | kind()).encode())
    tokenizer = load_tokenizer(str(kind))
    for text in [" the é 中 🙂\r\n\t\ufffd .", *random_texts(5)]:
        assert tokenizer.count_bytes(tokenizer.encode(text)).sum() == len(text.encode())
    assert kind == "bytes" or tokenizer.count_bytes(tokenizer.encode(" t")).tolist() == [2]
    others = np.array([tokenizer.end_of_document, *tokenizer.media, *tokenizer.reserved])
    assert not tokenizer.count_bytes(others).any()


def scorer_of(length, losses=lambda batch: batch.targets / 100, correct=lambda batch: batch.targets > 0):
    """In place of a model. Three groups of two rows leave the last batch partly empty."""
    return Scorer(BatchLayout(length, 1, 2, 3), lambda batch: (Scores(losses(batch), correct(batch)), 0))


@pytest.fixture
def two_sources(tmp_path):
    paths = {
        name: str(write(tmp_path / name, random_texts(120, seed))) for seed, name in enumerate(["a.jsonl", "b.jsonl"])
    }
    return load(Data(sources=tuple(Source(name=name[0], paths=(path,)) for name, path in paths.items()), held_out=0.2))[
        0
    ]


@pytest.mark.parametrize("length", [7, 48, 4000])
def test_the_loss_by_source_is_that_of_its_documents(two_sources, length):
    (whole, *each), _ = loss_by_source(scorer_of(length), two_sources.scored)
    assert [row.source for row in (whole, *each)] == [None, "a", "b"]
    texts = {name: texts_of(corpora[0], slice(1)) for name, corpora in two_sources.sources.items()}
    for row, documents in zip([whole, *each], [texts["a"] + texts["b"], *texts.values()], strict=True):
        nats, sizes = np.array([(sum(text.encode()[1:]) / 100, len(text.encode()) - 1) for text in documents]).T
        assert (row.documents, row.bytes, row.tokens) == (len(documents), sizes.sum(), sizes.sum() + len(documents))
        expected = intervals.mean(nats + END / 100, sizes + 1), intervals.mean(nats / np.log(2), sizes)
        np.testing.assert_allclose(
            *([structs.astuple(x) for x in pair] for pair in ((row.loss, row.bits_per_byte), expected))
        )


def test_a_picture_s_markers_and_caption_are_scored_but_are_no_text():
    media, row = BYTES.media, empty_row(20)
    tokens = np.array([*b"abc", media.begin, *b"2x2", media.content, media.pad, media.pad, media.end, *b"de", END])
    row.tokens[:14], row.targets[:13], row.segment_ids[:14] = tokens, tokens[1:], PADDING + 1
    row.weights[:13] = tokens[1:] != media.pad
    fixed = {"rows": lambda _: 1, "row": lambda *_: row, "source_at": lambda _: "a"}
    (found, _), _ = loss_by_source(scorer_of(20), SimpleNamespace(documents=np.zeros(1, int), tokenizer=BYTES, **fixed))
    assert (found.tokens, found.bytes) == (11, 4)
    assert found.bits_per_byte.value == pytest.approx(np.mean(list(b"bcde")) / 100 / np.log(2))


def test_a_position_counts_the_tokens_of_the_document_that_are_in_the_row(two_sources):
    sample, by_context = two_sources.held_out.whole_rows(3000, 100), collections.defaultdict(list)
    assert sample.rows(100) == 30
    for row in (sample.row(number, 100) for number in range(30)):
        context = 0
        for token, target in zip(row.tokens, row.targets, strict=True):
            context = 0 if token == END else context + 1
            by_context[context] += [target / 100] * bool(token)
    found = loss_by_position(scorer_of(100), sample)
    assert [(row.first, row.last) for row in found[:4] + found[-1:]] == [(1, 1), (2, 2), (3, 4), (5, 8), (65, 100)]
    for row in found:
        losses = [loss for context in range(row.first, row.last + 1) for loss in by_context[context]]
        assert (row.tokens, row.loss.value) == (len(losses), pytest.approx(np.mean(losses)))


def test_a_sample_reaches_many_long_documents_and_counts_each_once(tmp_path):
    letters = [chr(code) for code in range(65, 125)]
    path = write(tmp_path / "long.jsonl", [letter * 70_000 for letter in letters])
    held_out = load(Data(paths=(str(path),), held_out=0.3))[0].held_out
    sample, everything = held_out.windows(40_000), held_out.windows(10**9)
    seen = set(sample.row(0, 40_000).tokens.tolist()) - {END}
    assert 10 < len(seen) == everything.tokens // 70_000 < 32
    assert loss_by_source(scorer_of(512), sample)[0][0].documents == len(seen)
    assert len({held_out.background(number, 16).tokens[0] for number in range(10)}) == 10


def test_accuracy_by_depth_tells_a_model_that_sees_only_the_end_of_a_row(two_sources):
    def sees_the_last_120(batch):
        tokens = batch.tokens.reshape(-1, 200)
        in_sight = tokens[:, None, 80:-5] == tokens[:, :, None]
        return in_sight.any(axis=2).reshape(batch.targets.shape)

    course = next(iter(two_sources.courses.values()))
    found = task_accuracy(scorer_of(200, correct=sees_the_last_120), two_sources.held_out, course, "recall", 199)
    assert (found.questions, found.rows, found.chance) == (200, 100, pytest.approx((1 / 3 + 1 / 2) / 2))
    assert [(row.start, row.accuracy.value) for row in found.depths] == [(0, 0), (0.2, 0), (0.4, 1), (0.6, 1), (0.8, 1)]
    assert found.accuracy.value == sum(row.questions for row in found.depths[2:]) / 200


def test_other_seeds_stages_and_tasks_get_the_same_questions(two_sources):
    stage, evidence = (
        next(iter(two_sources.courses)),
        Evidence(share=0, facts=3, symbols=5, tasks=(Task(name="order"), Task(name="recall"))),
    )
    one, other = two_sources.courses[stage], Course(Stage(name="x", seq_len=99, share=1, evidence=evidence), BYTES, 7)
    rows = [
        [
            course.held_out_sample(two_sources.held_out, n, 64).row.tokens.tolist()
            for n in course.evaluation_numbers("recall", questions)
        ]
        for course, questions in ((one, 10), (other, 20))
    ]
    assert rows[0] == rows[1]
    assert len(set(map(tuple, rows[0]))) == 5


def probes_by_loop(blueprint, rows):
    """Residuals, routing and decays in float64, around the model's own sublayers."""
    model, config, real = blueprint.assemble(random_arrays(blueprint)), blueprint.config, rows.segment_ids != PADDING
    documents, compute = Rows.of(rows.segment_ids, real), blueprint.compute
    layers = {
        number: jax.tree.map(lambda x, at=at: x[at], stack)
        for stack, place in zip(model.stacks, lay_out(config), strict=True)
        for at, number in np.ndenumerate(np.array(place.layers))
    }
    attend = jax.jit(lambda layer, x: layer.attend(x, documents, compute)[0])
    feed = jax.jit(lambda ffn, x: ffn(x, real, compute)[0] if isinstance(ffn, MoE) else ffn(x))
    sources, found = [np.float64(model.embedding[...][rows.tokens])], collections.defaultdict(list)

    def unit(x):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-5)

    def read(mix, norm):
        stacked = np.stack(sources)
        weights = special.softmax(unit(stacked) @ (mix.query[...] * mix.gain[...]), axis=0)
        found["mixes"].append(weights[:, real].mean(axis=1))
        return unit((weights[..., None] * stacked).sum(axis=0)) * norm.gain[...]

    for number, layer in sorted(layers.items()):
        x = read(layer.attention_mix, layer.attention_norm)
        if isinstance(kda := layer.attention, KDA):
            logits = x[real] @ kda.decay_down[...] @ kda.decay_up[...] + kda.decay_bias[...]
            decays = 5 * special.expit(logits * np.exp(kda.log_decay_rate[...]).repeat(config.kda_head_width))
            found["horizons"].append((number, np.quantile(1 / decays.mean(axis=0), HORIZON_QUANTILES)))
        if number % config.residual_block == 0:
            sources.append(0)
        sources[-1] += np.float64(attend(layer, np.float32(x)))
        x = read(layer.ffn_mix, layer.ffn_norm)
        if number:
            scores = special.expit(x[real] @ layer.ffn.router[...]) + layer.ffn.bias[...]
            load = np.bincount(scores.argsort()[:, -config.experts_per_token :].ravel(), minlength=config.experts)
            found["experts"].append((number, load / load.mean()))
        sources[-1] += np.float64(feed(layer.ffn, np.float32(x)))
    read(model.final_mix, model.final_norm)
    return found


@pytest.mark.parametrize(("degrees", "layers"), [(Degrees(fsdp=2, context=4, expert=2), 3), slow(Degrees(), 13)])
def test_the_probes_match_a_loop(degrees, layers):
    harness = Harness(degrees, model=dataclasses.replace(TINY, experts=8, layers=layers))
    found = describe_layers(harness.evaluate()[1], harness.blueprint.config, 32)
    expected = probes_by_loop(harness.blueprint, make_rows())
    assert_close([(row.layer, np.array(row.load)) for row in found.experts], expected["experts"], 1e-6)
    assert_close([(row.layer, np.array(row.tokens)) for row in found.horizons], expected["horizons"], 1e-4)
    first, *mixes = (np.array([row.embedding, *row.blocks, row.running]) for row in found.mixes)
    assert first.tolist() == [1, 0]
    assert_close(mixes, expected["mixes"][1:], 1e-4)
    names = [(row.layer, row.sublayer) for row in found.mixes]
    assert names == [*((n, name) for n in range(layers) for name in ("attention", "mlp")), (None, "final")]


def test_plain_residuals_have_no_weights_to_show():
    harness = Harness(model=dataclasses.replace(TINY, residuals="plain"))
    state, batch = harness.setup.abstract_state, harness.layout.gather(lambda _: empty_row(32), range(1))
    shapes = jax.eval_shape(functools.partial(evaluation_step, harness.setup), state.arrays, batch)[1]
    found = describe_layers(jax.tree.map(lambda x: np.ones(x.shape), shapes), harness.blueprint.config, 32)
    assert (len(found.experts), len(found.horizons), found.mixes) == (2, 2, [])


def test_a_step_s_files_are_merged_and_later_steps_go_when_a_run_goes_back(tmp_path, capsys):
    def task(length, questions):
        return TaskAccuracy("recall", length, Measured(1, 0, 1), 0.1, None, questions, 1, [])

    def text(source, tokens):
        return TextLoss(64, source, Measured(1, None, None), None, tokens, 0, 1)

    workdir = Folder(tmp_path)
    for evaluation in [
        Evaluation(step=10, evidence=[task(64, 8), task(512, 80)], text=[text(None, 9), text("a", 9)]),
        Evaluation(step=10, evidence=[task(64, 16), task(512, 8), task(128, 8)], text=[text(None, 5), text("a", 5)]),
        Evaluation(step=9),
        Evaluation(step=11, format_version=2),
    ]:
        workdir.write(*saved.as_file(evaluation))
    workdir.write("evaluations/10/cut.json", b'{"format_version": 1, "te')
    early, late = saved.read_evaluations(workdir)
    assert (early, late.text) == (Evaluation(step=9), [text(None, 9), text("a", 9)])
    assert late.evidence == [task(64, 16), task(128, 8), task(512, 80)]
    warnings = capsys.readouterr().err
    assert ("cut.json is left out" in warnings, "format version 2" in warnings) == (True, True)
    saved.delete_after(workdir, 9)
    assert saved.read_evaluations(workdir) == [early]
