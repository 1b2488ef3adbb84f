"""Generation against Moonshot's logits, one full pass, one device, and a run that was never saved."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_close, random_arrays, relative_error, slow
from PIL import Image
from scipy.special import log_softmax
from tiny_run import TINY

import k3jax
from k3jax.config import Compute
from k3jax.config.model import VisionConfig
from k3jax.data.images import make_picture, spell
from k3jax.data.rows import Item
from k3jax.errors import UserError
from k3jax.generation import state as states
from k3jax.generation.generator import Generator
from k3jax.generation.prefill import host_chunk
from k3jax.generation.state import CACHE, State
from k3jax.model.blueprint import Blueprint
from k3jax.model.placeholders import split_pictures
from k3jax.parallel import room
from k3jax.parallel.mesh import Degrees, make_mesh, partition_spec
from k3jax.storage import Folder

GOLDEN = Path(__file__).parent / "data" / "golden"
EXPECTED = safetensors.numpy.load_file(GOLDEN / "expected.safetensors")
TOKENS, LOGITS = EXPECTED["text.input_ids"], EXPECTED["text.logits"]
TOWER = VisionConfig(width=22, layers=1, heads=2, head_width=8, mlp_width=26, table_side=3)
SMALL = dataclasses.replace(TINY, vocab_size=390, heads=4, experts=12, vision=TOWER)
PROMPTS = ["one", "and a longer one", "né"]  # most tests take three texts, to share their programs


def small_model(seed=0, dtype="float32", config=SMALL):
    blueprint = Blueprint(config, Compute(dtype=dtype))
    return blueprint.assemble(random_arrays(blueprint, seed))


@pytest.fixture(scope="module")
def golden():
    return Generator(GOLDEN, devices=jax.devices()[:1], chunk_tokens=7)


@pytest.fixture(scope="module")
def small():
    return Generator(small_model(), tokenizer="bytes", chunk_tokens=256)


def noise_image(seed, width=56, height=28):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_token_by_token_gives_the_golden_logits(golden):
    biases = [
        x for name, x in safetensors.numpy.load_file(GOLDEN / "model.safetensors").items() if "correction" in name
    ]
    assert biases and all(bias.any() for bias in biases)  # noqa: PT018
    state = None
    for position in range(TOKENS.shape[1]):
        state = golden.read(TOKENS[:, position, None], state)
        assert_close(state.logits, LOGITS[:, position], 1e-4)


def test_unequal_prompts_that_were_saved_and_continued_give_the_golden_logits(golden, tmp_path):
    state, done = None, [0, 0]
    for turn, ends in enumerate([(2, 40), (2, 41), (3, 42), (75, 42), (150, 149)]):
        golden.read([row[first:end] for row, first, end in zip(TOKENS, done, ends, strict=True)], state).save(
            tmp_path / str(turn)
        )
        state, done = State.load(tmp_path / str(turn)), ends
        assert_close(state.logits, LOGITS[[0, 1], np.subtract(ends, 1)], 1e-4)
    assert [text.tokens.tolist() for text in state.texts] == [TOKENS[0].tolist(), TOKENS[1, :149].tolist()]


def test_images_and_a_clip_give_the_golden_logits(golden):
    """A chunk's edge cuts the first image. The last tokens are decoded one by one."""
    prompts = []
    for kind in ("images", "video"):
        pictures = iter(split_pictures(EXPECTED[f"{kind}.patches"], EXPECTED[f"{kind}.grid_thw"]))
        prompts.append([next(pictures) if token == 94 else token for token in EXPECTED[f"{kind}.input_ids"][0]])
    state = golden.read([prompt[:-8] for prompt in prompts])
    for left in range(-8, 0):
        state = golden.read([[prompt[left]] for prompt in prompts], state)
        assert_close(list(state.logits), [EXPECTED[f"{kind}.logits"][0, left] for kind in ("images", "video")], 1e-4)


