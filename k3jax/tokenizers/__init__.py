"""Tokenizers: bytes, Hugging Face's `tokenizer.json`, and K3's `tiktoken.model`. Their libraries are imported late."""

import os
from collections.abc import Mapping

from k3jax.errors import UserError
from k3jax.storage import Folder
from k3jax.tokenizers.base import BYTES, HUGGING_FACE_FILE, SETTINGS_FILE, TIKTOKEN_FILE, Bytes, Media, Tokenizer
from k3jax.tokenizers.byte_files import byte_tokenizer_files

__all__ = [
    "BYTES",
    "Bytes",
    "Media",
    "Tokenizer",
    "load_tokenizer",
    "read_tokenizer",
    "store_tokenizer",
    "stored_tokenizer",
    "write_tokenizer",
]

STORED = "tokenizer"


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a tokenizer's file, a folder with one, or a model on the Hugging Face Hub."""
    if name == BYTES:
        return Bytes()
    if not name.strip():
        raise UserError(f"the tokenizer's name is empty; give {BYTES}, a path, or a model on the Hugging Face Hub")
    if "://" not in name and not os.path.exists(os.path.expanduser(name)):
        from k3jax.tokenizers.hub import download

        return _from_files(name, download(name, (TIKTOKEN_FILE, HUGGING_FACE_FILE), SETTINGS_FILE))
    folder = Folder(name)
    if not (folder.local and folder.local.is_file()) and (found := read_tokenizer(folder)):
        return found
    parent, _, file = str(folder).rpartition("/")
    if (folder.local and folder.local.is_dir()) or not (content := Folder(f"{parent}/").read(file)):
        raise UserError(f"{name} is no tokenizer, and holds neither {HUGGING_FACE_FILE} nor {TIKTOKEN_FILE}")
    if not file.lower().endswith(".json"):
        return _from_files(name, {TIKTOKEN_FILE: content})
    return _from_files(name, {HUGGING_FACE_FILE: content, SETTINGS_FILE: Folder(f"{parent}/").read(SETTINGS_FILE)})


def read_tokenizer(folder: Folder) -> Tokenizer | None:
    """The one whose files lie in `folder`. The byte tokenizer has none."""
    for file in (TIKTOKEN_FILE, HUGGING_FACE_FILE):
        if (content := folder.read(file)) is not None:
            return _from_files(str(folder), {file: content, SETTINGS_FILE: folder.read(SETTINGS_FILE)})
    return None


def write_tokenizer(folder: Folder, tokenizer: Tokenizer) -> None:
    if (found := read_tokenizer(folder)) and found.fingerprint != tokenizer.fingerprint:
        raise UserError(f"{folder} holds another tokenizer, which would be overwritten; move it away")
    for file in sorted(tokenizer.files, key=lambda file: file != SETTINGS_FILE):  # never a tokenizer without them
        folder.write(file, tokenizer.files[file])


def store_tokenizer(owner: Folder, tokenizer: Tokenizer) -> dict[str, str]:
    """In a run's or a corpus's folder, which keeps the result in its own record."""
    write_tokenizer(Folder(owner / STORED), tokenizer)
    return tokenizer.record


def stored_tokenizer(owner: Folder, record: Mapping[str, str]) -> Tokenizer:
    tokenizer = Bytes() if record["fingerprint"] == BYTES else read_tokenizer(Folder(owner / STORED))
    if not tokenizer or tokenizer.fingerprint != record["fingerprint"]:
        raise UserError(f"{owner / STORED} should hold the files of the tokenizer {record['name']}; bring them back")
    tokenizer.name = record["name"]
    return tokenizer


def _from_files(name: str, files: dict[str, bytes | None]) -> Tokenizer:
    if files.get(HUGGING_FACE_FILE) == byte_tokenizer_files()[HUGGING_FACE_FILE]:
        return Bytes()
    if (ranks := files.get(TIKTOKEN_FILE)) is not None:
        from k3jax.tokenizers.kimi import Kimi

        return Kimi(name, ranks)
    from k3jax.tokenizers.hugging_face import HuggingFace

    return HuggingFace(name, files[HUGGING_FACE_FILE] or b"", files.get(SETTINGS_FILE))
