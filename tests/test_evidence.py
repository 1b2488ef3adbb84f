"""Evidence rows, checked by a solver that reads only the finished row."""

import collections
import functools

import numpy as np
import pytest
from courses import BYTES, FACTS, LENGTH, SOURCE, SYMBOLS, TEXT, course_of, row_of, text_row, word_tokenizer
from PIL import Image
from solver import Solver, frames_of, read_figure

from curricula import K3_STAGES
from k3jax.config import PatchBudget, Task
from k3jax.data.images import make_picture, spell
from k3jax.data.rows import PADDING
from k3jax.evidence.course import Course
from k3jax.evidence.figures import paint
from k3jax.evidence.setter import BUILT_IN

TASKS = {
    task.name: task
    for task in (
        Task(name="recall"),
        Task(name="near_miss", kind="recall", difficulty={"key_length": 3}),
        Task(name="chain", difficulty={"hops": 2}),
        Task(name="long_chain", kind="chain", difficulty={"hops": 4}),  # with names of two keys
        Task(name="latest", difficulty={"writes": 5}),
        Task(name="count", difficulty={"most": 5}),
        Task(name="order"),
        Task(name="parts", difficulty={"percent": 30, "overlap": 6}),
        Task(name="picture_recall", difficulty={"pixels": 30}),
        Task(name="picture_chain", difficulty={"hops": 2, "pixels": 28}),
        Task(name="picture_count", difficulty={"most": 5, "pixels": 28}),
        Task(name="motion", difficulty={"frames": 3}),
    )
}
each_task = pytest.mark.parametrize("name", TASKS)


def illustrated_row(number, length=LENGTH):
    """Dark pictures of up to 400 tokens, close together, so that the row's edges often cut one."""
    rng, runs, items = np.random.default_rng(number), [], []
    while sum(map(len, runs)) < 2 * length:
        picture = dark_picture(int(rng.integers(1, 21)))
        tokens, first = spell(picture, BYTES)
        runs.append(TEXT[(at := rng.integers(9999)) : at + rng.integers(200)])
        items.append((sum(map(len, runs)) + first, picture))
        runs.append(tokens)
    return row_of([np.concatenate(runs)], length, int(rng.integers(length)), items)


@functools.cache
def dark_picture(side):
    return make_picture([Image.new("RGB", (28 * side, 28 * side), (side, 0, 0))])


@functools.cache
def samples_of(name, count=250):
    course = course_of(TASKS[name])
    return [course.evaluation_sample(text_row(number), number) for number in range(count)]


def solve(row, name, tokenizer=BYTES):
    return Solver(row, tokenizer, TASKS[name], FACTS, SYMBOLS)


def assert_answers_follow(sample, solver):
    assert [(prompt, {answer}) for prompt, answer, _ in solver.questions] == [
        (prompt, solver.answers(prompt)) for prompt, *_ in solver.questions
    ]
    positions = [position - 1 for *_, position in solver.questions]
    assert [question.position for question in sample.questions] == positions
    assert [question.answer for question in sample.questions] == sample.row.targets[positions].tolist()
    assert sample.row.weights[positions].all()


def test_the_stage_files_and_these_tests_have_every_task():
    for tasks in (TASKS.values(), *(stage.evidence.tasks for stage in K3_STAGES)):
        assert {task.kind or task.name for task in tasks} == BUILT_IN.keys()


@each_task
def test_every_answer_follows_from_the_row(name):
    course = course_of(TASKS[name])
    for number, evaluation in enumerate(samples_of(name)[:25]):
        training = course.training_sample(text_row(number), number)
        for sample, questions in ((training, 7), (evaluation, 4)):
            assert_answers_follow(sample, solve(sample.row, name))
            assert len(sample.questions) == questions
            assert set(sample.row.segment_ids) == {1}
        assert np.flatnonzero(evaluation.row.weights).tolist() == [asked.position for asked in evaluation.questions]


@pytest.mark.parametrize("stage", [K3_STAGES[0], K3_STAGES[-1]], ids=lambda stage: stage.name)
def test_the_stage_files_rows_can_be_solved(stage):
    course, text = Course(stage, BYTES, 0), text_row(0, stage.seq_len)
    assert course.patches == PatchBudget(row=256, item=32, frames=4)
    for number, task in enumerate(stage.evidence.tasks):
        sample = course.evaluation_sample(text, number)
        assert (sample.task, len(sample.row.tokens)) == (task.name, stage.seq_len)
        assert_answers_follow(sample, Solver(sample.row, BYTES, task, task.facts or stage.evidence.facts, 61))


