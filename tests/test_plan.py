"""The planner's choices and formulas, against compiled programs."""

import dataclasses
import json
import math
import subprocess
import sys

import jax
import pytest
import tiny_run
from helpers import needs_toolchain, slow, tpu_mesh
from tiny_run import TINY

from k3jax.config import PRESETS, Compute, Optimizer
from k3jax.config.loading import read_config_file, resolve
from k3jax.config.timeline import Timeline
from k3jax.data.patches import Capacity
from k3jax.errors import UserError
from k3jax.model.blueprint import Blueprint
from k3jax.model.kda import KDA
from k3jax.parallel.experts import round_size
from k3jax.parallel.mesh import CONTEXT, MESH_AXES, Degrees, make_mesh
from k3jax.parallel.placement import Placement
from k3jax.plan import plan
from k3jax.planning.absent import absent_gpus
from k3jax.planning.candidates import Wishes, placements
from k3jax.planning.chips import CHIPS, CPU, GIB, Cluster, find_chip
from k3jax.planning.compiled import device_bytes, sent_bytes
from k3jax.planning.estimates import Estimator
from k3jax.planning.planner import Planner
from k3jax.training.fitting import fit_without_data
from k3jax.training.hardware import compiler_options
from k3jax.training.placing import check_other_programs, place_stages
from k3jax.training.programs import Programs, trace_training
from k3jax.training.state import Setup
from k3jax.weights import Initializer
from pallas_kernels.platform import compiling_for

OPTIMIZER = Optimizer(peak_lr=1e-3)


def planner_for(preset, hardware, devices, file="1m_stage.py", fitted=False, **settings):
    config = resolve(read_config_file(file), PRESETS[preset], settings)
    if fitted:
        config = fit_without_data(config)
    blueprint = Blueprint(config.model, Compute(dtype="bfloat16"), config.mtp_weight)
    planner = Planner(config, blueprint, Cluster.of(CHIPS[hardware], devices))
    return planner, Timeline(config).phases


@pytest.fixture(scope="module")
def pod():
    return planner_for("k3", "h100", 1024)


@pytest.mark.slow
@needs_toolchain
def test_the_1m_stage_of_k3_compiles_for_1024_h100s_within_72_gib():
    command = [sys.executable, "-m", "k3jax.plan", "--config=1m_stage.py", "--model=k3", "--hardware=h100"]
    result = subprocess.run([*command, "--devices=1024", "--json", "--stage=1m"], capture_output=True, check=True)
    report = json.loads(result.stdout)
    (stage,) = report["stages"]
    assert (report["text_parameters"], report["vision_parameters"]) == (2_779_484_476_000, 447_358_976)
    assert (stage["seq_len"], stage["fits"], stage["memory_source"]) == (2**20, True, "compiled")
    assert stage["patches_per_device"] > 0
    assert report["mtp_weight"] == 0.3
    assert 3 * 4 * report["parameters"] / 1024 < stage["bytes_per_device"] <= 72 * GIB
    assert 2**22 <= stage["batch_tokens"] <= 2**25
    assert 1 / 1.2 < stage["compiled_bytes_sent"] / sum(stage["bytes_sent_by_link"].values()) < 1.2


@pytest.mark.slow
@needs_toolchain
@pytest.mark.parametrize("stage", range(4))
def test_every_stage_of_k3_traces_at_full_size_for_a_tpu_pod(stage):
    """The four stage files differ only in where they stop. The longest stage is also lowered."""
    assert len({read_config_file(f"{name}_stage.py").stages for name in ("8k", "64k", "256k", "1m")}) == 1
    planner, phases = planner_for("k3", "v5p", 1024, fitted=True)
    choice = planner.choose(phases[stage])
    placement = choice.estimate.placement
    mesh = tpu_mesh("TPU v5p", placement.degrees.sizes, MESH_AXES)
    with compiling_for(mesh):
        setup = Setup(planner.estimate.blueprint, OPTIMIZER, mesh, placement.remat)
        traced = trace_training(setup, placement.shape, placement.patches)
        assert choice.refusal is None
        assert math.prod(placement.shape) == phases[stage].batch_tokens
        assert placement.patches
        assert traced.out_info[1]["loss"].shape == traced.out_info[1]["mtp_loss"].shape == ()
        if stage == 3:
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert all(name in text for name in ("kda_backward", "splash_mha_dkv", "tgmm", "collective_permute"))


