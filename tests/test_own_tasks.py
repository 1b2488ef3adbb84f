"""Users' own evidence tasks, and the refusal of tasks that cannot work."""

import json
import pickle

import numpy as np
import pytest
from courses import BYTES, course_of, text_row, word_tokenizer
from PIL import Image

from k3jax.config import PRESETS, Task
from k3jax.config.loading import flatten, read_config_file, resolve, unflatten
from k3jax.errors import UserError
from k3jax.evidence import Drawing, Excerpt, Puzzle, Question
from k3jax.evidence.course import Course

OWN_TASK = """
from pathlib import Path
from k3jax.config import Config, Evidence, Stage, Task
from k3jax.evidence import Puzzle, Question

Path(__file__).with_suffix(".ran").touch()

def total(draw, terms=2):
    pieces, questions = [], []
    for key in draw.keys(draw.facts):
        numbers = draw.rng.integers(4, size=terms)
        questions.append(Question([key], draw.numeral(numbers.sum()), needs=range(len(pieces), len(pieces) + terms)))
        pieces += [(key, f" gains {number}.") for number in numbers]
    return Puzzle(pieces, questions, instruction="total")

tasks = (Task(name="mine", kind=total, difficulty={"terms": 2}),)
config = Config(stages=(Stage(name="s", seq_len=999, share=1, evidence=Evidence(facts=5, tasks=tasks)),))
"""


def own_config(folder, source=OWN_TASK, **flags):
    (folder / "mine.py").write_text(source)
    return resolve(read_config_file(str(folder / "mine.py")), PRESETS["nano"], flags)


def test_a_users_function_is_a_task(tmp_path):
    (stage,) = own_config(tmp_path, **{"stages.s.evidence.tasks.mine.difficulty.terms": "3"}).stages
    sample = {stage: Course(stage, BYTES, 0)}[stage].training_sample(text_row(0, 999), 0)
    tokens = sample.row.tokens
    for question in sample.questions:
        mentions = np.flatnonzero(tokens == tokens[question.position])[:-1]
        assert len(mentions) == 3
        assert (
            question.answer == BYTES.reserved[2::2][sum(int(BYTES.decode(tokens[at + 8 : at + 9])) for at in mentions)]
        )


def test_a_run_stores_only_the_name_and_hash_of_a_users_function(tmp_path):
    config = own_config(tmp_path)
    (tmp_path / "mine.ran").unlink()
    for settings in (json.loads(json.dumps(flatten(config))), pickle.loads(pickle.dumps(flatten(config)))):
        stored = unflatten(settings)
        assert stored == config
        with pytest.raises(UserError, match=r"its function, total@\w+, is in the run's config file"):
            Course(stored.stages[0], BYTES, 0)
    assert not (tmp_path / "mine.ran").exists()
    assert own_config(tmp_path, OWN_TASK.replace("[], []", "[],   []  # a remark")) == config
    assert own_config(tmp_path, OWN_TASK.replace("integers(4,", "integers(5,")) != config


def test_a_puzzle_that_is_larger_than_those_tried_is_drawn_again():
    def varying(draw):
        image = Drawing([Image.new("L", (28 * draw.rng.geometric(0.5), 28))], shows="black")
        filler = "x" * (200 if draw.rng.random() < 0.01 else 1)
        return Puzzle([(*draw.keys(3), image, filler)], [Question("?", draw.numeral(0), [0], chance=0.5)])

    course = course_of(Task(name="varying", kind=varying), length=99)
    rows = [course.training_row(text_row(0, 99), number) for number in range(500)]
    assert max(np.prod(row.items[0].picture.grid) for row in rows) == course.patches.row


def test_a_puzzle_may_be_made_of_iterators_and_bare_text():
    def loose(draw):
        key, value = draw.keys(1), draw.values(1)
        pieces = [reversed(value + key), *dict.fromkeys(key, "is").items(), "the file"]
        return Puzzle(iter(pieces), iter([Question("the name", value[0], iter([0]))]), places=iter([0, 0.5, 1]))

    tokenizer = word_tokenizer()
    sample = course_of(Task(name="loose", kind=loose), tokenizer=tokenizer).training_sample(text_row(0), 0)
    (question,) = sample.questions
    assert list(map(len, sample.pieces)) == [2, 2, 2]
    assert sample.row.tokens[question.prompt].tolist() == list(tokenizer.encode("the name"))
    assert sample.row.tokens[question.needs[0]][1] == question.answer


