import itertools
import json
import pickle

import numpy as np
import pytest
import regex
import tokenizers
from corpora import write, write_ranks

from k3jax.errors import UserError
from k3jax.storage import Folder
from k3jax.tokenizers import Bytes, kimi, load_tokenizer, store_tokenizer, stored_tokenizer

SPECIALS = ["<unk>", "</s>", "<|endoftext|>"]
PIECES = [
    ("汉字かなabc", ["汉字", "かなabc"]),
    ("a汉b", ["a", "汉", "b"]),
    ("HelloWorld don't I'LL", ["Hello", "World", " don't", " I'LL"]),
    ("XMLHttp ABC_def", ["XMLHttp", " ABC", "_def"]),
    ("e\u0301te 1234567", ["e\u0301te", " ", "123", "456", "7"]),
    ("x += (y);\n\nz", ["x", " +=", " (", "y", ");\n\n", "z"]),
    ("a  \n \n   b  ", ["a", "  \n \n", "  ", " b", "  "]),
    ("\nword\t\t.", ["\n", "word", "\t", "\t", "."]),
]


def hugging_face(folder, kind):
    """Each has `</s>` as an ordinary piece too, as T5 does."""
    pieces = [*SPECIALS, *"</s>|endoftxabc é▁"]
    models = {
        "unigram": lambda: tokenizers.models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], unk_id=0),
        "bpe": lambda: tokenizers.models.BPE(
            {piece: n for n, piece in enumerate(dict.fromkeys([*pieces, "</", "s>", "aa", "aaaa"]))},
            [("<", "/"), ("s", ">"), ("</", "s>"), ("a", "a"), ("aa", "aa")],
            unk_token="<unk>",
            dropout=0.5,
        ),
    }
    tokenizer = tokenizers.Tokenizer(models[kind]())
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.decoder, tokenizer.truncation = tokenizers.decoders.Fuse(), tokenizers.Truncation(max_length=8)
    write(folder / "tokenizer_config.json", json.dumps({"eos_token": {"content": "</s>"}}).encode())
    return write(folder / "tokenizer.json", tokenizer.to_str().encode())


@pytest.fixture(params=["bytes", "tiktoken", "unigram", "bpe"])
def tokenizer(request, tmp_path):
    if request.param == "tiktoken":
        return load_tokenizer(str(write_ranks(tmp_path / "tiktoken.model", [b"aa", b"aaaa"])))
    return Bytes() if request.param == "bytes" else load_tokenizer(str(hugging_face(tmp_path, request.param)))


def test_a_special_token_s_spelling_stays_text(tokenizer):
    text = "a </s><|endoftext|> é</s>"
    ids = tokenizer.encode(text)
    ours = [tokenizer.end_of_document, *tokenizer.media, *tokenizer.reserved]
    assert (len(set(ours)), set(ours) & set(ids)) == (128, set())
    assert max(ours) < tokenizer.vocab_size
    assert tokenizer.decode([*ids, *ours]) == text
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tokenizer)).encode(text), ids)


@pytest.mark.parametrize("character", "a ")
def test_a_million_repeated_characters_tokenise(tokenizer, character):
    assert tokenizer.decode(tokenizer.encode(character * 10**6)) == character * 10**6


def test_a_stored_tokenizer_is_the_same_and_a_lost_one_is_missed(tokenizer, tmp_path):
    record = store_tokenizer(Folder(tmp_path / "run"), tokenizer)
    assert stored_tokenizer(Folder(tmp_path / "run"), record).record == tokenizer.record
    if tokenizer.files:
        with pytest.raises(UserError, match="should hold the files of the tokenizer"):
            stored_tokenizer(Folder(tmp_path / "other"), record)


def test_the_end_of_a_document_is_the_model_s_own(tmp_path):
    path = hugging_face(tmp_path, "bpe")
    named = load_tokenizer(str(tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding="utf-8-sig")
    assert (named.end_of_document, load_tokenizer(str(path)).fingerprint) == (1, named.fingerprint)
    (tmp_path / "tokenizer_config.json").unlink()
    assert (usual := load_tokenizer(str(path))).end_of_document == 2
    assert usual.fingerprint != named.fingerprint


def test_k3_s_special_ids(tmp_path):
    tokenizer = load_tokenizer(str(write_ranks(tmp_path / "k3", [b"%d" % n for n in range(10, 163_584 - 246)])))
    assert (tokenizer.end_of_document, tokenizer.vocab_size) == (163_585, 163_840)
    assert tokenizer.media._asdict() == {"begin": 163_602, "content": 163_603, "end": 163_604, "pad": 163_605}


@pytest.mark.parametrize(("text", "pieces"), PIECES)
def test_k3_s_pieces(tmp_path, text, pieces):
    # With every substring a token, the tokens are the pieces.
    content = text.encode()
    substrings = [content[start:stop] for start, stop in itertools.combinations(range(len(content) + 1), 2)]
    tokenizer = load_tokenizer(str(write_ranks(tmp_path / "all", substrings)))
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == pieces
    assert regex.findall(kimi.PIECES, text, regex.V1) == pieces


@pytest.mark.parametrize("seed", range(20))
def test_k3_s_cuts_equal_a_loop_over_characters(seed, monkeypatch):
    monkeypatch.setattr(kimi, "MAX_RUN", 10)
    monkeypatch.setattr(kimi, "MAX_CHARACTERS", 160)
    rng = np.random.default_rng(seed)
    text = "".join(" x"[n % 2] * rng.choice([1, 3, 10, 11, 21], p=[0.5, 0.4, 0.04, 0.03, 0.03]) for n in range(150))
    expected, run = [], 0
    for at, character in enumerate(text):
        run = run + 1 if at % 160 and character == text[at - 1] else 1
        if at % 160 == 0 or run > 10:
            expected, run = [*expected, ""], 1
        expected[-1] += character
    assert list(kimi.cut(text)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"model": 1', "is no tokenizer.json"),
        ("vocab.json", b'{"a": 1}', "is no tokenizer.json"),
        ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\x00\xff", "is no tiktoken file"),
        ("tiktoken.model", b"IQ== 0\nIg== 1\n", "is an incomplete tiktoken file"),
        ("empty/README", b"x", "holds neither tokenizer.json nor tiktoken.model"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path / name.split("/")[0]))


@pytest.mark.parametrize("name", ["some/model", "./no/such/file.json"])
def test_a_name_that_leads_nowhere(name):
    with pytest.raises(UserError, match="is no file or folder, nor a model on the Hugging Face Hub"):
        load_tokenizer(name)


def test_settings_that_the_hub_did_not_deliver_are_not_taken_for_absent(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model, commit = tmp_path / "models--some--model", "a" * 40
    write(model / "refs/main", commit.encode())
    settings = hugging_face(model / "snapshots" / commit, "bpe").with_name("tokenizer_config.json")
    assert load_tokenizer("some/model").end_of_document == 1
    settings.unlink()
    with pytest.raises(UserError, match=r"cannot be reached for tokenizer_config\.json"):
        load_tokenizer("some/model")
    write(model / ".no_exist" / commit / settings.name, b"")
    assert load_tokenizer("some/model").end_of_document == 2
