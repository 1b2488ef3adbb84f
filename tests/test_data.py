"""From corpora to batches: order, packing, mixtures and the held-out split."""

import collections
import threading

import numpy as np
import pytest
from corpora import BYTES, batches, load, prepared, random_texts, texts_of, write

from k3jax.config import Data, Source, Upsampling
from k3jax.data import order
from k3jax.data.epochs import count_epochs
from k3jax.data.layout import BatchLayout
from k3jax.data.lines import Span, pack
from k3jax.data.mixture import Dealer
from k3jax.data.order import Order
from k3jax.data.pipeline import batches as make_batches
from k3jax.data.rows import PADDING, empty_row

END, LETTERS = BYTES.end_of_document, [chr(code) for code in range(33, 127)]


@pytest.fixture
def file(tmp_path):
    return lambda texts, name="a": write(tmp_path / f"{name}.jsonl", texts)


@pytest.fixture
def mixture(file):
    """Sources of capitals, of small letters and of digits."""
    alphabets = {"upper": "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "lower": "abcdefghijklmnopqrstuvwxyz", "digits": "0123456789"}
    paths = {
        name: str(file([x * (40 + 3 * n) for n, x in enumerate(letters)], name)) for name, letters in alphabets.items()
    }
    return lambda **settings: Data(
        sources=tuple(Source(name=name, paths=(paths[name],), **settings.get(name, {})) for name in paths)
    )


def tokens_of(pipeline, phases):
    return np.concatenate([batch.tokens.ravel() for phase in phases for batch in batches(pipeline, phase)])


def scored_rows(pipeline, stage):
    return [pipeline.scored.row(number, stage.seq_len) for number in range(pipeline.scored.rows(stage.seq_len))]


def held_out_counts(pipeline, stage):
    rows = scored_rows(pipeline, stage)
    return collections.Counter(np.concatenate([batch.tokens[batch.segment_ids != PADDING] for batch in rows]).tolist())


@pytest.mark.parametrize("seed", range(24))
def test_every_token_comes_once_an_epoch_across_stage_changes(seed, monkeypatch):
    monkeypatch.setattr(order, "MAX_GROUP_LANES", [3, 2048][seed % 2])
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, [12, 300, 3000][seed % 3]))
    changes = [0, *np.sort(rng.integers(5 * size, size=3)).tolist()]
    stream, orders = Order(size, [seed], list(zip(changes, [7, 8, 20, 100], strict=True))), set()
    for epoch in range(5):
        seen, spans = np.zeros(size, int), stream.read(epoch * size, size)
        for start, stop in spans:
            seen[start:stop] += 1
        assert (seen == 1).all()
        orders.add(tuple(spans))
    assert len(orders) == 5 or size < 12


def test_no_number_of_lanes_repeats_one():
    stream = Order(2 * 65_538, [0], [(0, 1)])
    assert len({stream._lane_end(0, turn) % (2 * 65_538) for turn in range(65_538)}) == 65_538


def test_reading_in_parts_equals_reading_at_once():
    stream = Order(11_031, [0], [(0, 4), (3000, 16)])

    def places(position, count):
        return [place for start, stop in stream.read(position, count) for place in range(start, stop)]

    assert places(0, 24_000) == [place for position in range(0, 24_000, 75) for place in places(position, 75)]


