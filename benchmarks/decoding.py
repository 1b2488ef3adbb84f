"""Generation: each kind of layer's time a token against the context, compilations as a text grows, and tokens a second.

Run it from the checkout: python -m benchmarks.decoding
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from tabulate import tabulate

from benchmarks.comparison import config as comparison
from k3jax.config import PRESETS, Compute, ModelConfig
from k3jax.generation.generator import Generator
from k3jax.generation.memories import Memories, memory_shapes
from k3jax.generation.prefill import host_chunk
from k3jax.model.blueprint import Blueprint
from pallas_kernels.timing import hardware

Clock = Callable[[], float]
LAYERS = {"KDA": 1, "MLA": 3}  # both with experts


def make_generator(config: ModelConfig) -> Generator:
    blueprint, rng = Blueprint(dataclasses.replace(config, vision=None), Compute()), np.random.default_rng(0)
    arrays = {
        name: 0.02 * rng.standard_normal(variable.shape, np.float32) + np.float32(name.endswith("gain"))
        for name, variable in blueprint.variables.items()
    }
    return Generator(blueprint.assemble(arrays))


def random_prompts(texts: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(0, 256, (texts, length))


def seconds(clock: Clock, call: Callable[[], object], rounds: int = 3) -> float:
    """The median, after a warm-up."""
    times = []
    for _ in range(rounds + 1):
        start = clock()
        jax.block_until_ready(call())
        times.append(clock() - start)
    return statistics.median(times[1:])


def layer_times(generator: Generator, clock: Clock, context: int, capacity: int) -> dict[str, float]:
    """One layer's program alone, on the memory that a real prompt left."""
    programs, state = generator.programs, generator.read(random_prompts(1, context), capacity=capacity)
    memories = Memories(programs, memory_shapes(programs.setting, 1, capacity), state)

    def run(number: int, tokens: int = 200) -> object:
        stream, chunk = programs.embed(
            np.ones(1, np.int32), None, host_chunk(np.arange(1), np.array([context]), np.ones(1), 1)
        )
        for _ in range(tokens):
            stream, memories.layers[number] = programs.layers[number](stream, memories.layers[number], chunk)
        return stream

    times = {
        f"{kind} layer, ms": seconds(clock, functools.partial(run, n), 5) / 200 * 1e3 for kind, n in LAYERS.items()
    }
    return {"context": context, "capacity": capacity} | times


def count_compilations(generator: Generator, tokens: int) -> str:
    growing: list[int] = []
    compiled_at: list[int] = []

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiled_at.append(len(growing))

    jax.monitoring.register_event_duration_secs_listener(listen)
    generator.generate(random_prompts(1, 64), max_tokens=tokens, stop=(), on_token=lambda *_: growing.append(1))
    jax.monitoring.unregister_event_duration_listener(listen)
    first = compiled_at.count(0)
    return f"Compilations: {first} up to the first token, {len(compiled_at) - first} in the next {len(growing) - 1:,}"


def speed(generator: Generator, clock: Clock, texts: int, length: int, tokens: int) -> dict[str, float]:
    prompts = random_prompts(texts, length)
    state = generator.read(prompts, capacity=length + tokens)
    prefill = seconds(clock, lambda: generator.read(prompts, capacity=length + tokens).arrays, 1)
    decoding = seconds(
        clock, lambda: generator.generate(state=state, max_tokens=tokens, top_p=0.95, stop=()).state.arrays
    )
    return {
        "texts": texts,
        "prompt": length,
        "prefill tokens/s": texts * length / prefill,
        "decoding tokens/s": texts * tokens / decoding,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, help="by default the 19M-parameter model of the training benchmark")
    parser.add_argument("--texts", type=int, default=1, help="the usual batch; ten times it is timed too")
    parser.add_argument("--prompt", type=int, default=1024, help="the usual length; ten times it is timed too")
    parser.add_argument("--tokens", type=int, default=128, help="decoded for each timing")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048, 32_768])
    parser.add_argument("--cpu_time", action="store_true", help="of all threads, in place of the clock's")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter
    generator = make_generator(PRESETS[flags.model].model if flags.model else comparison.model)
    print(hardware(), count_compilations(generator, 3000), sep="\n")
    sizes = [(context, max(flags.contexts) + 1) for context in flags.contexts]
    rows = [layer_times(generator, clock, *size) for size in [(min(flags.contexts), min(flags.contexts) + 1), *sizes]]
    print(tabulate(rows, "keys", floatfmt=".3f"))
    batches = [(flags.texts, flags.prompt), (10 * flags.texts, flags.prompt), (flags.texts, 10 * flags.prompt)]
    print(tabulate([speed(generator, clock, *batch, flags.tokens) for batch in batches], "keys", floatfmt=",.0f"))


if __name__ == "__main__":
    main()
