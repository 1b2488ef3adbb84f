"""The step does no more matrix products than the model needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.comparison import config
from benchmarks.flops import LENGTHS, LIMIT, audit, products
from k3jax.model.blueprint import Blueprint
from pallas_kernels.attention import causal_attention
from pallas_kernels.grouped_matmul import grouped_matmul


@pytest.fixture(scope="module")
def blueprint():
    return Blueprint(config.model, config.compute)


@pytest.mark.parametrize("length", LENGTHS)
def test_the_step_is_close_to_the_models_own_count(blueprint, length):
    assert 1 < audit(blueprint, length).ratio <= LIMIT


def test_a_dense_path_through_the_experts_is_caught(blueprint, monkeypatch):
    def every_expert(rows, weights, group_sizes, backend):
        groups = jnp.repeat(jnp.arange(len(weights)), group_sizes, total_repeat_length=len(rows))
        return jnp.einsum("md,edn->men", rows, weights)[jnp.arange(len(rows)), groups]

    monkeypatch.setattr("k3jax.model.moe.grouped_matmul", every_expert)
    assert audit(blueprint, LENGTHS[0]).ratio > 4


@pytest.mark.parametrize("kernel", ["attention", "grouped_matmul"])
def test_the_lengths_of_loops_are_those_of_a_real_run(kernel, monkeypatch):
    """On the worst input: one document, and groups that each spill one row into another tile."""
    if kernel == "attention":
        run, shapes = lambda q, v: causal_attention(q, q, v)[0].sum(), [(1, 768, 2, 5), (1, 768, 2, 7)]
    else:
        run, shapes = lambda x, w: grouped_matmul(x, w, jnp.array([33, 1, 17])).sum(), [(51, 5), (3, 5, 7)]
    both, arrays, ran = jax.value_and_grad(run, (0, 1)), [np.ones(shape, np.float32) for shape in shapes], []
    counted = sum(product.flops for product in products(jax.make_jaxpr(both)(*arrays).jaxpr))

    def einsum(subscripts, a, b, plain=jnp.einsum, **options):
        sizes = dict(zip(subscripts.partition("->")[0].replace(",", ""), a.shape + b.shape, strict=True))
        ran.append(2 * np.prod(list(sizes.values())))
        return plain(subscripts, a, b, **options)

    monkeypatch.setattr(jnp, "einsum", einsum)
    with jax.disable_jit():
        both(*arrays)
    assert sum(ran) == counted


def test_an_unknown_loop_is_refused():
    jaxpr = jax.make_jaxpr(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: y @ y, x))(np.eye(2), 3).jaxpr
    with pytest.raises(NotImplementedError, match="loop"):
        list(products(jaxpr))
