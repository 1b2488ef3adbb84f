"""How far the expert exchange overflows on rows that are one document, with a trained router.

python -m benchmarks.overflow runs/quickstart
"""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

import k3jax
from benchmarks.balance import router_scores
from k3jax.data.lines import Span, pack
from k3jax.data.pipeline import Pipeline
from k3jax.model.moe import MoE
from k3jax.model.stacking import in_layer_order
from k3jax.parallel.experts import round_size
from k3jax.storage import Folder
from k3jax.training.fitting import load_data
from k3jax.training.workdir import read_run

DEVICES, TOKENS = 8, 2048  # on each device


def long_rows(pipeline: Pipeline) -> np.ndarray:
    """Each from another document."""
    line, length = pipeline.shelves[-1].line, DEVICES * TOKENS
    rows = [
        pack([Span(line, at, at + length)], length, pipeline.tokenizer) for at in range(0, line.tokens - length, length)
    ]
    is_whole = [row.segment_ids[0] == row.segment_ids[-1] for row in rows]
    return np.array([row.tokens for n, row in enumerate(rows) if is_whole[n] and not is_whole[n - 1]][: 4 * DEVICES])


def overflow(destinations: np.ndarray) -> tuple[float, int]:
    """Of [devices, tokens, chosen]: the fullest pair's load over the mean, and the rounds that it takes."""
    fullest = max(int(np.bincount(sent.ravel()).max()) for sent in destinations)
    return fullest * DEVICES / destinations[0].size, -(-fullest // round_size(destinations[0].size, DEVICES)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    workdir = parser.parse_args().run
    run = read_run(Folder(workdir)) or parser.error(f"{workdir} holds no run")
    model, config = k3jax.load(workdir), run.config.model
    moes = {f"stacks.{i}": stack.ffn for i, stack in enumerate(model.stacks) if isinstance(stack.ffn, MoE)}
    biases = np.asarray(in_layer_order(config, {name: ffn.bias[...] for name, ffn in moes.items()}))
    rows = long_rows(load_data(run.config).pipeline)
    scores = np.stack([router_scores(model, row[None], np.ones_like(row[None])) for row in rows], axis=1)
    choices = np.argsort(-(scores + biases[:, None, None]))[..., : config.experts_per_token]
    shards = (choices // (config.experts // DEVICES)).reshape(
        len(biases), -1, DEVICES, DEVICES, TOKENS, choices.shape[-1]
    )

    table = []
    for name, groups in {"one document": shards, "a document each": shards.swapaxes(2, 3)}.items():
        groups = groups.reshape(-1, *groups.shape[3:])
        dealt = groups.reshape(len(groups), DEVICES, -1, DEVICES, choices.shape[-1]).swapaxes(1, 3)
        (before, _), (after, rounds) = (np.transpose([overflow(group) for group in x]) for x in (groups, dealt))
        table.append([name, before.mean(), after.mean(), after.max(), rounds.mean()])
    print(f"Even routing takes {round_size(TOKENS * config.experts_per_token, DEVICES)[1]} rounds.")
    print(tabulate(table, ["the group holds", "undealt", "dealt", "dealt, worst", "rounds"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
