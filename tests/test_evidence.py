"""Recall rows, checked by a solver that reads only the finished row."""

import numpy as np
import pytest

from k3jax.config import Evidence
from k3jax.data.corpus import Documents
from k3jax.data.stream import pack
from k3jax.evidence import recall

EVIDENCE = Evidence(facts=8, symbols=16, answer_weight=0.3)
DOCUMENTS = Documents([bytes(range(1, 100)), bytes(range(100, 250))])


def make_row(build, seed, length=200):
    first = min(length, 100)
    pieces = [(0, 0, first), (1, 0, length - first)][: 1 + (length > 100)]
    return build(pack(DOCUMENTS, pieces, length), EVIDENCE, np.random.default_rng(seed))


def read(row):
    """The facts with their positions, and the positions of the questions."""
    tokens = row.tokens.tolist()
    ask = tokens.index(recall.ASK)
    places = [i for i in range(ask) if tokens[i] in recall.KEYS]
    return {tokens[i]: tokens[i + 1] for i in places}, places, list(range(ask + 1, len(tokens), 2))


@pytest.mark.parametrize("length", [34, 64, 200])
@pytest.mark.parametrize(("build", "asked"), [(recall.training_row, 8), (recall.evaluation_row, 4)])
def test_every_answer_follows_from_exactly_one_fact(build, asked, length):
    for seed in range(50):
        row = make_row(build, seed, length)
        facts, places, questions = read(row)
        assert len(set(row.segment_ids)) == 1
        assert len(places) == len(facts) == len(set(facts.values())) == 8
        assert len(set(row.tokens[questions])) == len(questions) == asked
        assert [facts[key] for key in row.tokens[questions]] == row.targets[questions].tolist()
        if build is recall.evaluation_row:
            assert np.flatnonzero(row.weights).tolist() == questions


def test_answers_get_their_share_and_only_text_that_follows_gets_the_rest():
    for seed in range(50):
        row = make_row(recall.training_row, seed)
        _, _, questions = read(row)
        assert row.weights.sum() == pytest.approx(200, rel=1e-5)
        assert row.weights[questions].sum() == pytest.approx(0.3 * 200)
        text = np.setdiff1d(np.flatnonzero(row.weights), questions)
        assert (row.targets[text] == row.tokens[text + 1]).all()
        assert sorted(row.targets[text]) == [*range(2, 100), *range(101, 167), 256]  # neither document's first


def test_facts_cover_the_window_and_shortcuts_score_no_more_than_the_stated_chance():
    places, hits = [], []
    for seed in range(2000):
        row = make_row(recall.evaluation_row, seed)
        facts, own_places, questions = read(row)
        places += own_places
        unasked = list(facts.values())
        for answer in row.targets[questions]:
            hits.append([unasked[0] == answer, unasked[-1] == answer, min(unasked) == answer])
            unasked.remove(answer)
    np.testing.assert_allclose(np.histogram(places, 10, (0, 190))[0] / len(places), 0.1, atol=0.012)
    np.testing.assert_allclose(np.mean(hits, axis=0), recall.chance(EVIDENCE), atol=0.012)


def test_no_target_crosses_from_one_piece_of_text_to_the_next():
    documents = Documents([b"a" * 90, b"b" * 90])
    row = recall.training_row(pack(documents, [(0, 0, 20), (1, 0, 80)], 100), EVIDENCE, np.random.default_rng(0))
    counted = row.targets[row.weights > 0].tolist()
    assert (counted.count(ord("a")), counted.count(ord("b"))) == (19, 100 - 33 - 20 - 1)
