"""Branches and loops in modifiers, against what JAX itself makes of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.flash.codegen import score_mod as generator
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.modifiers.tracing import trace_score_mod
from tests.support.compare import check, draw, normal
from tests.support.modifiers import with_branches

WEIGHTS = normal((20,), np.float32)


def nested(w, s, b, h, q, kv):
    inner = jax.jit(lambda x: lax.cond(q > kv, lambda: jnp.sqrt(x * w[h] ** 2), lambda: x))
    return lax.cond(s > 0, inner, jax.nn.softplus, s)


def scanned(w, s, b, h, q, kv):
    def step(carry, x):
        return lax.cond(carry > 0, jnp.log, jnp.exp, carry) + x, carry * x

    last, products = lax.scan(step, s, w[:3], reverse=True)
    return last + products[0] - products[2]


def traced(function, dtype=jnp.float32):
    weights = jnp.asarray(WEIGHTS)
    return trace_score_mod(functools.partial(function, weights), dtype)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("function", [with_branches, nested, scanned])
def test_values_and_derivatives_are_those_of_the_branch_that_is_taken(function):
    modifier, (weights,) = traced(function)
    assert generator.obstacle(modifier, (0,)) is None
    rewritten = jaxprs.function_for(modifier.jaxpr, modifier.jaxpr.outvars[0])

    def derivatives(f):
        return jax.jit(lambda *x: [g(*x) for g in (f, jax.grad(f, (0, 1)), jax.hessian(f, (0, 1)))])

    ours = derivatives(lambda w, s, q: rewritten(s, 0, 1, q, 3, w))
    theirs = derivatives(lambda w, s, q: function(w, s, 0, 1, q, 3))
    for inputs in [(weights, s, q) for s in (-1.5, 2.5) for q in (1, 3, 7)]:
        for x, y in zip(*map(jax.tree.leaves, (ours(*inputs), theirs(*inputs))), strict=True):
            np.testing.assert_allclose(x, y, 1e-5, 1e-6, equal_nan=False)


def test_branches_compute_in_float32_whatever_they_name():
    def narrow(w, s, *_):
        return lax.cond(s > 0, lambda x: x * 3, lambda x: x, s.astype(jnp.bfloat16))

    with jax.enable_x64():
        wide, _ = traced(lambda w, s, *_: s * lax.cond(s > 0, lambda: 0.5, lambda: 2.0))
    for modifier in traced(narrow)[0], wide:
        assert "f16" not in str(modifier.jaxpr) and "f64" not in str(modifier.jaxpr.outvars)
        assert generator.obstacle(modifier, ()) is None


def test_a_position_stays_exact_in_a_branch_that_the_score_chooses():
    def modifier(w, s, b, h, q, kv):
        return lax.cond(s > 0, lambda x: jnp.floor(jnp.sqrt(x)), lambda x: s, jnp.float32(q + kv))

    assert "float(sqrt(" in generator.generate(traced(modifier)[0]).body


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda w, s, *_: lax.fori_loop(0, 5000, lambda _, x: jnp.tanh(x), s), "scan"),
        (lambda w, s, b, h, *_: lax.cond(s > 0, lambda: jnp.log(w)[h], lambda: s), "cond"),
        (lambda w, s, b, h, q, kv: s * lax.cond(q > 3, lambda: jnp.log(w)[q], lambda: 1.0), None),
    ],
    ids=["a long loop", "work on a table", "computed ahead"],
)
def test_what_is_not_rewritten(function, cause):
    modifier, _ = traced(function)
    assert {"cond", "scan"} & {x.primitive.name for x in modifier.jaxpr.eqns}
    assert generator.obstacle(modifier) == cause


@pytest.mark.slow_on_cpu("xla")
def test_attention_under_branches(own):
    def score_mod(w):
        one = functools.partial(with_branches, w)
        return lambda *inputs: jnp.vectorize(one)(*inputs) if np.ndim(inputs[0]) else one(*inputs)

    options = {"score_mod": score_mod, "learned": WEIGHTS, "implementation": own}
    check(*draw(b=1, t=70, n=2, d=32), **options, error_cap=0.02)


@pytest.mark.slow
def test_branches_inside_shard_map():
    def attention(w, *tokens):
        def score_mod(s, b, h, q, kv):
            return lax.cond(q > kv, lambda: jax.nn.relu(s * w[0, h]), lambda: s + w[0, 9])

        return fmha.dot_product_attention(*tokens, score_mod=score_mod, implementation="xla")

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    arrays = np.stack([WEIGHTS] * 2), *draw(b=2, t=16, dtype=jnp.float32)
    split = jax.shard_map(
        attention, mesh=mesh, in_specs=PartitionSpec("x"), out_specs=PartitionSpec("x")
    )
    np.testing.assert_allclose(jax.jit(split)(*arrays), jax.jit(attention)(*arrays), atol=1e-2)
