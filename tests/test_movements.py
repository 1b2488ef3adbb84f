"""The count of a compiled program's traffic, and what the expert exchange must not move."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import needs_toolchain
from jax import lax

from benchmarks.movements import COMPUTED, MOVED, SENT, movements
from k3jax.config import PRESETS, Compute
from k3jax.model.moe import Experts
from k3jax.parallel.experts import round_size
from k3jax.parallel.mesh import EXPERT, Degrees, make_mesh
from k3jax.planning.absent import absent_gpus
from k3jax.planning.chips import CHIPS
from k3jax.training.hardware import compiler_options
from k3jax.weights import Initializer
from pallas_kernels.platform import compiling_for

X, ROW = jax.ShapeDtypeStruct((96, 640), jnp.float32), 640 * 4


def totals(function):
    program = jax.jit(function, donate_argnums=0).lower(X, 3).compile()
    found = list(movements(program.as_text(), rounds=0))
    return {kind: sum(each.bytes for each in found if each.kind == kind) for kind in (MOVED, COMPUTED)}, program


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x, _: x.T.astype(jnp.bfloat16), MOVED),
        (lambda x, at: lax.dynamic_slice_in_dim(x, at, 7), MOVED),
        (lambda x, _: jnp.tanh(x) * x, COMPUTED),
    ],
)
def test_one_fusion_has_the_bytes_that_xla_counts(function, kind):
    found, program = totals(function)
    assert found[kind] == sum(found.values()) == pytest.approx(program.cost_analysis()["bytes accessed"], rel=0.01)


def test_an_update_counts_its_own_bytes_in_each_trip_of_a_loop():
    def fill_rows(x, _):
        return lax.fori_loop(0, 50, lambda row, x: lax.dynamic_update_index_in_dim(x, jnp.ones(640), row, 0), x)

    assert totals(fill_rows)[0][MOVED] == pytest.approx(50 * ROW, rel=0.02)


@needs_toolchain
def test_the_exchange_neither_resends_rows_nor_casts_weights_in_each_round_nor_clears_its_output():
    tokens, chosen, width = 1024, 3, 256
    model = dataclasses.replace(PRESETS["small"].model, experts=20, latent_width=width, expert_width=384)
    experts = jax.eval_shape(lambda: Experts(model, Initializer(jax.random.key(0), 0.02)))
    mesh, spec = make_mesh(Degrees(expert=4), absent_gpus(CHIPS["h100"], 4)), jax.P(EXPERT)

    def loss(experts, *inputs):
        with jax.named_scope("experts"):
            return jnp.sum(experts(*inputs, Compute()) ** 2)

    mapped = jax.shard_map(jax.grad(loss, (0, 1, 3)), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    inputs = (
        jax.ShapeDtypeStruct((4 * tokens, columns), dtype, sharding=jax.NamedSharding(mesh, spec))
        for columns, dtype in [(width, "bfloat16"), (chosen, "int32"), (chosen, "float32")]
    )
    with compiling_for(mesh):
        text = jax.jit(mapped).lower(experts, *inputs).compile(compiler_options()).as_text()
    size, rounds = round_size(tokens * chosen, 4)
    found = list(movements(text, rounds))

    sent = sum(each.bytes for each in found if (each.kind, each.part) == (SENT, "experts"))
    casts = [each.runs for each in found if "convert" in each.operation and each.array.startswith("bf16[5,")]
    assert sent / math.prod([rounds, 3, size, width, 2]) == pytest.approx(4, rel=0.01)  # there and back, twice
    assert set(casts) == {1}
    assert re.search(rf"= bf16\[{tokens * chosen},{width}\].*AllocateBuffer", text)