@pytest.mark.slow
def test_long_prompts_with_pictures_and_their_samples_agree_with_one_full_pass(small, tmp_path):
    """Chunks expand the cache, at offsets that are no multiple of theirs; decoding then crosses a block's edge."""
    ids = np.random.default_rng(0).integers(0, 256, 1015)
    frames, spelling = [noise_image(1), noise_image(2)], small.tokenizer
    frames[0].save(tmp_path / "a.png")
    state = small.read([ids[:301], ids[:3], ["see ", tmp_path / "a.png"]])
    result = small.generate([ids[301:], [frames, *ids[3:20]], ""], state=state, max_tokens=20, stop=())

    image, clip = make_picture(frames[:1]), make_picture(frames)
    (image_ids, image_start), (clip_ids, clip_start) = spell(image, spelling), spell(clip, spelling)
    prompts = [ids, [*ids[:3], *clip_ids, *ids[3:20]], [*b"see ", *image_ids]]
    rows = np.zeros((3, 1035), np.int32)
    for row, prompt, new in zip(rows, prompts, result.tokens, strict=True):
        row[: len(prompt) + 20] = [*prompt, *new]
    logits = np.asarray(small_model()(rows, items=[[], [Item(3 + clip_start, clip)], [Item(4 + image_start, image)]]))
    for row, prompt in enumerate(prompts):
        assert result.state.texts[row].tokens.tolist() == rows[row, : len(prompt) + 20].tolist()
        expected = log_softmax(logits[row, len(prompt) - 1 :][:20], axis=1)[range(20), result.tokens[row]]
        assert_close(np.array(result.log_probs[row]), expected, 1e-4)
        assert_close(result.state.logits[row], logits[row, len(prompt) + 19], 1e-4)


def test_greedy_decoding_takes_the_likeliest_token(small):
    state = small.read(PROMPTS)
    for settings in ({"temperature": 0}, {"top_k": 1, "temperature": 1e300}, {"top_p": 1e-60}, {"temperature": 1e-60}):
        assert small.generate(state=state, max_tokens=1, **settings).tokens == state.logits.argmax(1)[:, None].tolist()


def test_a_sample_depends_on_its_seed_but_not_on_its_neighbours(small):
    def run(prompts, seed=5):
        return small.generate(prompts, max_tokens=12, seed=seed, stop=()).tokens

    one, two, three = run(PROMPTS)
    assert run([PROMPTS[2], "other", PROMPTS[0]])[::2] == [three, one]
    assert all(a != b for a, b in zip(run(PROMPTS, seed=6), [one, two, three], strict=True))
    copies = run([PROMPTS[0]] * 3)
    assert copies[0] == one
    assert len(set(map(tuple, copies))) == 3
    assert small.generate(state=small.read(PROMPTS).select([0, 0, 0]), max_tokens=12, seed=5, stop=()).tokens == copies
    assert run(["x", [noise_image(1)], "y"])[1] == run([[noise_image(2)], [noise_image(1)], "y"])[1]


@pytest.mark.parametrize("cut", [0, 1, 17, 39])
def test_a_rollout_is_the_same_wherever_it_was_saved(small, tmp_path, cut):
    prompts, settings = ["same", "same", "other"], {"temperature": 1.3, "top_p": 0.95, "stop": range(20)}
    whole = small.generate(prompts, max_tokens=40, seed=3, **settings)
    assert len(set(map(len, whole.tokens))) == 3
    first = small.generate(prompts, max_tokens=cut, seed=3, **settings)
    first.state.save(tmp_path / "state")
    for state in (first.state, first.state, State.load(tmp_path / "state")):  # twice, as no call uses a state up
        rest = small.generate(state=state, max_tokens=40 - cut, **settings)
        for field in ("texts", "tokens", "log_probs"):
            joined = [a + b for a, b in zip(getattr(first, field), getattr(rest, field), strict=True)]
            assert joined == getattr(whole, field)
        np.testing.assert_array_equal(rest.state.logits, whole.state.logits)


def test_texts_of_several_states_go_on_in_one_batch(small):
    early, late = small.generate(PROMPTS, max_tokens=3, seed=4).state, small.read(["x" * 1100, "y", "z"])
    joined = State.join([early.select([2, 0]), late.select([0])])
    expected = [small.generate(state=state, max_tokens=6).tokens for state in (early, late)]
    assert small.generate(state=joined, max_tokens=6).tokens == [expected[0][2], expected[0][0], expected[1][0]]


