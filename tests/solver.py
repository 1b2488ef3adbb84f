"""Answers the questions of an evidence row from its tokens and pixels alone, knowing only the task's rules.

Each rule gives all the answers that the evidence allows if one piece may be missing. It uses elimination where it can.
"""

import functools
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from k3jax.evidence.figures import COLOURS, SHAPES

GRID = (np.arange(24) + 0.5) / 12 - 1
TEMPLATES = np.array([shape(GRID, GRID[:, None]) for shape in SHAPES.values()])
RIGHT, DOWN, LEFT, UP = range(4)


class Mark(NamedTuple):
    kind: str  # K, V, or P for a picture that the solver can read
    number: int
    position: int = 0


def frames_of(picture):
    frames, rows, columns = picture.grid
    pixels = picture.patches.transpose(0, 1, 4, 2, 5, 3).reshape(frames, rows * 14, columns * 14, 3)
    return pixels[:, : picture.size[1], : picture.size[0]]


def read_figure(cell):
    is_figure = cell.max(axis=-1) > 100
    rows, columns = np.nonzero(is_figure)
    box = Image.fromarray(is_figure[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].astype(np.float32))
    shape = np.square(TEMPLATES - np.asarray(box.resize((24, 24), Image.Resampling.BOX))).sum(axis=(1, 2)).argmin()
    colour = np.abs(np.array(list(COLOURS.values())) - cell[is_figure][0]).sum(axis=1).argmin()
    return int(shape * len(COLOURS) + colour)


def read_picture(picture):
    """The numbers of an image's figures, or a clip's direction. Nothing for any other picture."""
    frames = frames_of(picture)
    if frames.max() < 100:
        return []
    if len(frames) == 1:
        return [read_figure(cell) for cell in np.hsplit(frames[0], frames.shape[2] // frames.shape[1])]
    ways = {RIGHT: (1, 2), DOWN: (1, 1), LEFT: (-1, 2), UP: (-1, 1)}
    return [
        way
        for way, (sign, axis) in ways.items()
        if any((np.roll(frames[:-1], sign * step, axis) == frames[1:]).all() for step in range(1, frames.shape[1] // 4))
    ]


class Solver:
    def __init__(self, row, tokenizer, task, facts, symbols):
        self.tokens, self.facts, self.settings = row.tokens, facts, task.difficulty
        self.all_values = set(range(symbols))
        ask = tokenizer.reserved[0]
        (self.quiz,) = np.flatnonzero(row.tokens == ask)
        self.is_symbol = (row.tokens > ask) & (row.tokens < tokenizer.reserved.stop)
        marks = [
            Mark("VK"[(row.tokens[at] - ask) % 2], int(row.tokens[at] - ask - 1) // 2, int(at))
            for at in np.flatnonzero(self.is_symbol)
        ]
        marks += [Mark("P", number, start) for start, picture in row.items for number in read_picture(picture)]
        marks.sort(key=lambda mark: mark.position)
        self.evidence = [mark for mark in marks if mark.position < self.quiz]
        self.questions, prompt = [], ()  # each a prompt, the answer that follows it, and the answer's position
        for mark in marks[len(self.evidence) :]:
            if mark.kind == "V":
                self.questions.append((prompt, mark.number, mark.position))
            prompt = (*prompt, mark.number) if mark.kind == "K" else ()
        self.width = len(self.questions[0][0])
        self.answers = getattr(self, task.kind or task.name)

    def chunks(self, size, marks=None):
        numbers = [mark.number for mark in (self.evidence if marks is None else marks)]
        assert len(numbers) % size == 0
        return [tuple(numbers[at : at + size]) for at in range(0, len(numbers), size)]

    def recall(self, key):
        table = {fact[:-1]: fact[-1] for fact in self.chunks(self.width + 1)}
        near = {value for other, value in table.items() if sum(a != b for a, b in zip(key, other, strict=True)) == 1}
        return {table[key]} if key in table else self.all_values - near

    def picture_recall(self, key):
        table = {(name,): value for value, name in self.chunks(2)}
        return {table[key]} if key in table else self.all_values - set(table.values())

    def motion(self, key):
        table = {(name,): way for way, name in self.chunks(2)}
        return {table[key]} if key in table else {RIGHT, DOWN, LEFT, UP}

    @functools.cached_property
    def links(self):
        """From a name to the next name, or to a value."""
        links, marks = {}, iter(self.evidence)
        for first in marks:
            name = (first.number, *(mark.number for mark in itertools.islice(marks, self.width - 1)))
            if (second := next(marks)).kind == "K":
                links[name] = (second.number, *(mark.number for mark in itertools.islice(marks, self.width - 1)))
            else:
                links[name] = second.number
        return links

    def follow(self, name):
        hops = 0
        while name in self.links:
            name, hops = self.links[name], hops + 1
        return name, hops

    def chain(self, name):
        end, hops = self.follow(name)
        if isinstance(end, int):
            assert hops == self.settings["hops"]
            return {end}
        if not (rest := self.settings["hops"] - hops - 1):
            return self.all_values - set(self.links.values())
        tails = map(self.follow, self.links.keys() - self.links.values())
        return {value for value, length in tails if isinstance(value, int) and length == rest}

    picture_chain = chain

    def written(self, name):
        return [write[-1] for write in self.chunks(self.width + 1) if write[:-1] == name]

    def latest(self, name):
        unwritten = {mark.number for mark in self.evidence if mark.kind == "V"} - set(self.written(name))
        return {self.written(name)[-1], *unwritten}

    def mentions(self, name):
        """Their positions, in a row whose pieces are bare names."""
        starts = self.evidence[:: len(name)]
        return [mark.position for mark, other in zip(starts, self.chunks(len(name)), strict=True) if other == name]

    def ends(self, prompt):
        """The positions of the two events that it asks about, or of its name's first and last mention."""
        if self.answers == self.order:
            return [*self.mentions(prompt[: self.width // 2]), *self.mentions(prompt[self.width // 2 :])]
        positions = self.mentions(prompt) or [0]
        return positions[0], positions[-1]

    def count(self, name):
        mentions = Counter(self.chunks(self.width))
        missing = self.facts * self.settings["most"] - mentions.total()
        return set(range(max(mentions[name], 2), min(mentions[name] + missing, self.settings["most"]) + 1))

    picture_count = count

    def order(self, pair):
        events, first, second = self.chunks(self.width // 2), pair[: self.width // 2], pair[self.width // 2 :]
        return {int(events.index(first) > events.index(second))} if {first, second} <= set(events) else {0, 1}

    def parts(self, key):
        parts, opened = {}, []  # by key: the text, the key that it names, and the value
        for mark in self.evidence:
            opened.append(mark)
            if mark.kind == "V":
                text = self.tokens[opened[0].position + 1 : opened[1].position].tolist()
                parts[opened[0].number] = text, opened[1].number if len(opened) == 3 else None, mark.number
                opened = []

        def successors(part):
            text, named, _ = parts[part]
            if named is not None:
                return {named} & parts.keys()
            overlap = min(self.settings["overlap"], len(text) // 2)
            return {other for other in parts if parts[other][0][:overlap] == text[len(text) - overlap :]}

        if key[0] not in parts:
            heads = parts.keys() - set().union(*map(successors, parts))
            reached = set(heads)
            for _ in parts:
                reached = reached.union(*map(successors, reached))
            # The rest form a ring, if the text's end happens to match a seam.
            return {parts[part][2] for part in heads | (parts.keys() - reached)}
        unused = self.all_values - {value for *_, value in parts.values()}
        return {parts[part][2] for part in successors(key[0])} or unused
