"""A tokenizer's files from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from k3jax.errors import UserError
from k3jax.storage import brief


def download(model: str, choices: Sequence[str], settings: str) -> dict[str, bytes | None]:
    """The first of `choices` that the model has, and its `settings`."""

    def fetch(file: str) -> bytes | None:
        try:
            return Path(hf_hub_download(model, file)).read_bytes()
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            # The settings name the end of a document. The cache also remembers that a model has none.
            if file == settings and try_to_load_from_cache(model, file) is None:
                raise UserError(f"the Hugging Face Hub cannot be reached for {file} of the tokenizer {model}") from None
            return None

    cause = f"found neither {' nor '.join(choices)} there"
    try:
        for file in choices:
            if (content := fetch(file)) is not None:
                return {file: content, settings: fetch(settings)}
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        cause = brief(error)
    raise UserError(f"the tokenizer {model} is no file or folder, nor a model on the Hugging Face Hub ({cause})")