@needs_toolchain
def test_the_state_of_k3_changes_mesh_without_being_gathered(pod):
    programs = Programs(pod[0].estimate.blueprint, OPTIMIZER, absent_gpus(CHIPS["h100"], 1024))
    source, target = (Placement(d, "layer", 8192, 1, 1) for d in (Degrees(1, 16, 1, 64), Degrees(1, 4, 256, 128)))
    moves = programs.compile_resharding(source, target)
    assert 4 * GIB < device_bytes(next(iter(moves.values())).result()) < 16 * GIB  # a stack of 2.4 GiB a device
    programs.close()


@pytest.mark.slow
def test_evaluation_and_the_change_of_mesh_are_checked_at_the_start():
    settings = {"stages.short.mesh.fsdp": 8, "stages.long.mesh.replica": 8}
    config = resolve(read_config_file(tiny_run.__file__), PRESETS["nano"], settings)
    blueprint = Blueprint(config.model, Compute())
    choices, programs = place_stages(config, blueprint, Timeline(config), done=0)
    check_other_programs(config, choices, programs, GIB)
    with pytest.raises(UserError, match=r"evaluating stage short needs .*try --stages.short.micro_batch_tokens=16"):
        check_other_programs(config, choices, programs, 1000)
    last = list(choices)[-1]
    choices[last].estimate.memory["weights"] = GIB
    with pytest.raises(UserError, match=r"moving the state to the mesh of stage long .*--stages.short.mesh.replica=8"):
        check_other_programs(config, choices, programs, GIB)


@pytest.mark.slow
@needs_toolchain
def test_a_kda_layer_s_memory_is_flat_from_2_to_64_shards():
    layer = jax.eval_shape(lambda: KDA(PRESETS["small"].model, Initializer(jax.random.key(0), 0.02)))

    def memory(context):
        mesh, spec = make_mesh(Degrees(context=context), absent_gpus(CHIPS["h100"], context)), jax.P(None, CONTEXT)
        gradient = jax.grad(lambda layer, x, starts: layer(x, starts, Compute()).sum(dtype="float32"), (0, 1))
        mapped = jax.shard_map(
            gradient, mesh=mesh, in_specs=(jax.P(), spec, spec), out_specs=(jax.P(), spec), check_vma=False
        )
        x, starts = (
            jax.ShapeDtypeStruct((1, 8192 * context, *rest), dtype, sharding=jax.NamedSharding(mesh, spec))
            for rest, dtype in [((1024,), "bfloat16"), ((), "int32")]
        )
        with compiling_for(mesh):
            return device_bytes(jax.jit(mapped).lower(layer, x, starts).compile(compiler_options()))

    assert memory(64) == pytest.approx(memory(2), rel=0.05)


@pytest.mark.parametrize(
    ("degrees", "remat"),
    [slow(Degrees(2, 4), "none"), slow(Degrees(context=8), "layer"), (Degrees(1, 2, 1, 4), "layer")],
    ids=str,
)
def test_the_formula_gives_the_bytes_of_the_compiled_collectives(degrees, remat):
    blueprint = Blueprint(dataclasses.replace(TINY, layers=2, width=256, experts=8, expert_width=64), Compute())
    placement = Placement(degrees, remat, 2048 * degrees.context, 2, 1)
    program = Programs(blueprint, OPTIMIZER, jax.devices()).compile(trace_training, placement).result()
    formula = sum(Estimator(blueprint, CPU, muon=True)(placement).links.values())
    assert 1 / 1.2 < sent_bytes(program, round_size(2 * 2048, degrees.expert)[1]) / formula < 1.2


def test_the_fastest_placement_that_fits_is_chosen(pod):
    planner, phases = pod
    chosen = planner.choose(phases[1]).estimate
    wishes = Wishes.of(planner.config, phases[1].stage)
    faster = [
        e
        for e in map(planner.estimate, placements(planner.config, phases[1], wishes, planner.cluster))
        if e.seconds < chosen.seconds
    ]
    assert faster
    assert chosen.bytes <= 72 * GIB < min(estimate.bytes for estimate in faster)


