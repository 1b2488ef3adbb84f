"""From files to a corpus, which is compared with the texts that went in."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore as ts
from corpora import (
    BYTES,
    documents,
    json_lines,
    load,
    prepared,
    random_texts,
    start_preparing,
    texts_of,
    write,
    write_megatron,
    write_ranks,
)
from running import wait_until

from k3jax.config import Data
from k3jax.corpus.arrays import Table, write_table
from k3jax.corpus.formats.parquet import ParquetReader
from k3jax.corpus.formats.reader import zstd
from k3jax.corpus.inputs import find_inputs
from k3jax.corpus.manifest import Dropped
from k3jax.corpus.recipe import Piece, Recipe
from k3jax.data.lines import Line
from k3jax.errors import UserError
from k3jax.prepare import prepare
from k3jax.storage import Folder
from k3jax.tokenizers import load_tokenizer

TEXTS = [*random_texts(120), "one\u2028line\x85and\x0cno more\0"]
CLEAN = json_lines(TEXTS)
HALVES = CLEAN[:9001], CLEAN[9001:]


def parquet(texts, kind=None, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(texts)), "text": pa.array(texts, kind)}), sink, **options)
    return sink.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(write(tmp_path_factory.mktemp("clean") / "a.jsonl", CLEAN))


def assert_same(corpus, clean):
    assert texts_of(corpus) == texts_of(clean)
    assert corpus.manifest.fingerprint == clean.manifest.fingerprint


def test_a_corpus_holds_each_text_once_shuffled_in_plain_zarr(clean):
    assert sorted(texts_of(clean)) == sorted(TEXTS) != texts_of(clean)
    (path,) = clean.folder.local.glob("parts/*/000000/tokens")
    stored = ts.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result().read().result()
    assert stored.tolist() == [token for text in texts_of(clean) for token in [*text.encode(), 256]]
    assert sorted(path.name for path in clean.folder.local.iterdir()) == ["k3jax_corpus.json", "parts"]


SAVED = {
    "windows.jsonl": codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n"),
    "blank lines.jsonl": b"\n \r\n" + CLEAN.replace(b"\n", b"\n\n").rstrip(),
    "joined with marks.ndjson": b"".join(codecs.BOM_UTF8 + line for line in CLEAN.splitlines(keepends=True)),
    "Données été.JSONL": "".join(json.dumps({"score": np.nan, "text": text}) + "\n" for text in TEXTS[::-1]).encode(),
    "members.jsonl.GZ": b"".join(map(gzip.compress, HALVES)),
    "frames.jsonl.zst": b"".join(map(zstd.compress, HALVES)),
    "c4.json.gz": gzip.compress(CLEAN),
    "megatron.json": CLEAN,
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "string.parquet": parquet(TEXTS, pa.string(), row_group_size=17),
    "large.PARQUET": parquet(TEXTS, pa.large_string()),
    "view.parquet": parquet(TEXTS, pa.string_view()),
    "binary.parquet": parquet([text.encode() for text in TEXTS]),
    "dictionary.parquet": parquet(TEXTS, pa.dictionary(pa.int32(), pa.string())),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_corpus(clean, tmp_path, name):
    assert_same(prepared(write(tmp_path / name, SAVED[name])), clean)
    assert_same(prepared(tmp_path / name, run_bytes=9000), clean)


def test_a_tree_of_text_files_gives_it_too(clean, tmp_path):
    for number, text in enumerate(TEXTS):
        content = codecs.BOM_UTF8 * (number % 2) + text.replace("\n", "\r\n").encode()
        write(
            tmp_path / f"t/{number % 3}/é {number}.txt{'.gz' * (number % 5 == 0)}",
            gzip.compress(content) if number % 5 == 0 else content,
        )
    write(tmp_path / "t" / os.fsdecode(b"caf\xe9.png"), np.random.default_rng(0).bytes(5000))
    write(tmp_path / "t/__init__.py", b"")
    (tmp_path / "t/loop").symlink_to(tmp_path / "t")
    corpus = prepared(tmp_path / "t", out=tmp_path / "t/out")
    assert_same(corpus, clean)
    assert corpus.manifest.totals.dropped.counts == {"binary": 1, "empty": 1}


def test_a_json_file_is_a_record_or_a_source_file(tmp_path):
    sources = ['{\n  "label": {\n"text": "x"}\n}\n', '{"options": {"type": "text"}}\n', '[{"type": "text"}]']
    for number, text in enumerate([*sources, json.dumps({"text": "é"}, indent=2), '{"text": ["One.", "Two."]}']):
        write(tmp_path / f"t/{number}.json", text.encode())
    assert sorted(texts_of(prepared(tmp_path / "t"))) == sorted([*sources, "é", "One.\n\nTwo."])


def test_files_folders_and_globs(tmp_path):
    for name in ("a.txt", "b [1].md", "deep/c.txt", ".git/config", ".hidden"):
        write(tmp_path / "t" / name, b"text")
    tmp_path = write_megatron(tmp_path / "t", [[[1]]])  # beside the folder, and no part of it

    def found(*patterns, skip=()):
        files = find_inputs([f"{tmp_path}{pattern}" for pattern in patterns], skip).files
        return [os.path.relpath(file.path, tmp_path) for file in files]

    assert found("") == found("/**/*.txt", "/b [1].md", "/deep/../a.txt") == ["a.txt", "b [1].md", "deep/c.txt"]
    assert found("", skip=[f"{tmp_path}/deep", f"{tmp_path}/a"]) == ["a.txt", "b [1].md"]


@pytest.mark.parametrize(("run_bytes", "fan_bits", "cores"), [(10**6, 6, 3), (5000, 6, 1), (5000, 1, 1), (3000, 2, 2)])
def test_duplicates_and_junk_are_dropped_and_counted_however_the_work_is_cut(
    clean, tmp_path, run_bytes, fan_bits, cores
):
    junk = [None, None, "", " \n", "ELF\0\0\1", "\ufffd\x01" * 50]
    write(tmp_path / "t/a.jsonl", [*TEXTS[:80], *junk, *TEXTS[:9]])
    write(tmp_path / "t/b.parquet", parquet([*TEXTS[50:], None, *[TEXTS[0]] * 20], row_group_size=10))
    corpus = prepared(tmp_path / "t", run_bytes=run_bytes, fan_bits=fan_bits, cores=cores)
    assert_same(corpus, clean)
    dropped = corpus.manifest.totals.dropped
    assert dropped.counts == {"duplicate": 59, "null": 3, "empty": 2, "binary": 2}
    assert dropped.examples["null"] == [
        f"{tmp_path}/t/{x}" for x in ("a.jsonl, line 81", "a.jsonl, line 82", "b.parquet, row 72")
    ]
    assert (len(corpus.manifest.part_tokens) > 4) == (run_bytes < 10**6)


def bad_string():
    return pa.array([b"fine", b"caf\xe9"]).view(pa.string())


BAD = {
    "a.jsonl": (CLEAN + b'{"text": "cut\n' + CLEAN, "line 122 is not one JSON object"),
    "b.jsonl": (CLEAN + b'{"id": 1, "content": "x"}', "line 122 has no field 'text', but 'id', 'content'"),
    "c.jsonl": (CLEAN + '{"text": "café"}'.encode("latin-1"), "line 122 is not UTF-8"),
    "d.jsonl": (CLEAN + b'{"text": "half \\ud83d"}', "line 122 is not UTF-8"),
    "e.jsonl": (CLEAN + b'["text"]', "line 122 is not one JSON object, but a list"),
    "f.jsonl": (CLEAN + b'{"text": 7}', "line 122 has a value of type int in 'text'"),
    "g.jsonl": (CLEAN.decode().encode("utf-16"), "line 1 is not UTF-8"),
    "h.json": (json.dumps([{"text": text} for text in TEXTS], indent=1).encode(), "is one JSON array"),
    "first.json": (b'{"text": "cut\n' + CLEAN, "line 1 is not one JSON object"),
    "i.jsonl.gz": (gzip.compress(CLEAN)[:-3], r"line \d+ is cut short or damaged"),
    "j.jsonl.zst": (zstd.compress(CLEAN) + zstd.compress(CLEAN)[:-50], r"line \d+ is cut short or damaged"),
    "k.jsonl.zst": (b"", "is cut short or damaged"),
    "l.jsonl.gz": (CLEAN, "is cut short or damaged"),
    "m.jsonl.bz2": (CLEAN, "is cut short or damaged"),
    "n.parquet": (parquet(TEXTS)[:-20], "is cut short or damaged"),
    "o.parquet": (parquet(bad_string()), "row 2 is not UTF-8"),
    "p.txt": ("one\ntwo\ncafé".encode("latin-1"), "line 3 is not UTF-8"),
    "q.md": ("café".encode("utf-16"), "line 1 is not UTF-8"),
    "r.txt": ("café au lait".encode("utf-16-le"), "line 1 is not UTF-8"),
    "s.idx": (b"MMIDIDX\0\0\1", "is a Megatron index without its .bin file"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_record_is_named_with_its_place_or_on_request_counted(tmp_path, name):
    write(tmp_path / "t/good.jsonl", CLEAN)
    path = write(tmp_path / "t" / name, BAD[name][0])
    with pytest.raises(UserError, match=f"^{re.escape(str(path))},? {BAD[name][1]}") as error:
        prepared(tmp_path / "t", out=tmp_path / "out", run_bytes=9000)
    with pytest.raises(UserError, match="only half prepared"):
        load(tmp_path / "out")
    corpus = prepared(tmp_path / "t", drop_bad_records=True)
    assert set(TEXTS) <= set(texts_of(corpus)) <= {*TEXTS, "fine"}
    assert corpus.manifest.totals.dropped.examples["bad"][0] == str(error.value)


def test_a_field_is_chosen_by_name(clean, tmp_path):
    assert_same(
        prepared(write(tmp_path / "a.log", json_lines(TEXTS, "images")), text_field="images", format="jsonl"), clean
    )
    with pytest.raises(UserError, match="has no field 'body', but 'id', 'text'"):
        prepared(write(tmp_path / "a.parquet", parquet(TEXTS)), text_field="body")


@pytest.mark.parametrize("name", ["a.txt.zst", "a.jsonl.zst"])
def test_a_huge_record_is_refused_without_being_read_whole(tmp_path, name):
    path = write(tmp_path / name, zstd.compress(b"x" * 2**24) * 2**12)  # 64 GiB
    with pytest.raises(UserError, match="larger than the limit of 128 MiB"):
        prepared(path)


def test_one_large_row_group_is_streamed(tmp_path):
    texts = [np.random.default_rng(n).bytes(10_000).hex() for n in range(2000)]
    path, pool, most = write(tmp_path / "a.parquet", parquet(texts, write_batch_size=16)), pa.default_memory_pool(), 0
    piece = Piece(find_inputs([str(path)]).files[0], "parquet")
    before = pool.bytes_allocated()
    tracemalloc.start()
    for record in ParquetReader(piece, Recipe(), Dropped(), lambda _: None).records():
        assert record.text == texts[record.number - 1].encode()
        most = max(most, pool.bytes_allocated() - before + tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert record.number == 2000
    assert most < path.stat().st_size / 4


def test_mending_a_file_repeats_no_other(clean, tmp_path):
    write(tmp_path / "t/a.jsonl", CLEAN)
    write(tmp_path / "t/b.jsonl", b"{" + b" " * 9000)
    with pytest.raises(UserError):
        prepared(tmp_path / "t", out=tmp_path / "out", run_bytes=9000)
    write(tmp_path / "t/b.jsonl", json_lines(TEXTS[:1]) + b" " * 9000)
    with start_preparing([tmp_path / "t"], tmp_path / "out", run_bytes=9000) as preparation:
        assert {piece.file.path for scan in preparation._next_round()[1].values() for piece in scan.pieces} == {
            f"{tmp_path}/t/b.jsonl"
        }
    assert_same(prepared(tmp_path / "t", out=tmp_path / "out", run_bytes=9000), clean)


WORKER = """
import sys
from corpora import start_preparing
if __name__ == "__main__":
    with start_preparing(sys.argv[1:2], sys.argv[2], run_bytes=1500, fan_bits=2, cores=int(sys.argv[3])) as preparation:
        while preparation.work():
            pass