def test_only_the_selected_texts_leave_the_devices(small, monkeypatch):
    state, fetched = small.read(PROMPTS), []
    expected = state.logits[2:]
    monkeypatch.setattr(states, "to_host", lambda array: fetched.append(len(array)) or np.array(array))
    np.testing.assert_array_equal(state.select([2]).logits, expected)
    assert set(fetched) == {1}


def test_ids_may_be_jax_arrays(small):
    ids = jax.device_put(np.array([[1, 2], [3, 4], [5, 6]]))
    for prompts in (ids, [ids[0], [ids[1]], list(ids[2])]):
        assert [text.tokens.tolist() for text in small.read(prompts).texts] == ids.tolist()


def test_a_states_file_may_take_any_time(small, tmp_path, monkeypatch):
    state, file, limits, wait = small.read(PROMPTS), tmp_path / "state", [], Folder.wait

    def watched(folder, future, timeout=120):
        limits.append(timeout)
        return wait(folder, future, timeout)

    monkeypatch.setattr(Folder, "wait", watched)
    for transfer in (lambda: state.save(file), lambda: state.save(file, overwrite=True), lambda: State.load(file)):
        transfer()
        assert limits[-1] is None


def test_a_state_needs_room_beside_the_weights_and_the_given_state(small, monkeypatch):
    state = small.read(PROMPTS)
    weights = sum(x.nbytes for x in jax.tree.leaves(small_model()))
    needed = weights + 2 * sum(x.nbytes for x in state.arrays.values())
    monkeypatch.setattr(room, "host_memory", lambda: needed)
    small.generate(state=state, max_tokens=0)
    monkeypatch.setattr(room, "host_memory", lambda: needed - 1)
    with pytest.raises(UserError, match="give fewer prompts"):
        small.generate(state=state, max_tokens=0)


def test_a_text_streams_stops_at_the_end_of_its_document_and_goes_on_with_more_prompt(small):
    end, seen = small.tokenizer.end_of_document, []
    free = small.generate(PROMPTS, max_tokens=400, temperature=2, stop=())
    result = small.generate(PROMPTS, max_tokens=400, temperature=2, on_token=lambda *event: seen.append(event))
    assert result.ended == [end in row for row in free.tokens]
    assert set(result.ended) == {True, False}
    assert result.tokens == [row[: row.index(end) + 1] if end in row else row for row in free.tokens]
    for row, (tokens, text) in enumerate(zip(result.tokens, result.texts, strict=True)):
        assert [token for own, token, _ in seen if own == row] == tokens
        assert "".join(piece for own, _, piece in seen if own == row) == text
        assert small.tokenizer.decode(tokens) in (text, f"{text}\ufffd")
    assert [not row for row in small.generate(state=result.state, max_tokens=1).tokens] == result.ended
    assert all(small.generate(["more"] * 3, state=result.state, max_tokens=1).tokens)


def test_nothing_is_compiled_as_the_text_grows(small):
    with compilations() as events:
        jax.jit(lambda x: x + 1)(0)
    assert events
    state = small.generate(state=small.generate(PROMPTS, max_tokens=2).state, max_tokens=1).state
    with compilations() as events:
        state = small.generate(state=state, max_tokens=600, top_k=7, top_p=0.9, seed=1, stop=()).state
        small.generate(state=state, max_tokens=2, temperature=0)
    assert not events


def test_decoding_neither_reads_nor_saves_the_unfilled_cache(small, tmp_path):
    state = small.read(PROMPTS, capacity=2**14)
    caches = {name: np.array(x) for name, x in state.arrays.items() if name.endswith(CACHE)}
    for cache in caches.values():
        cache[:, 256:] = np.nan
    poisoned = dataclasses.replace(state, arrays=state.arrays | caches)
    assert small.generate(state=poisoned, max_tokens=5)[:4] == small.generate(PROMPTS, max_tokens=5)[:4]
    state.save(tmp_path / "large")
    small.read(PROMPTS).save(tmp_path / "usual")
    assert abs((tmp_path / "large").stat().st_size - (tmp_path / "usual").stat().st_size) < 16


