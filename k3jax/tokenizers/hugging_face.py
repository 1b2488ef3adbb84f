"""Any `tokenizer.json`. Our own ids come after its vocabulary."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tokenizers

from k3jax.errors import UserError
from k3jax.storage import brief
from k3jax.tokenizers.base import HUGGING_FACE_FILE, SETTINGS_FILE, Media, Tokenizer

# For models such as GPT-2, whose settings name no `eos_token`.
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# They are switched off, or change no id.
UNUSED_PARTS = ("version", "truncation", "padding", "post_processor", "decoder")


class HuggingFace(Tokenizer):
    def __init__(self, name: str, content: bytes, settings: bytes | None) -> None:
        try:
            spec, end = json.loads(content), json.loads(settings or "{}").get("eos_token")
            specials = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
            self._compiled = tokenizers.Tokenizer.from_str(json.dumps(_for_plain_text(spec, specials))).compile()
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{name} is no {HUGGING_FACE_FILE} ({type(error).__name__}: {brief(error)})") from None
        self._size = max(self._compiled.get_vocab().values()) + 1
        spellings = (end["content"] if isinstance(end, dict) else end, *USUAL_ENDS)
        end_of_document = next((specials[spelling] for spelling in spellings if spelling in specials), self._size)
        meaning = [end_of_document, {part: value for part, value in spec.items() if part not in UNUSED_PARTS}]
        fingerprint = hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:16]
        first_media = max(self._size, end_of_document + 1)
        super().__init__(name, fingerprint, end_of_document, first_media, first_media + len(Media._fields))
        self.files = {HUGGING_FACE_FILE: content} | ({SETTINGS_FILE: settings} if settings else {})

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        tokenizers.set_max_threads(1)  # callers share out the cores themselves
        encodings = self._compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decoder(self) -> Callable[[int | None], str]:
        stream = self._compiled.decode_stream(skip_special_tokens=True)
        waiting: list[int] = []

        def step(token: int | None) -> str:
            if token is None:
                return self._compiled.decode(waiting)
            if token >= self._size:
                return ""
            waiting.append(token)
            if (text := stream.step(token)) is not None:
                waiting.clear()
            return text or ""

        return step

    def _bytes_of(self, token: int) -> int:
        if (piece := self._compiled.id_to_token(token)) is None:
            return 0
        # Between two others, since decoders drop a space at either end of a text.
        around = self.encode("a")[-1:].tolist()
        with_it, without = (self._compiled.decode([*around, *ids, *around]) for ids in ([token], []))
        if "\ufffd" in with_it and "\ufffd" not in piece:  # part of a character, spelt as <0xC3> or a letter a byte
            return 1 if re.fullmatch("<0x..>", piece) else len(piece)
        return len(with_it.encode()) - len(without.encode())


def _for_plain_text(spec: dict[str, Any], specials: dict[str, int]) -> dict[str, Any]:
    """A model such as T5's also has its special tokens as ordinary pieces, so they get spellings that no text holds."""
    model, secret = dict(spec["model"]), secrets.token_hex(8)
    hidden = {spelling: f"\ufdd0{secret}{spelling}" for spelling in specials if spelling != model.get("unk_token")}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if hidden.keys().isdisjoint([*pair, "".join(pair)])]
        model["dropout"] = None  # it would give a text other ids each time
    added = [token | {"content": hidden.get(token["content"], token["content"])} for token in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": None, "padding": None}