def test_a_drawing_looks_as_a_viewer_shows_it():
    def deep_grey(draw):
        image = Drawing([Image.new("I;16", (28, 28), 100 * 256)], shows="grey")
        return Puzzle([(*draw.keys(2), image)], [Question("?", draw.numeral(0), [0])])

    (item,) = course_of(Task(name="grey", kind=deep_grey)).training_row(text_row(0), 0).items
    assert (item.picture.patches == 100).all()


def test_a_text_without_a_held_out_puzzle_is_named_as_the_cause():
    def stuck(draw):
        return Puzzle([draw.keys(2) if len(draw.text) != 99 else "a"], [Question("?", draw.numeral(0), [0])])

    course = course_of(Task(name="stuck", kind=stuck))
    with pytest.raises(UserError, match="too few different puzzles"):
        _ = course.training_sample(text_row(0, 99), 0), course.evaluation_sample(text_row(0, 99), 0)


def constant(draw):
    return Puzzle([["a"]], [Question(["b"], 7, [0])])


def faulty(draw, fault):
    key, value = draw.keys(1), draw.numeral(0)
    return [
        lambda: None,
        lambda: Puzzle([key], []),
        lambda: Puzzle([key], [Question(key, "yes", [0])]),
        lambda: Puzzle([key], [Question(key, value, [1])]),
        lambda: Puzzle([key], [Question(key, value, [0])], places=[2]),
        lambda: Puzzle([[BYTES.media.pad]], [Question(key, value, [0])]),
        lambda: Puzzle([[Excerpt(0, 9)]], [Question(key, value, [0])]),
        lambda: Puzzle([[Drawing([Image.new("RGB", (9, 9))] * 5, "")]], [Question(key, value, [0])]),
        lambda: 1 / len(draw.text) and constant(draw),
        lambda: Puzzle([[Excerpt(0, 50 * bool(len(draw.text)))]], [Question(key, value, [0])]),
        lambda: Puzzle([key], [Question(key, value, [0], chance="1/2")]),
        lambda: Puzzle([key], [Question(key, value, [0.0])]),
        lambda: Puzzle([[*key, Excerpt(0, len(draw.text) // 2)]], [Question(key, value, [0])]),
    ][fault - 1]()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task(name="chian"), "did you mean chain"),
        (Task(name="chain", difficulty={"hop": 2}), "no setting 'hop'; did you mean hops"),
        (Task(name="order", difficulty={"hops": 2}), "no setting 'hops'; it has none"),
        (Task(name="chain", difficulty={"hops": 10**9}), "needs 1000000006 symbols, and the stage has 19"),
        (Task(name="recall", facts=20), "needs 20 symbols"),
        (Task(name="order", facts=10**9), "facts should be from 1 to 1024"),
        (Task(name="order", facts=400), "400 facts need a window of 7607, not 1500"),
        (Task(name="latest", difficulty={"writes": 1}), "writes should be from 2 to 19"),
        (Task(name="count", difficulty={"most": 2}), "most should be from 3 to 18"),
        (Task(name="motion", difficulty={"frames": 5}), "frames should be from 2 to 4"),
        (Task(name="picture_recall", difficulty={"pixels": 10**6}), "pixels should be from 28 to 224"),
        (Task(name="recall", weight=0), "leaves no task to evaluate"),
        (Task(name="mine", kind=constant), "too few different puzzles"),
        *(
            (Task(name="mine", kind=faulty, difficulty={"fault": fault}), message)
            for fault, message in enumerate(
                ["should return a Puzzle", "needs a question", "should be one token", "there are only 1",
                 "a place from 0 to 1", "260 is no token", "outside a text of 0", "1 to 4 frames",
                 r"test_own_tasks.py, line \d+: ZeroDivisionError", "outside a text of 1 ", "chance should be a number",
                 "in its puzzle: TypeError", "too few different puzzles"],
                start=1,
            )
        ),
    ],
)  # fmt: skip
def test_an_impossible_task_is_refused_at_the_start(task, message):
    with pytest.raises(UserError, match=f"^stages.only.evidence.*{message}") as error:
        course_of(task)
    assert "\n" not in str(error.value)
