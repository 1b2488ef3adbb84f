"""`k3jax.generate`, the function. Beside it, `__main__` is the command of the same name.

The function hides this package's name, so the classes that users import are in `k3jax.generation`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3jax.generation.generator import Generation
    from k3jax.generation.prompts import Prompt
    from k3jax.model.decoder import Model
    from k3jax.tokenizers import Tokenizer


def generate(
    model: Model | str | os.PathLike[str],
    prompts: str | Iterable[Prompt] | None = None,
    *,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    **options: Any,
) -> Generation:
    """Continues one prompt, or each of a list, with a model in memory, a run, a checkpoint or a Hugging Face folder.

    A prompt is a string, or a list of strings, token ids, images (a Path or a PIL image) and clips (lists of those).
    The options are max_tokens, temperature, top_k, top_p, seed, stop, capacity, state and on_token.
    Each call arranges the weights anew. To call often, keep a `k3jax.generation.generator.Generator`.
    """
    from k3jax.generation.generator import Generator  # the commands answer bad flags before JAX is imported

    return Generator(model, tokenizer=tokenizer, dtype=dtype).generate(prompts, **options)
