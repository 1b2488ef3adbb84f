"""`k3jax.evaluate`, the function. Beside it, `__main__` is the command of the same name.

The rest puts together a whole evaluation. The measurements, which training shares, are in `k3jax.evaluation`.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3jax.evaluation.results import Evaluation


def evaluate(model: str | os.PathLike[str], **options: Any) -> Evaluation:
    """Measures a run, one of its checkpoints or a Hugging Face folder on held-out data. All hosts call it.

    The options are the command's flags, as in `lengths=[8192, 65536]`; `k3jax.evaluate.request.Request` lists them.
    Only with `save=True` does the run keep the result.
    """
    from k3jax.evaluate.request import Request

    request = Request.of(options)
    from k3jax.evaluate.evaluator import run_evaluation  # bad options are answered before JAX is imported

    return run_evaluation(os.fspath(model), request)