def test_a_step_copies_no_cache(small):
    programs, state = small.programs, small.read(PROMPTS, capacity=2**14)
    stream, chunk = programs.embed(np.ones(3, np.int32), None, host_chunk(np.arange(3), *np.ones((2, 3)), 1))
    layer, cache = programs.layers[2], state.arrays[f"2{CACHE}"]
    memory = layer.func.lower(*layer.args, stream, cache, chunk).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.nbytes / 4 < cache.nbytes <= memory.alias_size_in_bytes


def test_a_full_state_goes_on_with_a_larger_capacity(small):
    state = small.generate(PROMPTS, max_tokens=4, capacity=20, stop=()).state
    with pytest.raises(UserError, match="would reach 21 tokens, past the capacity of 20; give a larger"):
        small.generate(state=state, max_tokens=1)
    rest = small.generate(state=state, max_tokens=3, capacity=4096, stop=()).tokens
    assert rest == [row[4:] for row in small.generate(PROMPTS, max_tokens=7, stop=()).tokens]


# Groups split the experts and members their width; and seven groups divide neither, so each has a copy.
@pytest.mark.parametrize(("devices", "chunk", "heads", "experts", "width"), [slow(8, 16, 2, 3, 10), (7, 1, 4, 12, 20)])
def test_a_sharded_model_continues_one_devices_state(small, devices, chunk, heads, experts, width):
    """The model comes as training holds it: on training's mesh, and with multi-token prediction."""
    blueprint, degrees = (
        Blueprint(SMALL, Compute(), mtp_weight=0.3),
        Degrees(fsdp=4, expert=2) if devices == 8 else Degrees(replica=7),
    )
    mesh = make_mesh(degrees, jax.devices()[:devices])
    shardings = {
        name: jax.NamedSharding(mesh, partition_spec(v, degrees.sizes)) for name, v in blueprint.variables.items()
    }
    arrays = jax.device_put(random_arrays(blueprint) | random_arrays(Blueprint(SMALL, Compute())), shardings)
    sharded = Generator(blueprint.assemble(arrays), tokenizer="bytes", chunk_tokens=chunk)
    whole = small.generate(PROMPTS, max_tokens=9, stop=())
    first = sharded.generate(
        [prompt[1:] for prompt in PROMPTS], state=small.read([p[0] for p in PROMPTS]), max_tokens=5, stop=()
    )
    rest = small.generate(state=first.state, max_tokens=4, stop=())
    assert [a + b for a, b in zip(first.tokens, rest.tokens, strict=True)] == whole.tokens
    assert_close(rest.state.logits, whole.state.logits, 1e-5)
    if devices == 8:
        prompts = ["a", "b", ["see ", noise_image(1)]]
        assert_close(sharded.read(prompts).logits, small.read(prompts).logits, 1e-5)
    held = [x.sharding.shard_shape(x.shape) for x in sharded.programs.layers[1].args[0]]
    assert (experts, SMALL.latent_width, width) in held
    assert (SMALL.width, heads, SMALL.kda_head_width) in held


@pytest.mark.slow
def test_bfloat16_is_close_and_its_state_is_saved_exactly(small, tmp_path):
    """The median, as rounding sends a few tokens to other experts. The model is gone, as after a step of training."""
    model = jax.device_put(small_model(dtype="bfloat16"))
    half, state, exact, errors = Generator(model), None, None, []
    jax.tree.map(lambda array: array.delete(), model)
    for tokens in np.random.default_rng(0).integers(0, 256, (12, 3, 1)):
        state, exact = half.read(tokens, state), small.read(tokens, exact)
        errors += map(relative_error, state.logits, exact.logits)
    assert 0 < np.median(errors) < 5e-2
    state.save(tmp_path / "state")
    assert half.generate(state=tmp_path / "state", max_tokens=5)[:4] == half.generate(state=state, max_tokens=5)[:4]
    with pytest.raises(UserError, match="computed in bfloat16, not float32"):
        small.generate(state=state)


@pytest.mark.parametrize("name", ["head", "stacks.1.ffn.experts.up", "stacks.2.ffn.bias"])
def test_a_state_is_refused_by_a_model_with_one_other_number(small, name):
    blueprint = Blueprint(SMALL, Compute())
    arrays = random_arrays(blueprint)
    arrays[name].flat[5] *= -1
    with pytest.raises(UserError, match="belongs to another model"):
        k3jax.generate(blueprint.assemble(arrays), state=small.read(PROMPTS))