@pytest.mark.parametrize("size", [60_001, 15 * 10**12 + 1])
def test_rows_are_whole_windows_from_each_stage_s_first_and_in_later_epochs(size):
    stages = [(0, 8), (8 * 101, 16), (8 * 101 + 16 * 3, 64)]
    stream = Order(size, [0], stages)
    in_third_epoch = stages[2][0] + 64 * (2 * size // 64)
    for (start, window), rows in zip([*stages, (in_third_epoch, 64)], [101, 3, 700, 900], strict=True):
        spans = [stream.read(start + window * row, window) for row in range(rows)]
        assert sum(len(row) > 1 for row in spans) <= 1  # where the line wraps round
    assert len({start * 10 // size for (start, _), *_ in spans[:100]}) == 10


def test_every_stage_is_scored_on_the_same_text(file):
    pipeline, phases = load(file(random_texts(200)))
    scored = []
    for phase in phases:
        held_out = scored_rows(pipeline, phase.stage)
        scored.append(np.concatenate([batch.targets[batch.weights > 0] for batch in held_out]))
    np.testing.assert_array_equal(*scored)
    expected = texts_of(pipeline.sources["data"][0], slice(1))
    assert scored[0].tolist() == [token for text in expected for token in [*text.encode()[1:], END]]


def test_a_document_of_three_and_a_half_windows_delivers_every_token_and_target_once(file):
    text = "".join(LETTERS[:55])
    pipeline, _ = load(file([text, *(letter * 50 for letter in LETTERS[55:])]))
    line = pipeline.shelves[0].line
    stream = Order(line.tokens, [0], [(0, 16)])
    windows = (stream.read(at, min(16, line.tokens - at)) for at in range(0, line.tokens, 16))
    rows = [pack([Span(line, *span) for span in spans], 16, BYTES) for spans in windows]
    pairs = sorted(
        pair for row in rows for *pair, weight in zip(*row[:3], strict=True) if weight and chr(pair[0]) in text
    )
    assert pairs == [[token, target] for token, target in zip(text.encode(), [*text.encode()[1:], END], strict=True)]


def test_training_sees_each_training_token_once_an_epoch_and_no_held_out_one(file):
    texts = [letter * (50 + 3 * n) for n, letter in enumerate(LETTERS)]
    pipeline, phases = load(file(texts), tokens=6 * sum(map(len, texts)))
    held_out, size = held_out_counts(pipeline, phases[0].stage), pipeline.texts["data"].tokens
    assert 4 <= held_out[END] <= 20
    for epoch in tokens_of(pipeline, phases)[: 5 * size].reshape(5, -1):
        counts = collections.Counter(epoch.tolist())
        assert all(sorted([counts[ord(text[0])], held_out[ord(text[0])]]) == [0, len(text)] for text in texts)


def test_evidence_rows_repeat_no_token_either(file):
    texts = [letter * 200 for letter in LETTERS]
    pipeline, phases = load(file(texts), tokens=14_000, share=0.5)
    counts = np.bincount(tokens_of(pipeline, phases))
    assert 150 < counts[:END].max() <= 200


def test_one_file_gives_its_start_to_evaluation(tmp_path):
    pipeline, phases = load(write(tmp_path / "a.txt", b"b" * 101 + b"a" * 898), tokens=4000)
    assert held_out_counts(pipeline, phases[0].stage) == {ord("b"): 100}
    assert np.bincount(tokens_of(pipeline, phases)[:900])[ord("a") : ord("c")].tolist() == [898, 1]


def test_a_document_s_side_of_the_split_depends_on_it_alone(file):
    texts = random_texts(600)
    few, all_ = (set(texts_of(prepared(file(some), held_out=0.2), slice(1))) for some in (texts[:150], texts))
    assert few == all_ & set(texts[:150])
    assert 90 < len(all_) < 150


def test_no_target_comes_from_another_document(file):
    pipeline, phases = load(file([letter * (1 + n % 9) for n, letter in enumerate(LETTERS)]), tokens=4000)
    for batch in batches(pipeline, phases[1]):
        counted = batch.weights > 0
        assert ((batch.targets == batch.tokens) | (batch.targets == END))[counted].all()
        np.testing.assert_array_equal(counted, batch.tokens != END)
        tokens, segments = batch.tokens.ravel(), batch.segment_ids.ravel()
        assert ((tokens[1:] == tokens[:-1]) | (tokens[1:] == END))[segments[1:] == segments[:-1]].all()
        assert (
            0
            < (segments.reshape(-1, 48) - 48 * np.arange(10)[:, None]).min()
            <= segments.reshape(-1, 48)[0].max()
            <= 48
        )


def test_a_longer_run_keeps_the_prefix_and_a_resumed_one_the_rest(file):
    path = file(random_texts(200))
    (short, short_phases), (long, long_phases) = (load(path, tokens, share=0.3) for tokens in (9000, 20_000))
    expected = batches(short, short_phases[0])
    np.testing.assert_equal(batches(long, long_phases[0])[: len(expected)], expected)
    np.testing.assert_equal(batches(short, short_phases[0], first=6), expected[5:])
    reseeded, _ = load(path, 9000, share=0.3, seed=1)
    assert (batches(reseeded, short_phases[0])[0].tokens != expected[0].tokens).mean() > 0.5


@pytest.mark.parametrize("documents", [1, 500])
def test_a_corpus_sorted_by_topic_gives_mixed_batches(file, documents):
    text, size = "".join(topic * 50_000 for topic in "ABCDEFGHIJ"), 500_000 // documents
    pipeline, phases = load(file([f"{at} {text[at : at + size]}" for at in range(0, len(text), size)]), tokens=20_000)
    assert all(len(set(batch.tokens.ravel()) & set(b"ABCDEFGHIJ")) >= 6 for batch in batches(pipeline, phases[0]))


@pytest.mark.parametrize("hosts", [2, 4])
def test_hosts_share_a_mixed_batch_without_changing_it(mixture, hosts):
    pipeline, phases = load(mixture(), share=0.3)
    whole, steps = batches(pipeline, phases[0])[4], range(5, 6)
    layouts = [BatchLayout(16, 2, 4, 4, tuple(own.tolist())) for own in np.arange(4).reshape(hosts, -1)]
    parts = [next(iter(pipeline.training_batches(phases[0], steps, layout))) for layout in layouts]
    assert parts[0].tokens.shape == (2, 4 // hosts, 64)
    tokens, segments = (
        np.concatenate([getattr(part, name) for part in parts], axis=1) for name in ("tokens", "segment_ids")
    )
    np.testing.assert_array_equal(tokens[segments != PADDING], whole.tokens.ravel())


@pytest.mark.parametrize(("size", "most_ahead"), [(1, 16), (4, 4), (32, 2)])
def test_16_threads_make_rows_at_once_in_as_few_batches_as_that_takes(size, most_ahead):
    together, made = threading.Barrier(16, timeout=60), []

    def make_row(number):
        made.append(number)
        if number < 16:
            together.wait()
        return empty_row(3)._replace(tokens=np.full(3, number))

    rows = range(40 * size)
    for number, batch in enumerate(make_batches(make_row, rows, size, BatchLayout(3, 1, size, 1), threads=16)):
        assert batch.tokens.ravel()[::3].tolist() == list(rows[number * size :][:size])
        assert max(made) // size <= number + most_ahead
    assert sorted(made) == list(rows)


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 1])
def test_every_stage_has_its_share_of_evidence_rows(file, share):
    pipeline, phases = load(file(["some text " * 500]), tokens=20_000, share=share)
    for phase in phases:
        rows = tokens_of(pipeline, [phase]).reshape(-1, phase.stage.seq_len)
        assert abs((rows >= BYTES.reserved.start).any(axis=1).sum() - share * len(rows)) < 1


@pytest.mark.parametrize("seed", range(6))
def test_rows_are_dealt_in_proportion_at_every_point(seed):
    rng = np.random.default_rng(seed)
    weights = np.append(rng.random(3 * seed) * (rng.random(3 * seed) < 0.7), 0.3)
    dealer, counts = Dealer(weights / weights.sum()), np.zeros(len(weights), int)
    for row in range(300):
        assert [dealer.count(shelf, row) for shelf in range(len(weights))] == counts.tolist()
        assert abs(counts - row * weights / weights.sum()).max() <= 2
        counts[dealer.shelf_of(row)] += 1
    assert not counts[weights == 0].any()


def test_each_stage_has_its_mixture_and_each_source_its_epochs(mixture):
    data = mixture(
        upper={"weight": 3},
        lower={"weight": 1, "stage_weights": {"long": 0}},
        digits={"weight": 0, "stage_weights": {"long": 9}},
    )
    pipeline, phases = load(data, tokens=38_400)
    entries = {entry["source"]: entry for entry in count_epochs(pipeline, phases)}
    expected = {"upper": [0.75, 0.25], "lower": [0.25, 0], "digits": [0, 0.75]}
    rows = [row for phase in phases for row in tokens_of(pipeline, [phase]).reshape(-1, phase.stage.seq_len)]
    for name, belongs in {"upper": str.isupper, "lower": str.islower, "digits": str.isdigit}.items():
        own, size = np.concatenate([row for row in rows if belongs(chr(row.min()))]), entries[name]["tokens"]
        assert len(own) == 28_800 * expected[name][0] + 9600 * expected[name][1]
        assert (list(entries[name]["shares"].values()), entries[name]["epochs"]) == (expected[name], len(own) / size)
        first, *later = np.sort(own[: len(own) // size * size].reshape(-1, size))
        assert len(later) >= 2
        assert (later == first).all()


def test_sources_without_weights_are_read_equally_often_and_all_appear_in_evidence_rows(mixture):
    pipeline, phases = load(mixture(), tokens=38_400)
    epochs = [entry["epochs"] for entry in count_epochs(pipeline, phases)]
    assert max(epochs) < 1.02 * min(epochs)
    pipeline, phases = load(mixture(upper={"weight": 1}, lower={"weight": 1}, digits={"weight": 0}), share=0.5)
    kinds = [chr(pipeline.background(phases[0], row).tokens.min()).isupper() for row in range(0, 40, 2)]
    assert sum(kinds) == 10


def test_a_long_stage_upsamples_long_documents_without_repeating_them_early(file):
    texts = [letter * 5000 for letter in "ABCD"] + [f"{n:03}".ljust(1000, "x") for n in range(80)]
    data = Data(paths=(str(file(texts)),), held_out=0.05)
    pipeline, phases = load(data, tokens=38_400, long_documents=Upsampling(min_tokens=4096, factor=6))
    short, long = (entry["tokens"] for entry in count_epochs(pipeline, phases))
    is_long = [np.isin(tokens_of(pipeline, [phase]), list(b"ABCD")) for phase in phases]
    assert [x.mean() for x in is_long] == pytest.approx(
        [long / (long + short), 6 * long / (6 * long + short)], abs=0.01
    )
    assert np.bincount(tokens_of(pipeline, phases))[ord("A") : ord("E")].max() <= 5000


def test_a_few_books_are_upsampled_too_and_another_share_held_out_is_other_data(file):
    path = str(file([letter * 5000 for letter in "ABCD"] + ["a note" * 500]))
    upsampling, fingerprints = Upsampling(min_tokens=4096, factor=6), set()
    for share in (0.01, 0.02):
        pipeline, _ = load(Data(paths=(path,), held_out=share), long_documents=upsampling)
        assert [shelf.line.tokens for shelf in pipeline.shelves] == [3001, 20_004 - 23_005 // 20]
        fingerprints.add(pipeline.sources["data"][0].manifest.fingerprint)
    assert len(fingerprints) == 2


def test_raw_files_are_prepared_once_and_again_when_they_change(file, capsys):
    path = file(random_texts(50))
    for texts, is_new in [(None, True), (None, False), (random_texts(51), True)]:
        pipeline, _ = load(file(texts) if texts else path)
        assert ("Preparing the data" in capsys.readouterr().out) == is_new
    assert len(texts_of(pipeline.sources["data"][0])) == 51


def test_prepared_and_raw_data_make_one_source_whatever_their_names(file, tmp_path):
    texts = random_texts(90)
    for name, some in {"corpora/x": texts[:30], "corpora/y": texts[30:60], "copy": texts[:30]}.items():
        prepared(file(some), out=tmp_path / name, held_out=0.1)
    raw, found = str(file(texts[60:])), []
    for paths in [(f"{tmp_path}/corpora", raw), (raw, f"{tmp_path}/corpora/[yx]", f"{tmp_path}/copy")]:
        pipeline, phases = load(Data(paths=paths, held_out=0.1))
        assert sorted(text for corpus in pipeline.sources["data"] for text in texts_of(corpus)) == sorted(texts)
        found.append(tokens_of(pipeline, phases))
    np.testing.assert_array_equal(*found)