"""


def start_worker(*arguments):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", WORKER, *map(str, arguments)], env=variables)


def test_a_job_that_is_killed_again_and_again_ends_with_the_same_corpus(clean, tmp_path):
    path, out = write(tmp_path / "a.jsonl.gz", gzip.compress(CLEAN * 2)), tmp_path / "out"
    for reached in ("work/units/*/5", "work/*/1/9", "work/*/2/3", "parts/*/000002"):
        with start_worker(path, out, 1) as job:
            wait_until(lambda reached=reached: any(out.glob(reached)))
            job.kill()
        with pytest.raises(UserError, match="only half prepared"):
            load(out)
    corpus = prepared(path, out=out, run_bytes=1500, fan_bits=2)
    assert_same(corpus, clean)
    assert corpus.manifest.totals.dropped.counts == {"duplicate": len(TEXTS)}


def test_jobs_that_race_on_one_folder_all_succeed(clean, tmp_path):
    path = write(tmp_path / "a.jsonl", CLEAN)
    jobs = [start_worker(path, tmp_path / "out", 1) for _ in range(3)]
    assert [job.wait() for job in jobs] == [0] * 3
    assert_same(prepared(path, out=tmp_path / "out", run_bytes=1500, fan_bits=2), clean)


@pytest.mark.parametrize("merges_alone", [True, False])
def test_shards_share_the_work(clean, tmp_path, merges_alone):
    with start_preparing([write(tmp_path / "a.jsonl", CLEAN)], tmp_path / "out", run_bytes=3000, fan_bits=2) as shared:
        assert [shared.work(job, 3, merges_alone) for job in (2, 2, 0, 0, 1)] == [True, False, True, False, True]
        assert [shared.work(1, 3, merges_alone) for _ in range(2)] == [True, merges_alone]
        while any([shared.work(job, 3, merges_alone) for job in range(3)]):  # noqa: C419
            pass
    assert_same(prepared(tmp_path / "a.jsonl", out=tmp_path / "out", run_bytes=3000, fan_bits=2), clean)


def test_the_command_prints_a_summary_and_overwrites_nothing(tmp_path, capsys):
    path, out = write(tmp_path / "a.jsonl", [*TEXTS, TEXTS[0]]), f"--out={tmp_path}/out"
    done = subprocess.run(
        [sys.executable, "-m", "k3jax.prepare", path, out, "--shard=1", "--shards=2"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.split(".")[0]) == (0, "Shard 1 of 2 is done")
    with pytest.raises(UserError, match=r"shard 1 of .* last ran with other settings or files"):
        prepare([str(path), out, "--shard=2", "--shards=3", "--wait"])
    prepare([str(path), out, "--shards=2"])
    summary, lengths = capsys.readouterr().out, [len(text.encode()) + 1 for text in TEXTS]
    for line in (
        "Documents +121,",
        f"Tokens +{sum(lengths):,},",
        "1 duplicate",
        f"128 to 255 +{sum(128 <= n < 256 for n in lengths)} +#",
    ):
        assert re.search(line, summary)
    prepare([out, str(path)])
    assert capsys.readouterr().out == summary
    for arguments, message in [
        ([path, out, "--held_out=0.2"], "holds a corpus of other files or settings"),
        ([path, f"--out={tmp_path}/out/parts"], "holds other files"),
        ([path, f"--out={path}"], "is a file"),
        ([path, f"--out={tmp_path}"], f"a.jsonl lies in {tmp_path}, where k3jax writes"),
        ([tmp_path / "out", f"--out={tmp_path}/new"], "is a prepared corpus already"),
        (
            [write(tmp_path / "a.png", b"\0\1"), f"--out={tmp_path}/new"],
            r"no text \(dropped: 1 binary, such as .*a.png",
        ),
        ([path, out, "--shard=2", "--shards=2"], "--shard should be"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(list(map(str, arguments)))


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "version"])
def test_a_damaged_corpus_is_an_error_and_never_other_tokens(tmp_path, damage):
    prepared(write(tmp_path / "a.jsonl", CLEAN), out=tmp_path / "out", held_out=0.1)
    (chunk,), manifest = tmp_path.glob("out/parts/*/*/tokens/c/0"), tmp_path / "out/k3jax_corpus.json"
    content = chunk.read_bytes()
    if damage == "version":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    elif damage == "delete":
        chunk.unlink()
    else:
        chunk.write_bytes(content[:-9] if damage == "cut" else bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(UserError, match="format version 2" if damage == "version" else "tokens is damaged"):
        texts_of(load(tmp_path / "out")[0].sources["data"][0])


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    return str(write_ranks(tmp_path_factory.mktemp("ranks") / "big.model", [b"%d" % n for n in range(70_000, 9, -1)]))


@pytest.mark.parametrize("appends_end", [True, False])
def test_megatron_files_are_read_where_they_lie_with_large_ids_and_offsets(tmp_path, large_vocabulary, appends_end):
    tokenizer, rng = load_tokenizer(large_vocabulary), np.random.default_rng(0)
    expected, end = (
        [rng.integers(70_000, size=rng.integers(2, 30)).tolist() for _ in range(700)],
        tokenizer.end_of_document,
    )
    sequences = [[ids[:1], ids[1:] + [end] * appends_end] for ids in (*expected, expected[0])]
    write_megatron(tmp_path / "a_text_document", [[], *sequences[:500], [[]]], "<i4", gap=(2**32 + 4) * appends_end)
    write_megatron(tmp_path / "İ/b", sequences[500:], "<i4")
    paths = (f"{tmp_path}/a_text_document", f"{tmp_path}/İ/b.idx")
    pipeline, phases = load(Data(paths=paths, tokenizer=large_vocabulary))
    (in_place,), copied = pipeline.sources["data"], prepared(*paths, tokenizer=tokenizer, run_bytes=2**35)
    assert sorted(documents(in_place, end=end)) == sorted(expected)
    assert (documents(copied, end=end), copied.manifest.fingerprint) == (
        documents(in_place, end=end),
        in_place.manifest.fingerprint,
    )
    assert in_place.manifest.totals.dropped.counts == {"duplicate": 1, "empty": 2}
    assert not list(in_place.folder.local.rglob("tokens"))
    whole = in_place.tokens(0, 0, size := sum(in_place.manifest.totals.tokens))
    for start in rng.integers(size - 40, size=60).tolist():
        np.testing.assert_array_equal(
            in_place.tokens(0, start, start + 1 + start % 40), whole[start : start + 1 + start % 40]
        )
    assert max(pipeline.training_row(phases[1], row).tokens.max() for row in range(3)) > 2**16


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda content: content[:-2], "do not agree"),
        (".bin", lambda content: content + b"ab", "do not agree"),
        (".idx", lambda content: content[:-8], "is cut short"),
        (".idx", lambda content: content[:26] + b"\1" + content[27:], "ends no document"),
        (".idx", lambda content: b"TNTIDX" + content, "is no Megatron index"),
        (".bin", lambda content: content[:-2] + b"\xff\xff", "document 2 has ids from 3 to 65535.*name the tokenizer"),
        (".bin", lambda content: content[:-2] + b"\x04\x01", "document 2 has ids from 3 to 260"),
    ],
)
def test_bad_megatron_files_are_named(tmp_path, suffix, change, message):
    path = write_megatron(tmp_path / "a", [[[1, 2]], [[3, 4]]]).with_suffix(suffix)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"{tmp_path}/a.*{message}"):
        prepared(path)


def test_an_index_refuses_megatron_files_that_have_changed_or_gone(tmp_path):
    sequences = [[list(text.encode())] for text in TEXTS]
    prepared(write_megatron(tmp_path / "a", sequences), out=tmp_path / "out", in_place=True, held_out=0.1)
    assert sorted(texts_of(load(tmp_path / "out")[0].sources["data"][0])) == sorted(TEXTS)
    write_megatron(tmp_path / "a", [[[1, 2, 3]], *sequences])
    with pytest.raises(UserError, match=r"is an index of .*a\.bin, which has changed in size"):
        load(tmp_path / "out")
    (tmp_path / "a.bin").unlink()
    with pytest.raises(UserError, match=r"a\.bin, which is missing"):
        load(tmp_path / "out")


def test_positions_past_32_bits_survive(tmp_path):
    line = Line([None], np.array([(0, part, 5, 2**31 + 5) for part in range(9)]))
    assert list(line.cut(2**34 - 2, 2**34 + 3)) == [(None, 7, 2**31 + 3, 2**31 + 5), (None, 8, 5, 8)]
    rows = 2**33 + 10 * np.arange(1000)[:, None] + [0, 7, 1]
    write_table(Folder(tmp_path), "table", rows)
    for start in range(2**33 + 2540, 2**33 + 2580):
        expected = [row for row in rows.tolist() if row[0] < start + 9 and row[1] > start]
        assert Table(Folder(tmp_path), "table").overlapping(start, start + 9) == expected


def test_a_corpus_brings_its_tokenizer_and_refuses_another(tmp_path, large_vocabulary):
    path, tokenizer = (
        write(tmp_path / "a.jsonl", [f"{n} 10 {n}" * 9 for n in range(30)]),
        load_tokenizer(large_vocabulary),
    )
    corpus = prepared(path, out=tmp_path / "big", tokenizer=tokenizer, cores=2, run_bytes=1000)
    assert max(map(max, documents(corpus, end=tokenizer.end_of_document))) == 256 + 70_000 - 10
    assert load(Data(paths=(f"{tmp_path}/big",)))[0].tokenizer.record == tokenizer.record
    prepared(path, out=tmp_path / "bytes", tokenizer=BYTES)
    for data in (Data(paths=(f"{tmp_path}/big",), tokenizer="bytes"), Data(paths=(f"{tmp_path}/b*",))):
        with pytest.raises(UserError, match=r"has the tokenizer .*, but the corpus .* has .*; they must be the same"):
            load(data)
    with pytest.raises(UserError, match=r"was prepared with --held_out=0\.01"):
        load(tmp_path / "bytes")
