"""A row for people to read: a map of the window, and lists whose size does not grow with it."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image
from tabulate import tabulate

from k3jax.data.images import PATCH
from k3jax.data.rows import Item, Row
from k3jax.evidence.draw import Symbols
from k3jax.evidence.scatter import Sample
from k3jax.tokenizers import Tokenizer

COLUMNS, CONTEXT = 80, 24  # characters: of the map, and of the text on each side of a piece
Entry = TypeVar("Entry")


def describe_row(sample: Sample, tokenizer: Tokenizer, lines: int) -> str:
    """A plain row is a sample without a task."""
    row, questions, reader = sample.row, sample.questions, _Reader(sample, tokenizer)
    length, first_needs = len(row.tokens), questions[0].needs if questions else ()
    documents = np.flatnonzero(np.diff(row.segment_ids, prepend=0) > 0).tolist()

    def where(position: int) -> list[str]:
        return [f"{position:,}", f"{position / length:.1%}"]

    listed = {*first_needs[:lines], *_some(sample.pieces, lines - len(first_needs))}
    evidence = [
        [*where(piece.start), "*" * (piece in first_needs), reader.in_context(piece)]
        for piece in sorted(listed, key=lambda piece: piece.start)
    ]
    asked = [
        [
            *where(question.position),
            reader.spell(question.prompt),
            reader.spell(range(question.position + 1, question.position + 2)),
            f"{question.chance:.1%}",
            " ".join(f"{start:,}" for start in sorted(piece.start for piece in question.needs)),
        ]
        for question in questions[:lines]
    ]
    pictures = [[*where(max(item.start, 0)), reader.label(item)] for item in _some(row.items, lines)]
    texts = [[*where(start), reader.spell(range(start, start + 3 * CONTEXT))] for start in _some(documents, lines)]
    tracks = {
        "evidence": _counts((piece.start for piece in sample.pieces), length),
        "marked *": _counts((piece.start for piece in first_needs), length),
        "pictures": _counts((max(item.start, 0) for item in row.items), length),
        "questions": _counts((question.position for question in questions), length),
        "documents": "" if questions else _counts(documents, length),
    }
    columns = min(COLUMNS, length)
    ruler = "".join(f"{length * quarter // 4:,}".ljust(columns // 4) for quarter in range(4))
    sections = [
        f"{length:,} tokens, {f'with the task {sample.task}' if questions else 'without a task'}",
        "\n".join(
            [f"{'':13}{ruler.rstrip()}", *(f"{name:12}|{track}|" for name, track in tracks.items() if track.strip("."))]
        ),
        _table("Evidence", len(sample.pieces), evidence, ["", "in its text; * marks what the first question needs"]),
        _table("Questions", len(questions), asked, ["prompt", "answer", "chance", "needs the evidence at"]),
        _table("Pictures", len(row.items), pictures, [""]),
        "" if questions else _table("Documents", len(documents), texts, ["starts with"]),
    ]
    return "\n\n".join(filter(None, sections))


def save_pictures(row: Row, folder: Path) -> None:
    """As the model gets them, with a clip's frames from left to right."""
    folder.mkdir(parents=True, exist_ok=True)
    for start, picture in row.items:
        pixels = picture.patches.transpose(1, 4, 0, 2, 5, 3).reshape(picture.grid[1] * PATCH, -1, 3)
        Image.fromarray(pixels).save(folder / f"{max(start, 0):07}.png")


class _Reader:
    def __init__(self, sample: Sample, tokenizer: Tokenizer) -> None:
        self._sample, self._tokenizer, symbols = sample, tokenizer, Symbols.of(tokenizer)
        self._pictures = {item.start: item for item in sample.row.items}
        self._names = {symbols.ask: "ASK", tokenizer.end_of_document: "END"} | dict.fromkeys(tokenizer.media, "")
        self._names |= {symbol: symbols.name(symbol) for symbol in (*symbols.keys, *symbols.values)}

    def label(self, item: Item) -> str:
        frames, size = item.picture.grid[0], "x".join(map(str, item.picture.size))
        about = self._sample.drawings.get(item.start, f"{item.picture.tokens:,} tokens")
        return _printable(f"<{'image' if frames == 1 else f'clip of {frames} frames'} {size}: {about}>")

    def spell(self, span: range) -> str:
        """Symbols by name, pictures by their labels, and text in quotes, without its middle if it is long."""
        words, tokens, media = [], self._sample.row.tokens[span.start : span.stop].tolist(), self._tokenizer.media
        for is_named, group in itertools.groupby(enumerate(tokens, span.start), lambda at: at[1] in self._names):
            run = dict(group)
            if is_named:
                words += [
                    self.label(self._pictures[at]) if at in self._pictures else self._names[run[at]] for at in run
                ]
            elif tokens[max(run) + 1 - span.start :][:1] != [media.content]:  # or it is a picture's caption
                text = self._text(run.values())
                words.append(f'"{text}"' if len(text) < 4 * CONTEXT else f'"{text[:CONTEXT]} ... {text[-CONTEXT:]}"')
        return " ".join(filter(None, words))

    def in_context(self, piece: range) -> str:
        """With the text on each side, as far as any other piece."""
        tokens, is_text = self._sample.row.tokens, lambda token: token not in self._names
        before = [*itertools.takewhile(is_text, tokens[: piece.start][::-1][:CONTEXT])]
        after = itertools.takewhile(is_text, tokens[piece.stop :][:CONTEXT])
        return f"{self._text(before[::-1])[-CONTEXT:]:>{CONTEXT}} [[{self.spell(piece)}]] {self._text(after)[:CONTEXT]}"

    def _text(self, tokens: Iterable[int]) -> str:
        return _printable(self._tokenizer.decode(tokens))


def _printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _some(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Evenly spread."""
    count = min(count, len(entries))
    return [entries[index * len(entries) // count] for index in range(count)]


def _counts(positions: Iterable[int], length: int) -> str:
    """A character for each part of the window: how many lie there."""
    counts = np.histogram(list(positions), min(COLUMNS, length), (0, length))[0].tolist()
    return "".join(".123456789#"[min(count, 10)] for count in counts)


def _table(title: str, total: int, rows: list[list[str]], headers: list[str]) -> str:
    if not rows:
        return ""
    options = {"disable_numparse": True, "preserve_whitespace": True, "colalign": ("right", "right")}
    return f"{title}: {len(rows):,} of {total:,}\n{tabulate(rows, ['position', 'depth', *headers], 'plain', **options)}"