def test_a_damaged_file_is_refused_and_none_is_overwritten(small, tmp_path):
    file, state = tmp_path / "state", small.read(PROMPTS)
    state.save(file)
    content = file.read_bytes()
    with pytest.raises(UserError, match="already exists"):
        state.select([0]).save(file)
    assert file.read_bytes() == content
    rng = np.random.default_rng(0)
    flipped = [
        content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        for at in [*rng.integers(0, 600, 40), *rng.integers(0, len(content), 40), len(content) - 1]
    ]
    for damaged in (
        b"",
        b"text",
        content[:-1],
        content[:100],
        (GOLDEN / "expected.safetensors").read_bytes(),
        *flipped,
    ):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match=re.escape(str(file))):
            State.load(file)
    later = safetensors.numpy.load(content) | {"k3jax_decode_state": np.array([2], np.int32)}
    safetensors.numpy.save_file(later, file)
    with pytest.raises(UserError, match="format version 2, and this k3jax reads 1"):
        State.load(file)
    state.select([2]).save(file, overwrite=True)
    np.testing.assert_array_equal(State.load(file).logits, state.logits[2:])


def test_a_state_goes_to_a_bucket_and_back(small, gcs, tmp_path):
    small.read(PROMPTS).save(tmp_path / "sent")
    code = """from k3jax.generation.state import State
State.load("sent").save("gs://bucket/states/a")
State.load("gs://bucket/states/a").save("back")
State.load("sent").save("gs://bucket/states/a")"""
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | gcs.variables, cwd=tmp_path, capture_output=True
    )
    assert b"gs://bucket/states/a already exists" in result.stderr
    assert (tmp_path / "back").read_bytes() == (tmp_path / "sent").read_bytes()


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a", ""], {}, "prompt 1 is empty"),
        ([], {}, "give a prompt"),
        ([1, 2], {}, r"for one prompt, write \[\["),
        ([[390]], {}, "390 is outside the model's vocabulary"),
        ([[-1]], {}, "-1 is outside"),
        ([[2**70]], {}, "is outside"),
        (np.ones((1, 2)), {}, "whole numbers"),
        ([[1.5]], {}, "parts are text, ids"),
        ("\udcff", {}, "not valid Unicode"),
        ([[Path("absent.png")]], {}, r"cannot read the image absent\.png \(No such file"),
        ([[Path(__file__)]], {}, r"the image .*test_generate\.py is damaged"),
        ([[[noise_image(0), noise_image(0, 30)]]], {}, "clip should have 1 to 4 frames of one size"),
        ("a", {"temperature": -1}, "temperature should be"),
        ("a", {"temperature": float("nan")}, "temperature should be"),
        ("a", {"top_k": 0}, "top_k should be"),
        ("a", {"top_p": 0}, "top_p should be"),
        ("a", {"top_p": 1.1}, "top_p should be"),
        ("a", {"seed": -1}, "seed should be"),
        ("a", {"max_tokens": 10**12}, "max_tokens should be"),
        ("a", {"stop": "\n"}, "list of token ids"),
        ("a", {"stop": [400]}, "400 is outside"),
        ("abc", {"max_tokens": 2, "capacity": 4}, "would reach 5 tokens, past the capacity of 4"),
        (["a"] * 50_000, {"capacity": 2**22}, "TiB on each device"),
    ],
)
def test_bad_input_is_named(small, prompts, settings, message):
    with pytest.raises(UserError, match=message):
        small.generate(prompts, **settings)


def test_what_a_model_lacks_is_named(golden, small):
    with pytest.raises(UserError, match="without a tokenizer"):
        golden.generate("text")
    with pytest.raises(UserError, match=r"holds 3 texts.*got 1"):
        small.generate("one more", state=small.read(PROMPTS))
    with pytest.raises(UserError, match="no vision tower"):
        k3jax.generate(small_model(config=dataclasses.replace(SMALL, vision=None)), [[noise_image(0)]])
    with pytest.raises(UserError, match="group_size should divide 2"):
        Generator(GOLDEN, group_size=4)