def test_a_placement_that_compiles_too_large_gives_way(pod):
    planner, phases = pod
    first = planner.choose(phases[0])
    choice = planner.choose(phases[0], lambda placement: 1.2 * planner.estimate(placement).bytes)
    assert first.bytes * 1.2 > 72 * GIB >= choice.bytes
    assert choice.refusal is None
    assert "needs 80.0 GiB" in planner.choose(phases[0], lambda _: 80 * GIB).refusal


def test_a_stage_s_settings_outrank_the_run_s():
    planner, phases = planner_for(
        "small", "h100", 8, **{"mesh.context": 4, "stages.1m.mesh.context": 8, "stages.64k.remat": "offload"}
    )
    chosen = [planner.choose(phase).estimate.placement for phase in phases]
    assert [placement.degrees.context for placement in chosen] == [4, 4, 4, 8]
    assert chosen[1].remat == "offload" != chosen[0].remat


def test_stages_of_one_shape_share_their_room_for_patches_and_text_alone_has_none():
    budgets = {"stages.512.patches.row": 40, "stages.64.patches.row": 24, "compute.micro_batch_tokens": 2048}
    budgets["stages.2k.seq_len"] = 4096  # or it has that shape too
    planner, phases = planner_for("nano", "h100", 1, "quickstart.py", **budgets)
    rooms = [planner.choose(phase).estimate.placement.patches for phase in phases]
    assert rooms == [Capacity(total=32 * 24, item=40)] * 2 + [None] * 2
    planner, phases = planner_for("nano", "h100", 1, "quickstart.py", **budgets, **{"model.vision": "None"})
    assert planner.choose(phases[0]).estimate.placement.patches is None


def test_offloading_stays_within_the_host_s_memory():
    planner, phases = planner_for("k3", "h100", 1024, **{"compute.remat": "offload", "mesh.context": 8})
    with pytest.raises(
        UserError, match=r"stage 1m: offloading needs more than the 32.0 GiB.*try --stages.1m.mesh.context"
    ):
        planner.choose(phases[3])


def test_only_replicas_span_slices():
    planner, phases = planner_for("medium", "v6e", 1024)
    assert planner.choose(phases[3]).estimate.placement.degrees.replica % 4 == 0


def test_the_advice_of_a_refusal_works():
    planner, phases = planner_for("k3", "h100", 256)
    assert "it would fit on 1024 such devices" in planner.choose(phases[3]).refusal
    planner, phases = planner_for("large", "h100", 256, **{"mesh.context": 2})
    refusal = planner.choose(phases[3]).refusal
    assert refusal.startswith("stage 1m needs")
    name, value = refusal.partition("try --")[2].split("=")
    planner, phases = planner_for("large", "h100", 256, **{"mesh.context": 2, name: value})
    assert planner.choose(phases[3]).refusal is None


def test_the_plan_as_text_says_where_its_figures_come_from():
    text = plan(["--config=1m_stage.py", "--hardware=TPU-v5e", "--devices=4", "--quick"])
    assert text.startswith("small: ")
    assert all(part in text for part in ("estimated by formula", "estimated MFU", "Times assume", "network links"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--hardware=h1000", "did you mean h100"),
        ("--devices=0", "from 1 to"),
        ("--stage=1M", "names no stage"),
        ("--mesh.context=3", "stage 8k: context=3"),
    ],
)
def test_bad_flags_are_named(flag, message):
    with pytest.raises(UserError, match=message):
        plan(["--config=1m_stage.py", "--model=small", flag])


def test_a_chip_is_known_by_its_kind_or_the_name_in_it():
    kinds = {"NVIDIA H100 NVL": "h100", "NVIDIA GH200 480GB": "h200", "TPU v5 lite": "v5e", "NVIDIA RTX A1000": None}
    assert [find_chip(kind) for kind in kinds] == [CHIPS.get(name) for name in kinds.values()]
