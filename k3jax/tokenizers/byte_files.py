"""The byte tokenizer as Hugging Face's files, since other programs do not know it."""

import json

from k3jax.tokenizers.base import HUGGING_FACE_FILE, SETTINGS_FILE, Bytes

END = "<|endoftext|>"


def byte_tokenizer_files() -> dict[str, bytes]:
    """A BPE without merges or characters, so that all text falls back to its bytes."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": Bytes().end_of_document, "content": END, "special": True, **flags}],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    return {HUGGING_FACE_FILE: json.dumps(tokenizer).encode(), SETTINGS_FILE: json.dumps(settings).encode()}
