"""Kernels and whole steps, compiled for GPUs and lowered for TPUs that are not there."""

import dataclasses
import math
import re
import subprocess

import jax
import pytest
from helpers import TPU_KINDS, needs_toolchain, slow, tpu_mesh

from k3jax.config import PRESETS, Compute, Optimizer
from k3jax.data.patches import Capacity
from k3jax.model.blueprint import Blueprint
from k3jax.model.layer import Layer
from k3jax.parallel.mesh import MESH_AXES, Degrees, make_mesh
from k3jax.planning.absent import absent_gpus, compilable
from k3jax.planning.chips import CHIPS
from k3jax.training.hardware import compiler_options
from k3jax.training.programs import trace_training
from k3jax.training.state import Setup
from pallas_kernels import trials
from pallas_kernels.check import values_and_gradients
from pallas_kernels.platform import compiling_for

pytestmark = needs_toolchain

# A dense KDA layer, and an MLA layer with experts. No other axis has 44 entries.
MODEL = dataclasses.replace(PRESETS["small"].model, layers=2, experts=44)
TOKENS, PATCHES = 8192, Capacity(total=50_000, item=5120)
DEFAULT = Compute()


def gpu_mesh(chip):
    return make_mesh(Degrees(), absent_gpus(CHIPS[chip], 1))


def trace_step(model, mesh, compute=DEFAULT, multimodal=False):
    """A multimodal step also has multi-token prediction."""
    setup = Setup(Blueprint(model, compute, 0.3 * multimodal), Optimizer(peak_lr=1e-3), mesh, "layer")
    return trace_training(setup, (1, mesh.size, TOKENS), PATCHES if multimodal else None)


