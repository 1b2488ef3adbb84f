"""Damaged weights, options that we lack, bad destinations, and conversions that are cut short."""

import functools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from releases import GOLDEN, assert_like_golden
from running import snapshot
from safetensors.numpy import load_file, save_file

from k3jax.convert import convert, main
from k3jax.errors import UserError
from k3jax.hf import writing
from k3jax.hf.config import read_config
from k3jax.hf.shards import INDEX_FILE
from k3jax.storage import Folder

pytestmark = pytest.mark.usefixtures("small_pieces")

SHARD = "model-00002-of-000003.safetensors"
LAYER = "language_model.model.layers.5"
EXPERT = f"{LAYER}.block_sparse_moe.experts.3.w2.weight"


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(GOLDEN["mxfp4"], tmp_path / "release")


def edit_tensors(change):
    def damage(folder):
        for file in folder.glob("*.safetensors"):
            if f"{EXPERT}_packed" in (tensors := load_file(file)):
                change(tensors)
                save_file(tensors, file)

    return damage


def edit_file(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def replace_tensor(name, change):
    return edit_tensors(lambda tensors: tensors.update({name: change(tensors[name])}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is named in .* but missing"),
        (lambda folder: (folder / INDEX_FILE).unlink(), f"has neither model.safetensors nor {INDEX_FILE}"),
        (lambda folder: (folder / "config.json").unlink(), "neither run.json nor config.json"),
        (edit_file(SHARD, lambda content: content[:-1]), f"{SHARD} is damaged .*408623 bytes.* 408624"),
        (edit_file(SHARD, lambda content: content[:100]), f"{SHARD} is damaged"),
        (edit_file(SHARD, lambda content: b""), f"{SHARD} is damaged"),
        (edit_file(SHARD, lambda content: content.replace(b'"shape"', b'"\xffhape"', 1)), f"{SHARD} is damaged"),
        (edit_file(SHARD, lambda content: content.replace(b"[96,48]", b"[96,47]", 1)), "offsets of .* do not fit"),
        (edit_file(SHARD, lambda content: b"version https://git-lfs"), f"{SHARD} is only a Git LFS pointer"),
        (edit_file(INDEX_FILE, lambda content: content[:99]), f"{INDEX_FILE} is not JSON"),
        (edit_file(INDEX_FILE, lambda content: content.replace(b'"model-', b'"../release/model-')), "but missing"),
        (replace_tensor(f"{LAYER}.self_attn.A_log", lambda x: x + 1), "5.self_attn.A_log: .* other than zero"),
        (replace_tensor(f"{LAYER}.self_attn.A_log", lambda x: x[:1]), r"A_log: .*\(1,\).*\(2,\)"),
        (replace_tensor(f"{EXPERT}_scale", lambda x: x | 255), f"{EXPERT}: .* not finite"),
        (replace_tensor(f"{EXPERT}_scale", np.float32), f"{EXPERT}_scale: .* F32, but it should be U8"),
        (replace_tensor(f"{EXPERT}_scale", np.int8), f"{EXPERT}_scale: .* as I8"),
        (replace_tensor(f"{EXPERT}_scale", np.ravel), rf"{EXPERT}_scale: .*\(64,\).*\(32, 2\)"),
        (edit_tensors(lambda tensors: tensors.pop(f"{EXPERT}_scale")), rf"{EXPERT}_scale: .*no such weight.*\(32, 2\)"),
        (edit_tensors(lambda tensors: tensors.update(more=np.zeros(3, "f4"))), r"more: .*\(3,\).*no such weight"),
        (
            edit_tensors(lambda tensors: tensors.update({"mm_projector.post_norm.weight": np.zeros(48, "f4")})),
            "both in",
        ),
    ],
)
def test_a_damaged_release_is_named_and_leaves_nothing(release, tmp_path, capsys, damage, message):
    damage(release)
    assert main([str(release), str(tmp_path / "out")]) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "llama"),
        ("tie_word_embeddings", True),
        ("text_config.hidden_size", "48"),
        ("text_config.num_hidden_layers", 10**12),
        ("text_config.num_experts_per_token", 8),
        ("text_config.num_shared_experts", 0),
        ("text_config.q_lora_rank", None),
        ("text_config.num_key_value_heads", 1),
        ("text_config.num_nextn_predict_layers", 1),
        ("text_config.mla_use_output_gate", ...),
        ("text_config.rope_scaling", {"factor": 2}),
        ("text_config.linear_attn_config.full_attn_layers", [3, 8, 9]),
        ("text_config.linear_attn_config.gate_lower_bound", None),
        ("text_config.quantization_config.format", "nvfp4-pack-quantized"),
        ("text_config.quantization_config.config_groups.group_0.weights.group_size", 16),
        ("vision_config.qkv_hidden_size", 33),
        ("vision_config.init_pos_emb_width", 6),
        ("vision_config.activation_func", "gelu"),
    ],
)
def test_an_option_that_we_lack_is_named(name, value):
    settings, (*sections, field) = json.loads((GOLDEN["mxfp4"] / "config.json").read_text()), name.split(".")
    section = functools.reduce(dict.get, sections, settings)
    section.pop(field) if value is ... else section.update({field: value})
    with pytest.raises(UserError, match=field):
        read_config(json.dumps(settings).encode(), "config.json")