@each_task
def test_an_answer_is_undetermined_without_any_piece_that_it_needs(name):
    removed = 0
    for sample in samples_of(name)[:10]:
        for index, question in enumerate(sample.questions):
            for piece in question.needs:
                tokens = sample.row.tokens.copy()
                tokens[piece] = ord(" ")
                items = tuple(item for item in sample.row.items if item.start not in piece)
                solver = solve(sample.row._replace(tokens=tokens, items=items), name)
                prompt, answer, _ = solver.questions[index]
                if "count" in name and answer == 2:  # no name comes just once, so the loss gives itself away
                    assert len(solver.mentions(prompt)) == 1
                    continue
                assert solver.answers(prompt) > {answer}
                removed += 1
    assert removed >= 30


@each_task
def test_evidence_covers_every_tenth_of_the_window(name):
    course = course_of(TASKS[name], length=40_000, facts=20, symbols=61)
    length, tenths = 40_000, np.zeros(10)
    for number in range(60):
        sample = course.training_sample(text_row(number, length), number)
        found = [mark.position for mark in Solver(sample.row, BYTES, TASKS[name], 20, 61).evidence]
        assert np.histogram(found, 10, (0, length))[0].all()
        for question in sample.questions:
            assert question.depth == min((piece.start for piece in question.needs), default=0) / length
            tenths += np.histogram([(piece.start + piece.stop) / 2 for piece in question.needs], 10, (0, length))[0]
    np.testing.assert_allclose(tenths / tenths.sum(), 0.1, atol=0.02)  # of the pieces that are needed


@pytest.mark.parametrize("task", K3_STAGES[0].evidence.tasks, ids=lambda task: task.name)
def test_the_stage_files_rows_have_evidence_in_every_tenth_of_their_text(task):
    course = course_of(task, length=8192, facts=32, symbols=61)
    for number in range(8):
        sample = course.training_sample(text_row(number, 8192), number)
        starts = [*(piece.start for piece in sample.pieces), sample.row.tokens.tolist().index(BYTES.reserved[0])]
        *text_before, text = starts - np.cumsum([0, *map(len, sample.pieces)])
        assert np.histogram(text_before, 10, (0, text))[0].all()