def triton_kernels(trial, chip, folder, monkeypatch):
    """Compiles each kernel of a forward and backward pass. Yields its name, shared memory and spilled bytes."""
    import jax_triton
    import triton

    calls, capability = {}, CHIPS[chip].capability

    def overhear(*inputs, kernel, out_type, grid, name, compute_capability, num_warps, num_stages, **constants):
        assert compute_capability == capability
        options = {"num_warps": num_warps, "num_stages": num_stages}
        calls[name, str(constants)] = kernel, [*inputs, *out_type], constants, options
        return [jax.numpy.zeros(out.shape, out.dtype) for out in out_type]

    monkeypatch.setattr(jax_triton, "triton_call", overhear)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    with compiling_for(gpu_mesh(chip)):
        jax.eval_shape(lambda: values_and_gradients(trial, "triton", False, *trial.cases()[0]))
    jax.clear_caches()  # of the traces with that stand-in
    for kernel, arrays, constants, options in calls.values():
        types = [triton.runtime.jit.mangle_type(triton.runtime.jit.MockTensor(x.dtype.name)) for x in arrays]
        signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arrays))}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options)
        (folder / "kernel.ptx").write_text(compiled.asm["ptx"])
        assert "mma" in compiled.asm["ptx"]  # tensor cores
        architecture = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        command = ["ptxas", "-v", f"-arch={architecture}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
        yield kernel.__name__, compiled.metadata.shared, int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize(
    ("chip", "heads", "dtype", "launches"),
    [
        slow("a100", 96, "bfloat16", 6),  # the forward scan comes with and without its records
        ("h100", 96, "bfloat16", 6),
        slow("h100", 8, "bfloat16", 8),  # with spans
        slow("h100", 96, "float16", 6),
        slow("b200", 96, "bfloat16", 6),
    ],
)
def test_triton_kda_compiles_and_fits(chip, heads, dtype, launches, tmp_path, monkeypatch):
    trial = trials.kda_trial(trials.Sizes(tokens=2**18, heads=heads, dtype=dtype))
    kernels = list(triton_kernels(trial, chip, tmp_path, monkeypatch))
    assert len(kernels) == launches
    for name, shared, spilled in kernels:
        assert shared <= (99 if chip == "a100" else 227) * 1024, name  # 99 KiB also serves the smaller GPUs
        if (chip, dtype) == ("h100", "bfloat16"):
            assert spilled == 0, name


@pytest.mark.parametrize(("chip", "dtype"), [("a100", "bfloat16"), slow("h100", "float32")])
def test_triton_attention_compiles_and_fits(chip, dtype, tmp_path, monkeypatch):
    trial = trials.attention_trial(trials.Sizes(tokens=TOKENS, dtype=dtype))
    shared = [shared for _, shared, _ in triton_kernels(trial, chip, tmp_path, monkeypatch)]
    assert len(shared) == 3
    assert max(shared) <= (163 if chip == "a100" else 99) * 1024


def assert_sparse(text, model):
    """No array has an axis for each expert and also a token's worth of channels, or is square in tokens or patches."""
    shapes = {tuple(map(int, re.split("[,x]", sizes))) for sizes in re.findall(r"[\[<](\d+(?:[,x]\d+)+)[\]x]", text)}
    assert any(model.experts in shape for shape in shapes)
    for shape in shapes:
        if model.experts in shape and {TOKENS, TOKENS * model.experts_per_token} & set(shape):
            assert math.prod(shape) <= TOKENS * model.experts * 16, shape
        assert shape.count(TOKENS) < 2, shape
        assert sum(size % PATCHES.item == 0 for size in shape) < 2, shape


@pytest.mark.parametrize("chip", ["h100", slow("a100"), slow("b200")])
def test_the_step_compiles_for_a_gpu_with_all_kernels(chip):
    mesh = gpu_mesh(chip)
    with compiling_for(mesh):
        lowered = trace_step(MODEL, mesh, compilable(DEFAULT, CHIPS[chip]), multimodal=chip == "h100").lower()
        options = compiler_options()
    text = lowered.compile(options).as_text()
    calls = "\n".join(line.split("backend_config")[0] for line in text.splitlines() if "custom_call_target" in line)
    for scope, target in [
        ("kda_core", "triton_kernel_call"),
        ("convolution", "triton_kernel_call"),
        ("mix", "triton_kernel_call"),
        ("attention_core", "mosaic_gpu" if chip == "h100" else "triton_kernel_call"),
        ("experts", "mosaic_gpu" if chip == "h100" else "triton_kernel_call"),
    ]:
        assert sum(scope in line and target in line for line in calls.splitlines()) >= 3, (scope, target)
    assert bool(re.search(r"[/(]vision[/)]", text)) == (chip == "h100")  # its scope: the weights are in all three
    assert sum("vision" in line and "triton_kernel_call" in line for line in calls.splitlines()) >= 3 * (chip == "h100")
    assert not [line for line in text.splitlines() if "router" in line and " sort(" in line]
    assert_sparse(text, MODEL)


@pytest.mark.parametrize("remat", ["none", "layer"])
def test_no_layer_copies_the_residual_blocks(remat, monkeypatch):
    def through_one_mix(layer, stream, number, *_):
        block, anew = number // 4, number % 4 == 0
        x, stream = layer.ffn_mix(layer.ffn_norm, stream.store(block, anew), block + 1 - anew, DEFAULT)
        return stream.add(jax.numpy.tanh(x), anew), (None, None)

    monkeypatch.setattr(Layer, "__call__", through_one_mix)
    blueprint, mesh = Blueprint(dataclasses.replace(MODEL, layers=12, residual_block=4), DEFAULT), gpu_mesh("h100")

    def loss(arrays, x):
        return blueprint.assemble(arrays).encode(x, None, remat=remat)[0].astype("float32").sum()

    def like(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    arrays = {name: like(x.shape, x.dtype) for name, x in blueprint.variables.items()}
    with compiling_for(mesh):
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(arrays, like((1, TOKENS, MODEL.width), "bfloat16"))
        text = lowered.compile(compiler_options()).as_text()
    blocks = rf"\[3,1,{TOKENS},{MODEL.width}\]\S*"
    assert re.search(blocks, text)
    assert len(re.findall(rf"{blocks} copy\(", text)) <= 1


def test_the_sparsity_check_catches_a_dense_expansion():
    mesh = gpu_mesh("h100")
    shapes = [((TOKENS * 4, 512), "bfloat16"), ((44, 512, 512), "bfloat16"), ((44,), "int32")]
    arguments = [jax.ShapeDtypeStruct(*shape, sharding=jax.NamedSharding(mesh, jax.P())) for shape in shapes]
    with pytest.raises(AssertionError, match="44"):
        assert_sparse(jax.jit(jax.lax.ragged_dot).lower(*arguments).compile().as_text(), MODEL)


@pytest.mark.parametrize("kind", [kind if kind == "TPU v5p" else slow(kind) for kind in TPU_KINDS])
def test_the_step_lowers_for_a_tpu_with_all_kernels(kind):
    model, mesh = MODEL, tpu_mesh(kind, Degrees(replica=2, fsdp=4).sizes, MESH_AXES)
    with compiling_for(mesh):
        text = trace_step(model, mesh, multimodal=kind == "TPU v5p").lower(lowering_platforms=("tpu",)).as_text()
    kernels = " ".join(re.findall(r'@tpu_custom_call.*kernel_name = "(.*?)"', text))
    for name in (
        "kda_forward",
        "kda_backward",
        "splash_mha_fwd",
        "splash_mha_dkv",
        "gmm",
        "tgmm",
        "lce_fwd",
        "lce_bwd",
    ):
        assert re.search(rf"\b\w*{name}", kernels), (name, kernels)
    assert "top_k" not in text
    scattered = re.findall(r'"stablehlo.scatter".*?\}\) : \(.*?, .*?, tensor<(.*?)>\)', text, re.DOTALL)
    assert [shape for shape in scattered if re.search("8192|32768", shape)] == ["8192x1024xf32"]  # embedding rows
    mirrored = [line for line in text.splitlines() if "@tpu_custom_call" in line and f"x{2 * PATCHES.item}x" in line]
    assert bool(mirrored) == (kind == "TPU v5p")
    assert_sparse(text, model)