def test_bad_destinations_and_flags_change_nothing(release, whole, tmp_path):
    Folder(tmp_path / "run").write("run.json", (whole / "run.json").read_bytes())
    before = snapshot(tmp_path)
    for arguments, message in [
        ([release, release], "is not empty"),
        ([release, release / SHARD], "is a file"),
        ([release, release / SHARD / "out"], f"{SHARD} is a file"),
        ([release / SHARD, tmp_path / "out"], "is a file; name the folder"),
        ([whole / "checkpoints/5", tmp_path / "out"], "is no complete checkpoint"),
        ([whole, tmp_path / "out", "--experts=mxfp4"], r"latent_width to be a multiple of 32 \(got 14\)"),
        ([release, tmp_path / "out", "--experts=int4"], "--experts"),
        ([release, tmp_path / "out", "--shard_gb=nan"], "--shard_gb"),
        ([release, tmp_path / "run/checkpoints/12/hf"], "among the checkpoints that the run .*run deletes"),
        ([release, ""], "DESTINATION is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            convert(list(map(str, arguments)))
    assert snapshot(tmp_path) == before


def test_a_conversion_that_is_killed_never_passes_for_a_model(release, tmp_path, monkeypatch):
    """The folder is looked at after each write, as a kill would leave it."""
    out, seen = tmp_path / "out", []

    def watched(write):
        def write_and_look(folder, name, content):
            write(folder, name, content)
            seen.append(name)
            if name != "unfinished.txt":
                assert (out / "config.json").exists() == (name == "config.json")
                for arguments in ([out, tmp_path / "other"], [release, out]):
                    with pytest.raises(UserError, match="still running or was killed"):
                        convert(list(map(str, arguments)))

        return write_and_look

    for method in ("write", "write_stream"):
        monkeypatch.setattr(writing.LargeFiles, method, watched(getattr(writing.LargeFiles, method)))
    convert([str(release), str(out), "--shard_gb=1e-3"])
    assert seen[2:] == [INDEX_FILE, "config.json", "unfinished.txt"]
    assert_like_golden(out, "bfloat16")


@pytest.mark.parametrize("how", ["flipped", "cut", "deleted"])
def test_a_damaged_checkpoint_is_never_exported(whole, tmp_path, capsys, how):
    copy = shutil.copytree(whole, tmp_path / "run")
    file = max(filter(Path.is_file, (copy / "checkpoints/12/model").rglob("*")), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink() if how == "deleted" else file.write_bytes(content if how == "flipped" else content[:1000])
    with pytest.raises(UserError, match="checkpoints/12 is damaged"):
        convert([f"{copy}/checkpoints/12", str(tmp_path / "out")])
    assert "step 10 of" in convert([str(copy), str(tmp_path / "out")])
    assert "falling back to step 10" in capsys.readouterr().err
