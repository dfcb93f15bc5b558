"""Inputs on which derivatives cancel, as in trained models. They must be as good as unfused."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._core.problem import Config, Outputs
from jax_cudnn_fmha._core.remainder import rounded, unrounded
from tests.conftest import routed_for
from tests.support.compare import draw, normal, random_mask
from tests.support.meshes import in_context
from tests.support.smooth import check_derivative, jvp, jvp_of_grad, relative_errors, vjp

pytestmark = pytest.mark.usefixtures("rounding_as_on_a_gpu")
check = functools.partial(check_derivative, like_unfused=True, in_float64=True)


def dominant_key(lead=11, **sizes):
    """The first key's logit is so far above the mean. With 11 it has 99.5% of 192 keys' weight."""
    query, key, value = draw(**{"b": 1, "t": 192, "k": 2} | sizes)
    query[..., 5], key[..., 5], key[:, 0, :, 5] = query.shape[-1] ** 0.5, 0, lead
    return query, key, value


def means(**sizes):
    query, key, value = draw(**{"b": 1, "t": 192, "k": 2} | sizes)
    key[..., :12] += 9
    return query, key, value + value.dtype.type(2)


INPUTS = pytest.mark.parametrize("inputs", [dominant_key, means])


def by_queries(f, x, direction, _):
    """The tangent of the values would hide the rest."""
    return jax.jvp(lambda query: f(x | {"query": query}), (x["query"],), (direction["query"],))


@pytest.mark.emulated("*dominant_key")
@INPUTS
@pytest.mark.parametrize("derivative", [vjp, by_queries])
def test_first_derivatives(own, inputs, derivative):
    check(derivative, *inputs(), implementation=own)


def test_a_key_with_nearly_all_of_the_weight(own):
    check(vjp, *dominant_key(lead=15), implementation=own)


def test_the_tangent_under_a_large_mean(own):
    query, key, value = means()
    key[..., :12] += 40
    check(jvp, query, key, value, implementation=own)


BESIDE = {
    "sinks": {"sinks": np.float32([0, 8, 11, 14]), "return_residual": True},
    "dropout": {"dropout_rate": 0.1, "dropout_mask": random_mask((192, 192), 0.9)},
    "a bias": {"bias": normal((4, 192, 192)), "is_causal": True},
    "a bias by key": {"bias": normal((4, 1, 192), np.float32)},
    "a cap": {"logits_soft_cap": 50.0, "query_seq_lengths": np.int32([150])},
    "a scale": {"learned_scale": np.float32(0.125)},
    "a temperature": {
        "learned": np.float32([1, 1.1, 0.9, 1]),
        "score_mod": lambda factors: lambda score, b, h, i, j: score * factors[h],
    },
    "slopes by position": {
        "learned": np.float32([0.01, 0.02, 0, -0.01]),
        "score_mod": lambda slopes: lambda s, b, h, i, j: s + slopes[h] * jnp.float32(j + 3000),
    },
    "context parallelism": {"function": in_context, "is_causal": True},
    "a scale and sinks in context": {
        "function": in_context,
        "learned_scale": np.float32(0.125),
        "sinks": np.float32([0, 8, 11, 14]),
    },
}


@pytest.mark.crossed
@pytest.mark.emulated("*dominant_key", slow=True)
@pytest.mark.emulated("*-a temperature-means")
@pytest.mark.slow_on_cpu
@INPUTS
@pytest.mark.parametrize("name", BESIDE)
def test_beside_other_options(own, inputs, name):
    check(vjp, *inputs(), **BESIDE[name], implementation=own)


@pytest.mark.slow_on_cpu
@INPUTS
@pytest.mark.parametrize("name", ["dropout", "context parallelism"])
def test_the_tangent_beside_them(own, inputs, name):
    check(by_queries, *inputs(), **BESIDE[name], implementation=own)


def test_a_learned_scale_under_a_sharp_softmax(own):
    check(vjp, *draw(b=1, t=192), learned_scale=np.float32(4), implementation=own)


@pytest.mark.slow
@INPUTS
def test_a_second_derivative(own, inputs):
    check(jvp_of_grad, *inputs(), implementation=own)


@pytest.mark.flash
@pytest.mark.sanitized
@INPUTS
@pytest.mark.parametrize(
    "sizes",
    [
        {"t": 600, "d": 128},
        {"d": 72, "dv": 20},
        {"d": 256, "dv": 200},
        {"d": 96, "dtype": np.float16},
        {"t": 4, "s": 900, "b": 3},
        pytest.param({"d": 320, "dv": 600}, marks=pytest.mark.hopper),
        pytest.param({"t": 4, "s": 900, "d": 512}, marks=pytest.mark.hopper),
    ],
    ids=str,
)
def test_on_each_kind_of_kernel(inputs, sizes):
    check(vjp, *inputs(**sizes), implementation="flash")


@pytest.mark.flash
@pytest.mark.parametrize("keys", [8192, 32768])
def test_over_long_rows(keys):
    check(vjp, *means(t=256, s=keys, n=1, k=1), causal_alignment="bottom_right", is_causal=True)


@pytest.mark.emulated("64", slow=True)
@pytest.mark.flash
@pytest.mark.parametrize("d", [64, 128])
def test_parked_sums_follow_a_rising_peak(d):
    """The kernels go from the last key to the first."""
    query, key, value = draw(b=1, t=6000, n=1, d=d)
    query[..., 5], key[0, :, 0, 5] = d**0.5, np.linspace(4, 0, 6000)
    check(vjp, query, key, value, is_causal=True, implementation="flash")


@pytest.mark.sampled(3)
@pytest.mark.slow_on_cpu("*means")
@INPUTS
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": normal((4, 192, 192))}, {"segment_ids": np.arange(192) // 150}, BESIDE["sinks"]],
    ids=", ".join,
)
def test_where_cudnn_runs_the_backward_pass(inputs, options):
    with routed_for(100), warnings.catch_warnings(action="ignore", category=fmha.FallbackWarning):
        assert fmha.explain(*inputs(), **options).backward.implementation == "cudnn"
        check(vjp, *inputs(), **options)


@pytest.mark.emulated("flash--512.0", slow=True)
@pytest.mark.parametrize("factor", [2.0**-11, 2.0**9])
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"bias": np.zeros((128, 16384), np.float32)}, marks=pytest.mark.gpu),
        pytest.param({"learned_scale": np.float32(0.125)}, marks=pytest.mark.gpu),
    ],
    ids=", ".join,
)
def test_float16_over_long_rows(own, factor, options):
    """The gradients of the keys and values themselves lie below its normal range."""

    def scaled(f, x, _, cotangents):
        d_out = (jnp.round(cotangents[0] * 16) / 16 * factor).astype(cotangents[0].dtype)
        gradients = vjp(f, x, None, (d_out,))[1]
        return {name: x for name, x in gradients.items() if name not in ("key", "value")}

    tokens = draw(b=1, t=128, s=16384, n=1, dtype=np.float16)
    check_derivative(scaled, *tokens, **options, tolerance=5e-3, implementation=own)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [32, pytest.param(320, marks=pytest.mark.hopper)])
@pytest.mark.parametrize("long_side", ["keys", "queries"])
def test_sums_over_millions_of_tokens(long_side, d):
    """Repeating the tokens of one side leaves the results as they are, or multiplies them."""
    copies, (query, key, value) = 2**22 // 1024 * 32 // d, draw(b=1, t=256, s=1024, n=1, d=d)
    primals, d_out = (query, key, value + value.dtype.type(2)), jnp.ones_like(query)

    @functools.partial(jax.jit, static_argnums=0)
    def results(copies, *primals):
        def attention(query, key, value):
            if long_side == "keys":
                key, value = (jnp.tile(x, (1, copies, 1, 1)) for x in (key, value))
                return fmha.dot_product_attention(query, key, value)
            return fmha.dot_product_attention(jnp.tile(query, (1, 4 * copies, 1, 1)), key, value)

        out, pull_back = jax.vjp(attention, *primals)
        _, d_key, d_value = pull_back(jnp.resize(d_out, out.shape))
        if long_side == "queries":
            return jnp.float32(d_key) / copies, jnp.float32(d_value) / copies
        more = jax.jvp(attention, primals, primals)[1:] if d <= 128 else ()
        return attention(*primals), out, *more

    errors = relative_errors(results(copies, *primals), results(1, *primals))
    assert max(errors) < 6e-3, errors


@pytest.mark.sampled(5)
@pytest.mark.parametrize("size", [8, 64, 200])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_remainder_keeps_seven_more_bits_of_what_rounding_takes(dtype, size):
    near = np.float32(normal((2, 5, 3, size), dtype))
    exact = near * (1 + normal(near.shape, np.float32, 1) * np.float32(1e-5))
    exact[1] = normal(near.shape[1:], np.float32, 2)
    outputs = rounded(Config(1.0), Outputs(jnp.asarray(exact), jnp.zeros((2, 3, 5))), dtype)
    taken = abs(exact - np.float32(outputs.out)).max(axis=-1, keepdims=True)
    assert outputs.remainder.dtype == jnp.int8 and (taken > 0).all()
    assert (abs(unrounded(outputs) - exact) <= taken / 254 + abs(exact) * 2.0**-23).all()
