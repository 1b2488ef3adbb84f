import collections
import re

import numpy as np
import pytest

from k3jax.config import PRESETS, Budget, Config, Evidence, Stage
from k3jax.config.timeline import Timeline
from k3jax.data import files
from k3jax.data.batch import Batch, join
from k3jax.data.corpus import END_OF_DOCUMENT, Documents, make_corpus
from k3jax.data.files import read_documents
from k3jax.data.layout import BatchLayout
from k3jax.data.pipeline import Pipeline
from k3jax.data.rows import PADDING
from k3jax.data.stream import TokenStream, pack
from k3jax.errors import UserError
from k3jax.evidence import recall


def make_pipeline(texts, tokens, share=0.0, seed=0):
    evidence = Evidence(share=share, facts=3, symbols=5)
    stages = tuple(Stage(name=str(n), seq_len=n, share=weight, evidence=evidence) for n, weight in ((16, 3), (48, 1)))
    config = Config(
        stages=stages, model=PRESETS["nano"].model, budget=Budget(tokens=tokens, batch_tokens=480), seed=seed
    )
    timeline = Timeline(config)
    return Pipeline(config, timeline, make_corpus(texts, 0.1)), timeline.phases


def batches(pipeline, phase, first=1):
    layout = BatchLayout(phase.stage.seq_len, 1, phase.rows, 1)
    return list(pipeline.training_batches(phase, range(phase.steps_before + first, phase.last_step + 1), layout))


@pytest.mark.parametrize("seed", range(12))
def test_every_token_comes_once_an_epoch_across_stage_changes(seed):
    rng = np.random.default_rng(seed)
    documents = Documents([b"x" * n for n in rng.integers(1, [30, 900, 9000][seed % 3], size=rng.integers(1, 12))])
    changes = [0, *np.sort(rng.integers(5 * documents.tokens, size=3)).tolist()]
    stream = TokenStream(documents, [seed], list(zip(changes, [3, 8, 20, 700], strict=True)))
    orders = set()
    for epoch in range(5):
        pieces = stream.read(epoch * documents.tokens, documents.tokens)
        seen = [np.zeros(length, int) for length in documents.lengths]
        for document, start, stop in pieces:
            seen[document][start:stop] += 1
        assert (np.concatenate(seen) == 1).all()
        orders.add(tuple(pieces))
    assert len(orders) > 1 or len(documents.lengths) == 1


def test_reading_in_parts_equals_reading_at_once():
    stream = TokenStream(Documents([b"x" * n for n in (7000, 31, 4000)]), [0], [(0, 4), (3000, 16)])

    def tokens(position, count):
        return [(d, i) for d, start, stop in stream.read(position, count) for i in range(start, stop)]

    assert tokens(0, 24_000) == [token for position in range(0, 24_000, 75) for token in tokens(position, 75)]


