"""How often a run will read each of its sources."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from k3jax.config.timeline import Phase
from k3jax.corpus.manifest import Totals
from k3jax.data.pipeline import Pipeline


def count_epochs(pipeline: Pipeline, phases: Sequence[Phase]) -> list[dict[str, Any]]:
    """An entry for each shelf, with its share of each stage's rows."""
    entries = []
    for number, shelf in enumerate(pipeline.shelves):
        drawn = {phase: pipeline.tokens_drawn(number, phase) for phase in phases}
        text = pipeline.texts[shelf.source]
        longer = [other.min_length for other in text.shelves if other.min_length > shelf.min_length]
        entries.append(
            {
                "source": shelf.source,
                "document_tokens": [shelf.min_length, min(longer, default=None)],
                "tokens": shelf.line.tokens,
                "shares": {phase.stage.name: tokens / phase.tokens for phase, tokens in drawn.items()},
                "epochs": sum(drawn.values()) / shelf.line.tokens,
            }
        )
    return entries


def describe_epochs(pipeline: Pipeline, phases: Sequence[Phase]) -> str:
    rows, notes = [], []
    for entry in count_epochs(pipeline, phases):
        least, below = entry["document_tokens"]
        lengths = " ".join([f"from {least:,}"] * bool(least) + ([f"below {below:,}"] if below else [])) or "any"
        shares = {f"stage {name}": f"{share:.0%}" for name, share in entry["shares"].items()}
        sizes = {"source": entry["source"], "document length": lengths, "tokens": f"{entry['tokens']:,}"}
        rows.append(
            sizes
            | shares
            | {"epochs": f"{entry['epochs']:.3g}" if entry["epochs"] < 100 else f"{entry['epochs']:,.0f}"}
        )
    for name, text in pipeline.texts.items():
        dropped = Totals.of(corpus.manifest.totals for corpus in pipeline.sources[name]).dropped
        such_as = "".join(f"; {reason}: {examples[0]}" for reason, examples in dropped.examples.items())
        notes.append(
            f"{name}: {sum(line.tokens for line in text.held_out):,} tokens held out; dropped {dropped}{such_as}"
        )
    return "\n".join([tabulate(rows, "keys", disable_numparse=True), *notes])
