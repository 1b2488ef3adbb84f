"""Weights in and out. Files are checked with the safetensors library, against the golden ones."""

import base64
import collections
import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import tiny_run
import tokenizers
from helpers import assert_close, random_arrays, two_hosts
from releases import DATA, GOLDEN, assert_like_golden, tensors_of, unpack
from running import checkpoint, environment, metrics, train
from safetensors.numpy import load_file

import k3jax
from k3jax.config import PRESETS, Compute, Start
from k3jax.convert import convert
from k3jax.errors import UserError
from k3jax.hf import mxfp4, writing
from k3jax.hf.config import make_config, with_experts
from k3jax.hf.shards import INDEX_FILE
from k3jax.model.blueprint import Blueprint
from k3jax.parallel.mesh import Degrees, make_mesh
from k3jax.pretrained import read_weights, stored_blueprint
from k3jax.storage import Folder
from k3jax.tokenizers import Bytes, load_tokenizer, store_tokenizer
from k3jax.train import parse_command
from k3jax.training import checkpoints
from k3jax.training.starting import check_weights, find_first_weights, first_weights
from k3jax.training.state import Setup, TrainState
from k3jax.training.workdir import Run, read_run, write_run
from k3jax.weight_sources import find_weights

pytestmark = pytest.mark.usefixtures("small_pieces")

MODEL = find_weights(str(GOLDEN["mxfp4"])).model


@functools.cache
def checked(config):
    check_weights(source := find_first_weights(config.start.weights), config)
    return source


def setup_of(model, mtp_weight=0.0):
    mesh = make_mesh(Degrees(replica=2, fsdp=2, expert=2), jax.devices())
    return Setup(Blueprint(model, Compute(), mtp_weight), tiny_run.config.optimizer, mesh, "none")


def abstract_weights(setup):
    return checkpoints.to_items(setup.abstract_state)["model"]


