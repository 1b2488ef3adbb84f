"""The parts of generation that need no weights."""

import json

import jax
import numpy as np
import pytest
from scipy.special import softmax

import k3jax
from k3jax.config import PRESETS
from k3jax.errors import UserError
from k3jax.generation.generator import Generator
from k3jax.generation.options import Options
from k3jax.generation.parts import loading_peak
from k3jax.generation.prefill import cut_into_chunks
from k3jax.generation.prompts import Encoded
from k3jax.generation.rollout import Rollout, tell_apart
from k3jax.generation.sampling import Sampling, sample
from k3jax.generation.sharding import GROUPS, MEMBERS, advise_devices
from k3jax.generation.state import Text
from k3jax.hf.config import make_config
from k3jax.tokenizers import Bytes


def test_short_prompts_are_read_together_in_decodings_shape():
    prompts = [Encoded(np.arange(length, dtype=np.int32)) for length in (5, 20, 1, 9)]
    chunks = list(cut_into_chunks(prompts, np.zeros((1, 4), int), 1, None))
    assert [tokens.shape for tokens, *_ in chunks] == [(4, 1)] * 20
    assert [int(tokens[3, 0]) for tokens, _, chunk in chunks if chunk.real[3, 0]] == list(range(9))


def test_a_long_prompt_pads_no_short_ones():
    prompts = [Encoded(np.ones(length, np.int32)) for length in [5] * 20 + [10_000]]
    chunks = list(cut_into_chunks(prompts, np.zeros((1, 21), int), 100, None))
    assert sum(chunk.real.sum() for *_, chunk in chunks) == 10_100
    assert sum(tokens.size for tokens, *_ in chunks) == 10_000 + 20 * 100


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, None, 1), (0.6, 5, 1), (2, None, 0.7), (1.5, 8, 0.8)])
def test_samples_follow_the_distribution_that_a_sort_gives(temperature, top_k, top_p):
    rng, count = np.random.default_rng(0), 20_000
    logits = np.sort(rng.normal(size=13).astype(np.float32))[::-1]
    expected = softmax(np.where(np.arange(13) < (top_k or 13), logits / temperature, -np.inf))
    expected *= expected.cumsum() - expected < top_p
    expected /= expected.sum()
    order, keys = rng.permutation(13), rng.integers(0, 2**32, (count, 2), np.uint32)
    sampling = Sampling.of(Options(temperature=temperature, top_k=top_k, top_p=top_p), 13)
    tokens, _ = jax.jit(sample)(np.tile(logits[order], (count, 1)), keys, sampling)
    shares = np.bincount(order[tokens], minlength=13) / count
    assert (abs(shares - expected) <= 4 * np.sqrt(expected / count)).all()


def test_a_branch_leaves_the_other_copies_their_numbers():
    texts = [Text(copy=0), Text(copy=0), Text(copy=1), Text(copy=1), Text(seed=1)]
    assert [text.copy for text in tell_apart(texts)] == [0, 2, 1, 3, 0]


def test_weights_that_do_not_fit_are_refused_unread(tmp_path):
    k3 = PRESETS["k3"].model
    (tmp_path / "config.json").write_text(json.dumps(make_config(k3, 0)))
    with pytest.raises(UserError, match=r"weights need 10\.1 TiB on each device"):
        k3jax.load(tmp_path)
    with pytest.raises(UserError, match=r"weights need .* on each device, .*; use more devices"):
        Generator(tmp_path)
    advice = advise_devices(k3, jax.sharding.AbstractMesh((11, 8), (GROUPS, MEMBERS)))
    assert advice == "88 devices in groups of 8 hold 11 copies of the experts; they divide over 56, 64, 96, 112 devices"


@pytest.mark.parametrize(("sizes", "peak"), [([1, 10], 2 * 10 + 4 * 10), ([3] * 5 + [10], 2 * 25 + 2 * 10)])
def test_the_peak_of_loading_has_the_largest_array_in_float32_or_twice(sizes, peak):
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    wanted = {str(i): jax.ShapeDtypeStruct((size,), "bfloat16", sharding=device) for i, size in enumerate(sizes)}
    assert loading_peak(wanted) == peak


def test_a_character_that_a_save_cuts_is_spelt_whole():
    data = list("a€b".encode())
    first = Rollout(Text(), Bytes(), ())
    assert [first.add(token, 0) for token in data[:3]] == ["a", "", ""]
    rest = Rollout(first.text, Bytes(), ())
    assert [rest.add(token, 0) for token in data[3:]] == ["€", "b"]
