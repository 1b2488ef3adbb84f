"""A tokenizer's files from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from k3jax.errors import UserError
from k3jax.storage import brief


def download(model: str, choices: Sequence[str], settings: str) -> dict[str, bytes | None]:
    """The first of `choices` that the model has, and its `settings`."""

    def fetch(file: str) -> bytes | None:
        try:
            return Path(hf_hub_download(model, file)).read_bytes()
        except errors.RemoteEntryNotFoundError:
            return None

    try:
        for file in choices:
            if (content := fetch(file)) is not None:
                return {file: content, settings: fetch(settings)}
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"the tokenizer {model} is no file or folder, and the Hugging Face Hub did not give it ({brief(error)})"
        ) from None
    raise UserError(f"{model} on the Hugging Face Hub has neither {' nor '.join(choices)}")
