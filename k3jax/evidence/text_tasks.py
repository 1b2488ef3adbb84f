"""The tasks in text. K is a key, V a value, and `..` is background."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from k3jax.evidence.draw import Draw, check_range
from k3jax.evidence.puzzle import Excerpt, Piece, Puzzle, Question

Name = tuple[int, ...]
EVENTS_A_QUESTION = 4


def recall(draw: Draw, key_length: int = 1) -> Puzzle:
    """`K3 V9 .. K7 V1 .. ASK K7 V1`. A longer key has a near miss for each of its symbols: all the others agree."""
    check_range("key_length", key_length, 1, 8)
    keys = list(zip(*(draw.keys(draw.facts) for _ in range(key_length)), strict=True))
    table = dict(zip(keys, draw.values(draw.facts), strict=True))
    for key, other in zip(keys, keys[1:] + keys[:1], strict=True):
        for at in range(key_length):
            if (miss := (*key[:at], other[at], *key[at + 1 :])) not in table:
                table[miss] = next(value for value in draw.values(2) if value != table[key])
    questions = [Question(key, table[key], [index]) for index, key in enumerate(keys)]
    return Puzzle([(*key, value) for key, value in table.items()], questions)


def chain(draw: Draw, hops: int = 3) -> Puzzle:
    """`K5 V2 .. K1 K8 .. K8 K5 .. ASK K1 V2`."""
    return link_chains(draw, hops, draw.names, lambda name, value: (*name, value))


def link_chains(
    draw: Draw, hops: int, make_names: Callable[[int], list[Name]], last_link: Callable[[Name, int], Piece]
) -> Puzzle:
    """There is also a decoy of each shorter length, so that no link can be had by elimination."""
    values = draw.values(draw.facts + hops - 1)
    lengths = [hops] * draw.facts + list(range(1, hops))
    names = make_names(sum(lengths))
    pieces: list[Piece] = []
    questions = []
    for length, value in zip(lengths, values, strict=True):
        links = range(len(pieces), len(pieces) + length)
        pieces += [names[link] + names[link + 1] for link in links[:-1]] + [last_link(names[links[-1]], value)]
        questions.append(Question(names[links[0]], value, links))
    return Puzzle(pieces, questions[: draw.facts])


def latest(draw: Draw, writes: int = 4) -> Puzzle:
    """`K3 V9 .. K3 V1 .. ASK K3 V1`. Each key gets the same values, once each, so only their order tells."""
    check_range("writes", writes, 2, len(draw.symbols.values))
    values = draw.values(writes)
    pieces: list[Piece] = []
    places, questions = [], []
    # The last writes are as deep in the window as any other task's evidence.
    for name, last in zip(draw.names(draw.facts), draw.places(draw.facts), strict=True):
        written = draw.rng.permutation(values).tolist()
        pieces += [(*name, value) for value in written]
        places += [*draw.rng.uniform(0, last, writes - 1), last]
        questions.append(Question(name, written[-1], [len(pieces) - 1]))
    return Puzzle(pieces, questions, "latest", places)


def count(draw: Draw, most: int = 4) -> Puzzle:
    """`K3 .. K7 .. K3 .. ASK K3 V2`, where V2 is the numeral 2. A name comes from 2 to `most` times."""
    return tally(draw, most, draw.names(draw.facts + 1), lambda name: name, "count")


def tally(draw: Draw, most: int, names: Sequence[Name], mention: Callable[[Name], Piece], instruction: str) -> Puzzle:
    """The last name is never asked for. It makes up the total, which therefore tells nothing."""
    check_range("most", most, 3, len(draw.symbols.values) - 1)
    pieces: list[Piece] = []
    questions, moments = [], []
    for name, times in zip(names[:-1], draw.rng.integers(2, most + 1, size=draw.facts).tolist(), strict=True):
        questions.append(Question(name, draw.numeral(times), range(len(pieces), len(pieces) + times)))
        pieces += [mention(name) for _ in range(times)]
        # The ends are drawn as for the mean count, so they tell nothing, and mentions are equally likely anywhere.
        last = draw.rng.power(mean := (2 + most) / 2)
        first = last * (1 - draw.rng.power(mean - 1))
        moments += [first, *draw.rng.uniform(first, last, times - 2), last]
    pieces += [mention(names[-1]) for _ in range(draw.facts * most - len(pieces))]
    ranks = np.argsort(np.argsort([*moments, *draw.rng.random(len(pieces) - len(moments))]))
    return Puzzle(pieces, questions, instruction, np.sort(draw.places(len(pieces)))[ranks].tolist(), any_order=True)


def order(draw: Draw) -> Puzzle:
    """`K7 .. K3 .. ASK K3 K7 V1`: the numeral 0 if the first came first, and otherwise 1. No event is asked twice.

    The two are neighbours among many events, or where one of them lies would tell.
    """
    events = draw.names(EVENTS_A_QUESTION * draw.facts)
    starts = np.sort(draw.rng.choice(len(events) - draw.facts, draw.facts, replace=False)) + np.arange(draw.facts)
    questions = [
        Question(events[at + turned] + events[at + 1 - turned], draw.numeral(turned), [at, at + 1], chance=0.5)
        for at, turned in zip(starts.tolist(), draw.rng.integers(2, size=draw.facts).tolist(), strict=True)
    ]
    return Puzzle(events, questions, "order", sorted(draw.places(len(events))))


def parts(draw: Draw, percent: int = 25, overlap: int = 16) -> Puzzle:
    """`K2 cde V4 .. K6 abc V9 .. ASK K6 V4`: the value of the part that continues the one named.

    The parts are cut from the last `percent` of the background, and each repeats the end of the one before.
    """
    check_range("percent", percent, 1, 90)
    number = draw.facts + 2  # nothing follows the last, and the first could be had by elimination
    keys, values = draw.keys(number), draw.values(number)
    stride = len(draw.text) * percent // 100 // (number + 1)
    overlap = min(overlap, stride)
    starts = [len(draw.text) - overlap - stride * (number - part) for part in range(number + 1)]
    seams = [draw.text[start : start + overlap].tobytes() for start in starts]
    repeats = collections.Counter(seams[:-1])
    pieces: list[Piece] = []
    for part in range(number):
        # Where the text repeats itself and so cannot tell, a part names the next.
        next_key = keys[part + 1 : part + 2] if repeats[seams[part + 1]] > 1 else []
        pieces.append((keys[part], Excerpt(starts[part], starts[part + 1] + overlap), *next_key, values[part]))
    questions = [Question([keys[part]], values[part + 1], [part, part + 1]) for part in range(1, number - 1)]
    return Puzzle(pieces, questions, "next")