@pytest.mark.parametrize(("name", "answers"), [("order", 2), ("count", 3), ("picture_count", 3)])
def test_where_a_name_comes_first_and_last_tells_nothing(name, answers):
    """Each guess is a table from a fifth of the window to an answer, made from half of the rows for the others."""
    (task,) = (task for task in K3_STAGES[0].evidence.tasks if task.name == name)
    course, facts = course_of(task, length=8192, facts=32, symbols=61), task.facts or 32
    fifths, truths = [], []
    for number in range(1280 // facts):
        solver = Solver(course.training_row(text_row(number, 8192), number), BYTES, task, facts, 61)
        for prompt, answer, _ in solver.questions:
            first, last = solver.ends(prompt)
            fifths.append(np.array([first, last, abs(last - first)]) * 5 // 8192)
            truths.append(answer)
    for clues in np.transpose(fifths):
        table = np.zeros((6, 5))
        np.add.at(table, (clues[:640], truths[:640]), 1)
        assert np.mean(table.argmax(axis=1)[clues[640:]] == truths[640:]) == pytest.approx(1 / answers, abs=0.06)


def shortcuts(name, solver, prompt, given):
    """Guesses by position, frequency and recency. Where a task's answers all differ, they skip those already given."""
    repeats = name in ("latest", "count", "order", "picture_count", "motion")
    marks = [mark for mark in solver.evidence if mark.kind != "K" and (repeats or mark.number not in given)]
    values = [mark.number for mark in marks] or [0]
    by_frequency = [value for value, _ in collections.Counter(values).most_common()]
    guesses = {"first": values[0], "middle": values[len(values) // 2], "last": values[-1], "lowest": min(values)}
    guesses |= {"commonest": by_frequency[0], "rarest": by_frequency[-1]}
    if repeats:
        guesses |= {"the answer before": given[-1] if given else 0, "zero": 0, "one": 1, "two": 2}
    if "chain" in name or name == "parts":
        mention = next(m.position for m in solver.evidence if (m.kind, m.number) == ("K", prompt[0]))
        nearest = sorted(marks, key=lambda mark: abs(mark.position - mention))
        guesses |= {"nearest to the key": nearest[0].number, "next nearest": nearest[1].number}
    if name == "latest":
        written = solver.written(prompt)
        guesses |= {"the key's first": written[0], "the key's commonest": max(sorted(written), key=written.count)}
    if name == "order":
        first, second = (2 * at > solver.quiz for at in solver.ends(prompt))
        guesses |= {"the lower key": int(prompt[0] > prompt[2]), "the first's half": first, "the other's": not second}
    if "count" in name:
        first, last = np.divide(solver.ends(prompt), solver.quiz)
        clues = {"the first mention": 1 - first, "the last mention": last, "their distance": last - first}
        guesses |= {clue: 2 + np.searchsorted([2 / 3, 3 / 4], value) for clue, value in clues.items()}
    return guesses


@each_task
def test_shortcuts_score_no_more_than_the_stated_chance(name):
    hits, chances = collections.defaultdict(list), []
    for sample in samples_of(name):
        solver, given = solve(sample.row, name), []
        chances += [question.chance for question in sample.questions]
        for prompt, answer, _ in solver.questions:
            for shortcut, guess in shortcuts(name, solver, prompt, given).items():
                hits[shortcut].append(guess == answer)
            given.append(answer)
    chance = np.mean(chances)
    margin = 3.5 * np.sqrt(chance * (1 - chance) / len(chances))
    assert chance <= 0.55
    assert {shortcut: np.mean(hit) for shortcut, hit in hits.items() if np.mean(hit) > chance + margin} == {}
    if name in ("recall", "picture_recall", "order"):  # nothing else in these rows draws a guess away
        assert all(np.mean(hit) > chance - margin for shortcut, hit in hits.items() if shortcut != "two")


@pytest.mark.parametrize("name", ["recall", "chain", "latest", "picture_recall", "picture_chain", "motion"])
def test_chance_is_the_score_of_the_best_strategy_that_ignores_the_question(name):
    for sample in samples_of(name)[:20]:
        solver = solve(sample.row, name)
        keys = {(mark.number,) for mark in solver.evidence if mark.kind == "K"}
        if "chain" in name:
            keys = {key for key in keys if solver.follow(key)[1] == 2}
        to_come = [answer for key in keys for answer in solver.answers(key)]
        for question, (_, answer, _) in zip(sample.questions, solver.questions, strict=True):
            assert question.chance == pytest.approx(max(map(to_come.count, to_come)) / len(to_come))
            to_come.remove(answer)


def test_every_key_has_a_near_miss_in_each_of_its_symbols():
    for sample in samples_of("near_miss")[:20]:
        solver = solve(sample.row, "near_miss")
        for key, answer, _ in solver.questions:
            differences = {tuple(np.not_equal(fact[:-1], key)): fact[-1] for fact in solver.chunks(4)}
            assert all(differences[tuple(at)] != answer for at in np.eye(3, dtype=bool))


@pytest.mark.parametrize("name", ["picture_recall", "picture_chain", "picture_count", "motion"])
def test_only_pixels_tell_the_answers_of_picture_tasks(name):
    for sample in samples_of(name)[:20]:
        solver = solve(sample.row, name)
        assert "V" not in {mark.kind for mark in solver.evidence}
        assert name != "picture_count" or {mark.kind for mark in solver.evidence} == {"P"}
        assert len({(item.picture.size, item.picture.grid) for item in sample.row.items}) == 1


def test_no_single_frame_tells_which_way_a_figure_moves():
    spots = collections.defaultdict(list)
    for sample in samples_of("motion", 500):
        for start, picture in sample.row.items:
            spots[sample.drawings[start]].append(frames_of(picture).max(axis=-1) > 100)
    assert len(spots) == 4
    for masks in spots.values():
        covered = np.mean(masks, axis=0)  # of each frame's pixels
        np.testing.assert_allclose(covered, covered.mean(), atol=0.09)


@pytest.mark.parametrize("pixels", [28, 56])
def test_every_figure_can_be_told_from_the_others(pixels):
    rng = np.random.default_rng(0)
    assert all(read_figure(paint(number, pixels, rng)) == number for number in range(61) for _ in range(10))


@pytest.mark.parametrize(
    ("name", "facts", "symbols"),
    [("recall", 2, 5), ("chain", 1, 4), ("latest", 1, 5), ("count", 2, 6), ("order", 1, 4), ("picture_recall", 2, 5),
     ("picture_chain", 1, 4), ("picture_count", 2, 6), ("motion", 2, 5), ("near_miss", 1, 4), ("parts", 1, 4)],
)  # fmt: skip
def test_held_out_puzzles_never_occur_in_training(name, facts, symbols):
    """There are so few that luck cannot keep them apart: a second training run meets those of the first."""
    text = text_row(0, 200)

    def puzzles(make_row, **settings):
        course = course_of(TASKS[name], length=200, facts=facts, symbols=symbols, **settings)
        for number in range(150):
            sample = make_row(course, text, number)
            marks = Solver(sample.row, BYTES, TASKS[name], facts, symbols).evidence
            pieces = [tuple(mark[:2] for mark in marks if mark.position in piece) for piece in sample.pieces]
            if name == "parts":
                pieces = [sample.row.tokens[piece].tobytes() for piece in sample.pieces]
            yield tuple(pieces if name in ("latest", "order") else sorted(pieces))

    trained = set(puzzles(Course.training_sample))
    assert len(trained & set(puzzles(Course.training_sample, seed=1))) >= 10
    assert not trained & set(puzzles(Course.evaluation_sample, seed=2, stage="other"))


def test_answers_get_their_share_and_only_text_that_follows_gets_the_rest():
    course, text = course_of(TASKS["recall"], length=200), row_of([range(1, 101), range(101, 201)], 200)
    for number in range(50):
        row, questions = (sample := course.training_sample(text, number)).row, sample.questions
        answers = [question.position for question in questions]
        assert row.weights.sum() == pytest.approx(200, rel=1e-5)
        assert row.weights[answers].sum() == pytest.approx(0.3 * 200)
        others = np.setdiff1d(np.flatnonzero(row.weights), answers)
        assert (row.targets[others] == row.tokens[others + 1]).all()
        assert row.targets[others].tolist() == [*range(2, 101), *range(102, 172)]  # neither document's first


def test_among_pictures_a_row_counts_as_much_as_a_plain_one():
    course = course_of(TASKS["recall"])
    for number in range(10):
        text = illustrated_row(number)
        assert course.training_row(text, number).weights.sum() == pytest.approx(text.weights.sum(), abs=1.01)


def test_text_that_moves_away_from_its_pictures_is_not_trained_on():
    course = course_of(TASKS["parts"])
    for number in range(10):
        sample = course.training_sample(illustrated_row(number), number)
        assert not any(sample.row.weights[piece[:-1]].any() for piece in sample.pieces)


def test_the_parts_of_a_document_are_moved_and_still_trained_on():
    course, text = course_of(TASKS["parts"], length=250), row_of([range(250)], 250)
    for number in range(20):
        sample = course.training_sample(text, number)
        tokens, counted = sample.row.tokens[: sample.pieces[-1].stop], sample.row.weights > 0
        for piece in sample.pieces:
            assert counted[piece].tolist() == [False, *[True] * (len(piece) - 3), False, counted[piece[-1]]]
            assert np.count_nonzero(tokens == sample.row.tokens[piece[7]]) == 1  # past the overlap
        assert len(set(range(250)) - set(sample.row.tokens)) <= 9 * 2 + 8 * 6 + 19  # labels, overlaps and questions


@pytest.mark.parametrize("text", [b" " * 9, b"abc", bytes(range(70))])
def test_parts_can_be_ordered_in_text_that_repeats_itself(text):
    course = course_of(TASKS["parts"])
    for number in range(10):
        sample = course.training_sample(text_row(number, text=np.frombuffer(text, np.uint8)), number)
        assert_answers_follow(sample, solve(sample.row, "parts"))


@pytest.mark.parametrize("name", ["chain", "parts", "picture_chain", "motion"])
def test_the_backgrounds_pictures_stay_whole_and_in_place(name):
    course, cuts = course_of(TASKS[name]), collections.Counter()
    for number in range(120):
        text = illustrated_row(number)
        row = (sample := course.training_sample(text, number)).row
        assert_answers_follow(sample, solve(row, name))
        unclaimed = np.isin(row.tokens, BYTES.media)
        for start, picture in row.items:
            tokens, first = spell(picture, BYTES)
            positions = np.arange(len(tokens)) + start - first
            seen = (positions >= 0) & (positions < LENGTH)
            assert (row.tokens[positions[seen]] == tokens[seen]).all()
            unclaimed[positions[seen]] = False
            cuts.update(left=int(not seen[0]), right=int(not seen[-1]))
        # Of a picture that has no placeholder in the row.
        assert not unclaimed[1:-16].any()
        assert BYTES.media.pad not in (*row.tokens[unclaimed], *row.targets[row.weights > 0])
        own = [item.picture for item in row.items if item.start not in sample.drawings]
        assert all(picture is item.picture for picture, item in zip(own, text.items, strict=False))
        added = [np.prod(item.picture.grid) for item in row.items if item.start in sample.drawings]
        assert (sum(added), max(added, default=0)) == (course.patches.row, course.patches.item)
        assert set(row.segment_ids) == {1}
    assert min(cuts.values()) > 20


def test_nothing_is_put_into_a_caption_that_an_edge_cuts():
    tokens, first = spell(picture := dark_picture(1), BYTES)
    course, document = course_of(TASKS["recall"], length=64), np.concatenate([tokens, TEXT[:18], tokens, TEXT[:99]])
    text = row_of([document], 64, start=2, items=[(first, picture), (first + len(tokens) + 18, picture)])
    for number in range(30):
        row = course.training_row(text, number)
        assert (row.tokens[:13] == tokens[2:]).all()
        assert row.tokens[-4:].tolist() == tokens[:4].tolist()


@pytest.mark.parametrize("name", ["recall", "parts"])
def test_padding_takes_the_place_of_a_picture_that_fills_the_row(name):
    tokens, first = spell(picture := dark_picture(20), BYTES)
    sample = course_of(TASKS[name], length=200).training_sample(row_of([tokens], 200, 50, [(first, picture)]), 0)
    row, end = sample.row, sample.questions[-1].position + 2
    assert_answers_follow(sample, solve(row, name))
    assert (row.items, set(row.segment_ids[:end]), set(row.segment_ids[end:])) == ((), {1}, {PADDING})
    assert np.count_nonzero(row.weights) == FACTS


@each_task
def test_another_tokenizer_serves_as_well(name):
    tokenizer = word_tokenizer()
    course, text = course_of(TASKS[name], tokenizer=tokenizer), tokenizer.encode(SOURCE)
    for number in range(3):
        sample = course.training_sample(text_row(number, text=text), number)
        assert_answers_follow(sample, solve(sample.row, name, tokenizer))
        assert 70_000 < sample.row.tokens.max() < tokenizer.vocab_size


def test_rows_depend_on_the_seed_the_stage_and_the_number_alone():
    def row(number=5, **settings):
        made = course_of(TASKS["motion"], TASKS["picture_chain"], **settings).training_row(text_row(0), number)
        return made.tokens.tobytes(), [picture.patches.tobytes() for _, picture in made.items]

    assert row() == row()
    assert row() not in (row(number=6), row(seed=1), row(stage="other"))


def test_tasks_are_mixed_by_weight_and_evaluated_in_turn():
    tasks = Task(name="recall", weight=3), Task(name="order", weight=0), Task(name="motion", facts=2)
    course = course_of(*tasks)
    assert np.mean([course.training_task(number) == "recall" for number in range(4000)]) == pytest.approx(
        0.75, abs=0.03
    )
    assert (course.tasks, course.picture_tasks) == (("recall", "motion"), ("motion",))
    assert [course.evaluation_rows(questions) for questions in (1, 8, 9)] == [1 + 2 * 1, 1 + 2 * 4, 2 + 2 * 5]
    for task in course.tasks:
        samples = [course.evaluation_sample(text_row(0), number) for number in course.evaluation_numbers(task, 16)]
        assert [sample.task for sample in samples for _ in sample.questions] == [task] * 8
    assert len(course.evaluation_sample(text_row(0, 9 * LENGTH), 0).row.tokens) == 9 * LENGTH
    without = course_of(*tasks, pictures=False)
    assert (without.tasks, without.patches) == (("recall",), PatchBudget())