def arrays_of(folder):
    source, sharding = find_weights(str(folder)), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    variables = stored_blueprint(source).variables
    abstract = {name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for name, v in variables.items()}
    return jax.device_get(read_weights(source, abstract))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Saved from 8 devices, with multi-token prediction: step 1 is random, and step 2 has the golden weights."""
    folder, setup = tmp_path_factory.mktemp("run"), setup_of(MODEL, 0.3)
    record = Run(dataclasses.replace(tiny_run.config, model=MODEL, mtp_weight=0.3), "")
    write_run(Folder(folder), record)
    abstract = abstract_weights(setup)
    random = jax.device_put(random_arrays(setup.blueprint), {name: like.sharding for name, like in abstract.items()})
    golden = random | read_weights(find_weights(str(GOLDEN["mxfp4"])), abstract)
    for step, arrays in enumerate([random, golden], start=1):
        state = TrainState(arrays, {}, collections.namedtuple("Optimizer", "count")(arrays["final_norm.gain"]))
        checkpoints.start_saving(Folder(folder), step, state, record.to_json(), 600).result()
    return folder


def test_both_precisions_give_the_golden_logits():
    np.testing.assert_equal(arrays_of(GOLDEN["mxfp4"]), arrays_of(GOLDEN["bfloat16"]))
    expected = load_file(DATA / "golden/expected.safetensors")
    assert_close(k3jax.load(GOLDEN["mxfp4"])(expected["text.input_ids"]), expected["text.logits"], 1e-4)


@pytest.mark.parametrize("experts", GOLDEN)
def test_import_then_export_returns_the_same_values(run, tmp_path, experts):
    said = convert([str(run), str(tmp_path), f"--experts={experts}", "--shard_gb=3e-4"])
    assert "step 2 of" in said
    assert "multi-token prediction" in said
    assert_like_golden(tmp_path, experts)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert find_weights(str(tmp_path)).model == MODEL
    written, golden = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, GOLDEN["bfloat16"]))
    for section in ("text_config", "vision_config"):
        differing = {name for name, value in golden[section].items() if written[section].get(name) != value}
        assert differing <= {"bos_token_id", "eos_token_id", "pad_token_id"}


@pytest.mark.parametrize(("source", "experts"), [("mxfp4", "bfloat16"), ("bfloat16", "mxfp4")])
def test_a_release_changes_precision_and_none_of_its_code_runs(tmp_path, source, experts):
    folder = tmp_path / "links"  # as in Hugging Face's cache
    folder.mkdir()
    for file in GOLDEN[source].glob("model*"):
        (folder / file.name).symlink_to(file)
    settings = json.loads((GOLDEN[source] / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    k3jax.load(folder)
    convert([str(folder), str(tmp_path / "checkpoints/out"), f"--experts={experts}"])
    assert_like_golden(tmp_path / "checkpoints/out", experts)
    assert json.loads((tmp_path / "checkpoints/out/config.json").read_text())["auto_map"] == settings["auto_map"]
    assert (tmp_path / "checkpoints/out/own.py").exists()
    assert not (tmp_path / "ran").exists()


def test_k3_is_written_as_it_was_released():
    tensors = writing.plan_tensors(Blueprint(PRESETS["k3"].model, Compute(), mtp_weight=0.3), as_mxfp4=True)
    counts = collections.Counter(
        (re.sub(r"(layers|blocks)\.\d+", r"\1.{i}", re.sub(r"experts\.\d+", "experts.{e}", name)), spec)
        for tensor in tensors
        for name, spec in tensor.specs.items()
    )
    rows = [f"{name}\t{n}\t{'x'.join(map(str, spec.shape))}\t{spec.dtype}" for (name, spec), n in counts.items()]
    assert sorted(rows) == sorted((DATA / "released_tensors.tsv").read_text().splitlines()[1:])
    assert sum(tensor.size for tensor in tensors) == 1_560_860_324_864


def test_weights_bring_their_preset(run, tmp_path):
    def config_from(weights):
        return parse_command(["--config=8k_stage.py", f"--workdir={tmp_path}/new", f"--start.weights={weights}"])[0]

    def config_of(model):
        (tmp_path / "config.json").write_text(json.dumps(with_experts(make_config(model, 0), mxfp4=True)))
        return config_from(tmp_path)

    k3, medium = PRESETS["k3"], PRESETS["medium"]
    config = config_of(k3.model)
    assert (config.preset, config.model, config.budget) == ("k3", k3.model, k3.budget)
    assert (config.optimizer.peak_lr, config.mtp_weight) == (k3.peak_lr, 0.3)
    other = dataclasses.replace(medium.model, layers=30, vocab_size=1000)
    config = config_of(dataclasses.replace(other, vision=None))
    assert (config.preset, config.model, config.budget) == (None, other, medium.budget)
    config = config_from(run / "checkpoints/1")
    assert (config.model, config.budget) == (MODEL, tiny_run.config.budget)
    assert config.mtp_weight == 0.3


def test_mxfp4_rounds_to_the_nearest_code_and_keeps_what_it_decoded():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(50, 96)) * 10.0 ** rng.uniform(-20, 20, (50, 1))).astype(np.float32)
    values[0], values[1] = 0, np.tile(np.arange(-8, 24) / 4, 3)  # every tie
    packed, scales = mxfp4.encode(values)
    scale = np.repeat(2.0 ** (scales - 127.0), 32, axis=1)
    nearest = np.clip(values / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64) * scale
    np.testing.assert_array_equal(unpack(packed, scales), nearest)
    largest = np.abs(values / scale)[1:].reshape(-1, 32).max(axis=1)
    assert 3.5 <= largest.min() <= largest.max() < 7

    packed = rng.integers(256, size=(400, 48), dtype=np.uint8) & rng.integers(256, size=(400, 1), dtype=np.uint8)
    scales = rng.integers(253, size=(400, 3), dtype=np.uint8)
    np.testing.assert_array_equal(decoded := mxfp4.decode(packed, scales), unpack(packed, scales))
    np.testing.assert_array_equal(unpack(*mxfp4.encode(decoded)), decoded)


@pytest.mark.parametrize("kind", ["release", "run"])
def test_weights_come_in_any_sharding_and_type(run, kind):
    mesh, rng, expected = jax.make_mesh((2, 2), ("x", "y")), np.random.default_rng(0), arrays_of(GOLDEN["bfloat16"])

    def like(array):
        spec = [None] * array.ndim
        for axis, name in zip(rng.permutation(np.flatnonzero(np.remainder(array.shape, 2) == 0)), "xy", strict=False):
            spec[axis] = name
        dtype = ml_dtypes.bfloat16 if array.ndim > 3 else np.float32
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    abstract = {name: like(x) for name, x in expected.items() if kind == "release" or name.startswith("stacks.2")}
    arrays = read_weights(find_weights(str(run if kind == "run" else GOLDEN["mxfp4"])), abstract)
    assert arrays.keys() == abstract.keys()
    for name, array in arrays.items():
        assert array.dtype == abstract[name].dtype
        assert array.sharding.is_equivalent_to(abstract[name].sharding, array.ndim)
        np.testing.assert_array_equal(array, expected[name].astype(array.dtype), name)


@pytest.mark.slow
def test_each_host_reads_only_its_part_of_a_bucket(home, gcs):
    for file in GOLDEN["mxfp4"].iterdir():
        gcs.put(f"release/{file.name}", file.read_bytes())
    variables = environment(home, JAX_NUM_CPU_DEVICES="2", **two_hosts(), **gcs.variables)
    command = [sys.executable, Path(__file__).parent / "importing_hosts.py", "gs://bucket/release", GOLDEN["bfloat16"]]
    hosts = [subprocess.Popen(command, env=variables | {"K3JAX_HOST": n}, stdout=subprocess.PIPE) for n in "01"]
    try:
        read = [int(host.communicate(timeout=600)[0].split()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    total = sum(tensor.nbytes for tensor in tensors_of(GOLDEN["mxfp4"]).values())
    assert sum(read) >= total
    assert max(read) < 0.55 * total  # both need all vectors


@pytest.mark.slow
def test_a_run_goes_from_bucket_to_bucket_and_a_failed_upload_leaves_nothing(run, gcs, tmp_path):
    for file in filter(Path.is_file, run.rglob("*")):
        gcs.put(f"run/{file.relative_to(run)}", file.read_bytes())
    gcs.fault = lambda method, name: 403 if name == f"refused/{INDEX_FILE}" and method == "POST" else None
    code = (
        "from k3jax import convert, large_files; large_files.UPLOAD_BYTES = 2**18; "  # several requests a shard
        "print([convert.main(['gs://bucket/run', f'gs://bucket/{name}']) for name in ('out', 'out', 'refused')])"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | gcs.variables, capture_output=True, text=True
    )
    assert result.stdout.endswith("[0, 2, 1]\n"), result.stderr
    assert "gs://bucket/out is not empty" in result.stderr
    assert not gcs.names("refused")
    assert_like_golden(gcs.download("out", tmp_path), "bfloat16")


def test_a_text_only_run_is_served_with_its_biases_and_tokenizer(whole, tmp_path):
    convert([str(whole), str(tmp_path)])
    assert "vision_config" not in json.loads((tmp_path / "config.json").read_text())
    saved, exported = checkpoint(whole)["model"], arrays_of(tmp_path)
    assert saved.keys() == exported.keys()
    for name, array in saved.items():
        is_exact = name.endswith(("bias", "taps", "log_decay_rate", "out_norm.gain"))
        np.testing.assert_array_equal(exported[name], array if is_exact else array.astype(ml_dtypes.bfloat16), name)
    assert all(array.any() for name, array in saved.items() if name.endswith("ffn.bias"))

    text, tokenizer = (
        "def é(中):\n\t<0x41> 🙂",
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).compile(),
    )
    assert tokenizer.encode(text).ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert isinstance(load_tokenizer(str(tmp_path)), Bytes)


def test_a_run_s_tokenizer_goes_with_it(run, tmp_path):
    ranks = tmp_path / "tiktoken.model"
    ranks.write_text("".join(f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)))
    copy = Folder(shutil.copytree(run, tmp_path / "run"))
    write_run(copy, dataclasses.replace(read_run(copy), tokenizer=store_tokenizer(copy, load_tokenizer(str(ranks)))))
    convert([str(copy), str(tmp_path / "out")])
    assert (tmp_path / "out/tiktoken.model").read_bytes() == ranks.read_bytes()
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == 257


@pytest.mark.slow
def test_a_run_continues_from_imported_weights_with_their_loss(home, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FLOAT32_ENDINGS", "")  # all, so that no rounding hides a small fault
    convert([f"{whole}/checkpoints/7", str(tmp_path / "out")])
    train(home, tmp_path / "run", f"--start.weights={tmp_path}/out", "--start.stage=long", "--stop_after_steps=8")
    assert metrics(tmp_path / "run") == [row for row in metrics(whole) if row["step"] == 8]
    tokens = [list(b"1 and 1 make 2.")]
    np.testing.assert_array_equal(k3jax.load(tmp_path / "out")(tokens), k3jax.load(whole / "checkpoints/7")(tokens))


@pytest.mark.slow
def test_a_part_that_one_side_lacks_starts_afresh_or_is_left_out(run, whole, tmp_path, capsys):
    def start(weights, model, mtp_weight):
        config = dataclasses.replace(
            tiny_run.config, model=model, mtp_weight=mtp_weight, start=Start(weights=str(weights))
        )
        arrays = first_weights(setup_of(model, mtp_weight), checked(config), seed=0)
        assert arrays.keys() == abstract_weights(setup_of(model, mtp_weight)).keys()
        return jax.device_get(arrays), capsys.readouterr()

    text_only = {name: x for name, x in arrays_of(GOLDEN["mxfp4"]).items() if not name.startswith("vision.")}
    for weights in (GOLDEN["mxfp4"], run):
        arrays, said = start(weights, dataclasses.replace(MODEL, vision=None, residual_block=3), 0.0)
        np.testing.assert_equal(arrays, text_only)
        assert "This run has no vision tower" in said.out
        assert ("This run has no multi-token prediction" in said.out) == (weights == run)
        assert "model.residual_block is 4" in said.err

    convert([str(whole), str(tmp_path)])
    arrays, said = start(tmp_path, dataclasses.replace(find_weights(str(whole)).model, vision=MODEL.vision), 0.3)
    assert "has no vision tower, so this run's starts afresh" in said.out
    assert "has no multi-token prediction, so this run's starts afresh" in said.out
    np.testing.assert_equal({name: arrays[name] for name in arrays_of(tmp_path)}, arrays_of(tmp_path))
    assert arrays["vision.embedding"].std() == pytest.approx(0.02, rel=0.05)
    assert all(array.any() for name, array in arrays.items() if name.startswith("mtp.") and name.endswith("gain"))


def test_a_tower_with_other_heads_of_the_same_shapes_gets_a_warning(capsys):
    model = dataclasses.replace(MODEL, vision=dataclasses.replace(MODEL.vision, heads=4, head_width=8))
    config = dataclasses.replace(tiny_run.config, model=model, start=Start(weights=str(GOLDEN["mxfp4"])))
    first_weights(setup_of(model), checked(config), seed=0)
    assert "model.vision.heads is 2" in capsys.readouterr().err


def test_first_weights_of_another_shape_are_named(run):
    model = dataclasses.replace(MODEL, vision=dataclasses.replace(MODEL.vision, mlp_width=41))
    for weights, message in [
        (GOLDEN["mxfp4"], r"mlp.fc1.weight: .*\(24, 40\).*\(24, 41\)"),
        (run, r"40, 24\).*41, 24\)"),
    ]:
        with pytest.raises(UserError, match=message):
            checked(dataclasses.replace(tiny_run.config, model=model, start=Start(weights=str(weights))))