@pytest.mark.parametrize("size", [6000, 300_000])
def test_rows_of_a_long_document_are_whole_windows_from_each_stage_s_first(size):
    stages = [(0, 8), (8 * 101, 16), (8 * 101 + 16 * 3, 64)]
    stream = TokenStream(Documents([b"x" * size]), [0], stages)
    for (start, window), rows in zip(stages, [101, 3, 30], strict=True):
        assert all(len(stream.read(start + window * row, window)) == 1 for row in range(rows))
    in_second_epoch = stages[2][0] + 64 * (size // 64)
    assert all(len(stream.read(in_second_epoch + 64 * row, 64)) == 1 for row in range(30))


def test_every_stage_is_scored_on_the_same_text():
    pipeline, phases = make_pipeline([np.random.default_rng(n).bytes(900) for n in range(40)], 9000)
    scored = []
    for phase in phases:
        held_out = list(pipeline.held_out_text(phase.stage, BatchLayout(phase.stage.seq_len, 1, 5, 1)))
        scored.append(np.concatenate([batch.targets[batch.weights > 0] for batch in held_out]))
    assert len(scored[0]) == 3600
    np.testing.assert_array_equal(*scored)


def test_a_huge_document_is_not_cut_when_whole_ones_can_be_held_out():
    for seed in range(20):
        texts = [np.random.default_rng([seed, n]).bytes(100 if n else 3000) for n in range(8)]
        assert make_corpus(texts, 0.1).held_out.lengths.tolist() == [101] * 3


def test_a_document_of_three_and_a_half_windows_delivers_every_token_and_target_once():
    text = bytes(range(1, 56))
    documents = Documents([text])
    stream = TokenStream(documents, [0], [(0, 16)])
    row = join([pack(documents, stream.read(start, min(16, 56 - start)), 16) for start in range(0, 56, 16)])
    assert sorted(row.tokens[row.segment_ids != PADDING]) == [*text, END_OF_DOCUMENT]
    assert sorted(row.targets[row.weights > 0]) == [*text[1:], END_OF_DOCUMENT]


def test_training_sees_each_training_token_once_an_epoch_and_no_held_out_one():
    texts = [bytes([letter]) * (50 + 7 * letter) for letter in range(1, 61)]
    corpus = make_corpus(texts, 0.1)
    pipeline, phases = make_pipeline(texts, tokens=6 * corpus.training.tokens)
    tokens = np.concatenate([batch.tokens.ravel() for phase in phases for batch in batches(pipeline, phase)])
    held_out = collections.Counter()
    for batch in pipeline.held_out_text(phases[0].stage, BatchLayout(16, 1, 7, 1)):
        held_out.update(batch.tokens[batch.segment_ids != PADDING].tolist())
    assert held_out.total() == corpus.held_out.tokens > 0.05 * sum(map(len, texts))
    for epoch in tokens[: 5 * corpus.training.tokens].reshape(5, -1):
        counts = collections.Counter(epoch.tolist()) + held_out
        assert all(counts[text[0]] == len(text) for text in texts)


def test_no_target_comes_from_another_document():
    pipeline, phases = make_pipeline([bytes([letter]) * (1 + letter % 9) for letter in range(1, 200)], tokens=4000)
    for batch in batches(pipeline, phases[1]):
        counted = batch.weights > 0
        assert ((batch.targets == batch.tokens) | (batch.targets == END_OF_DOCUMENT))[counted].all()
        np.testing.assert_array_equal(counted, batch.tokens != END_OF_DOCUMENT)
        tokens, segments = batch.tokens.ravel(), batch.segment_ids.ravel()
        assert ((tokens[1:] == tokens[:-1]) | (tokens[1:] == END_OF_DOCUMENT))[segments[1:] == segments[:-1]].all()


def test_a_longer_run_keeps_the_prefix_and_a_resumed_one_the_rest():
    texts = [np.random.default_rng(n).bytes(900) for n in range(40)]
    (short, short_phases), (long, long_phases) = (make_pipeline(texts, tokens, share=0.3) for tokens in (9000, 20_000))
    expected = batches(short, short_phases[0])
    np.testing.assert_equal(batches(long, long_phases[0])[: len(expected)], expected)
    np.testing.assert_equal(batches(short, short_phases[0], first=6), expected[5:])
    reseeded, _ = make_pipeline(texts, 9000, share=0.3, seed=1)
    assert (batches(reseeded, short_phases[0])[0].tokens != expected[0].tokens).mean() > 0.5


def test_one_file_sorted_by_topic_gives_mixed_batches():
    pipeline, phases = make_pipeline([b"".join(bytes([topic]) * 50_000 for topic in range(10))], tokens=20_000)
    assert all(len(np.unique(batch.tokens)) >= 6 for batch in batches(pipeline, phases[0]))


def test_hosts_share_a_batch_without_changing_it():
    pipeline, phases = make_pipeline([np.random.default_rng(n).bytes(900) for n in range(40)], 9000, share=0.3)
    whole = batches(pipeline, phases[0])[0]
    layouts = [BatchLayout(16, 2, 4, 4, own_groups) for own_groups in [(0, 1), (2, 3)]]
    parts = [next(iter(pipeline.training_batches(phases[0], range(1, 2), layout))) for layout in layouts]
    assert parts[0].tokens.shape == (2, 2, 64)
    joined = Batch(*(np.concatenate(fields, axis=1) for fields in zip(*(part[:4] for part in parts), strict=True)))
    np.testing.assert_array_equal(joined.tokens[joined.segment_ids != PADDING], whole.tokens.ravel())


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 1])
def test_every_stage_has_its_share_of_evidence_rows(share):
    pipeline, phases = make_pipeline([b"some text " * 500], tokens=40_000, share=share)
    for phase in phases:
        asked = sum((batch.tokens == recall.ASK).sum() for batch in batches(pipeline, phase))
        assert abs(asked - share * phase.steps * phase.rows) < 1


def test_the_split_ignores_order_and_duplicates():
    texts = [np.random.default_rng(n).bytes(100) for n in range(30)]
    corpus, shuffled = make_corpus(texts, 0.2), make_corpus([*texts[::-1], b"", *texts[:4]], 0.2)
    assert (shuffled.fingerprint, shuffled.duplicates) == (corpus.fingerprint, 4)
    np.testing.assert_array_equal(shuffled.held_out.read(0, 0, 101), corpus.held_out.read(0, 0, 101))
    assert make_corpus(texts[1:], 0.2).fingerprint != corpus.fingerprint


def test_files_folders_and_globs(tmp_path):
    for name in ("a.txt", "b [1].md", "deep/c.txt", ".git/config", ".hidden"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(read_documents([str(tmp_path)])) == [b"a.txt", b"b [1].md", b"deep/c.txt"]
    assert list(read_documents([str(tmp_path)], skip=[f"{tmp_path}/deep", f"{tmp_path}/a"])) == [b"a.txt", b"b [1].md"]
    assert list(read_documents([f"{tmp_path}/**/*.txt", f"{tmp_path}/b [1].md"])) == [
        b"a.txt",
        b"deep/c.txt",
        b"b [1].md",
    ]


def test_a_windows_file_reads_like_a_clean_one(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\n\r\nx\u2028y".encode())
    assert list(read_documents([str(tmp_path)])) == ["café\n\nx\u2028y".encode()]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_an_error_that_names_the_file(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café au lait".encode(encoding))
    with pytest.raises(UserError, match=re.escape(str(tmp_path / "a.txt")) + ".*save it as UTF-8"):
        list(read_documents([str(tmp_path)]))


def test_too_much_text_is_refused_unread(tmp_path):
    with (tmp_path / "sparse.txt").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="limit is 4 GiB"):
        read_documents([str(tmp_path)])
