"""Small corpora, files and tokenizers for the tests of data."""

import base64
import json
import struct
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from k3jax.config import PRESETS, Budget, Config, Data, Evidence, Stage
from k3jax.config.timeline import Timeline
from k3jax.corpus.inputs import find_inputs
from k3jax.corpus.parts import Corpus
from k3jax.corpus.preparation import Preparation
from k3jax.corpus.recipe import Recipe, identify
from k3jax.data.layout import BatchLayout
from k3jax.storage import Folder
from k3jax.tokenizers import Bytes
from k3jax.training.fitting import load_data

BYTES = Bytes()


def random_texts(count, seed=0, longest=400):
    rng, letters = np.random.default_rng(seed), list("abcdefghijklmnopqrstuvwxyz    \né中")
    return [f"{n}:" + "".join(rng.choice(letters, rng.integers(1, longest))) for n in range(count)]


def json_lines(texts, field="text"):
    return "".join(
        json.dumps({"id": n, field: text}, ensure_ascii=False) + "\n" for n, text in enumerate(texts)
    ).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json_lines(content))
    return path


def start_preparing(inputs, out, tokenizer=BYTES, cores=1, **settings):
    recipe = Recipe(**settings)
    files = list(identify(find_inputs([str(path) for path in inputs], skip=[str(out)]).files, recipe.format))
    return closing(Preparation(Folder(out), files, recipe, tokenizer, cores))


def prepared(*inputs, out=None, tokenizer=BYTES, **settings):
    out = out or tempfile.mkdtemp(prefix=".", dir=Path(inputs[0]).parent)
    with start_preparing(inputs, out, tokenizer, **settings) as preparation:
        while preparation.work():
            pass
        return Corpus(Folder(out), preparation.result(), tokenizer.end_of_document)


def documents(corpus, shelves=slice(None), end=BYTES.end_of_document):
    """Each as a list of ids, shelf by shelf."""
    found, counts = [], np.array(corpus.manifest.part_tokens)
    for sizes, stops in list(zip(counts.T, counts.cumsum(axis=1).T, strict=True))[shelves]:
        for part in np.flatnonzero(sizes):
            tokens = corpus.tokens(int(part), int(stops[part] - sizes[part]), int(stops[part]))
            found += [document[:-1].tolist() for document in np.split(tokens, np.flatnonzero(tokens == end) + 1)[:-1]]
    return found


def texts_of(corpus, shelves=slice(None)):
    return [bytes(document).decode() for document in documents(corpus, shelves)]


def write_megatron(prefix, sequences_by_document, dtype="<u2", gap=0):
    """As Megatron lays it out. `gap` leaves a hole of so many bytes before the tokens."""
    sequences = [np.array(sequence, dtype) for document in sequences_by_document for sequence in document]
    sizes = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = gap + (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, sequences_by_document)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(sizes), len(bounds))
    write(Path(f"{prefix}.idx"), header + sizes.tobytes() + pointers.tobytes() + bounds.tobytes())
    with open(f"{prefix}.bin", "wb") as file:
        file.seek(gap)
        file.write(b"".join(sequence.tobytes() for sequence in sequences))
    return prefix


def write_ranks(path, pieces=()):
    """A tiktoken file: the bytes, then `pieces`."""
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces])
    return write(path, b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))


def load(data, tokens=9000, share=0.0, seed=0, lengths=(16, 48), batch=480, **last_stage):
    """A pipeline of two stages, and its phases."""
    evidence = Evidence(share=share, facts=3, symbols=5)
    stages = (
        Stage(name="short", seq_len=lengths[0], share=3, evidence=evidence),
        Stage(name="long", seq_len=lengths[1], share=1, evidence=evidence, **last_stage),
    )
    data = data if isinstance(data, Data) else Data(paths=(str(data),), held_out=0.1)
    model, budget = PRESETS["nano"].model, Budget(tokens=tokens, batch_tokens=batch)
    config, pipeline, _ = load_data(
        Config(stages=stages, model=model, preset="nano", budget=budget, seed=seed, data=data)
    )
    return pipeline, Timeline(config).phases


def batches(pipeline, phase, first=1):
    layout = BatchLayout(phase.stage.seq_len, 1, phase.rows, 1)
    return list(pipeline.training_batches(phase, range(phase.steps_before + first, phase.last_step + 1), layout))
