"""Logits so large that one float32 is too coarse for the logsumexp."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from benchmarks.ranks import on_emulated_ranks
from tests.conftest import routed_for
from tests.support import oracle
from tests.support.compare import EXACT_RATE, check, draw, normal, random_mask, uneven_cotangent
from tests.support.jaxprs import training_step
from tests.support.meshes import in_context
from tests.support.smooth import check_derivative, gradient_penalty, jvp, vjp

OPTIONS = {
    "plain": (64, {}),
    "several tiles": (300, {"is_causal": True, "query_seq_lengths": np.int32([300, 77])}),
    "a bias": (64, {"bias": normal((4, 64, 64), np.float32), "return_residual": True}),
    "sinks": (64, {"sinks": np.float32([0, 1e30, -np.inf, -3])}),
    "dropout": (64, {"dropout_rate": EXACT_RATE, "dropout_mask": random_mask((64, 64))}),
    "context parallelism": (64, {"is_causal": True, "attention": on_emulated_ranks(2)}),
}


ON_FLASH = OPTIONS | {
    "deterministic_grad": (300, {"is_causal": True, "deterministic_grad": True}),
    "segments": (300, {"segment_ids": np.arange(300) // 110 - 1, "return_residual": True}),
}


def tied(t, size, dtype=np.float32):
    """Exact logits up to about size^2, so that the oracle's are the same, with many ties."""
    query, key, value = draw(t=t, k=2, d=16, dtype=dtype)
    return *((np.sign(x) * size).astype(dtype) for x in (query, key)), value


@pytest.mark.sampled(3)
@pytest.mark.parametrize("size", [2.0**9, 2.0**16], ids=["1e6", "1e10"])
@pytest.mark.parametrize("name", ["plain", "several tiles", "sinks", "dropout"])
def test_tied_keys_share_the_weight(name, size):
    t, options = OPTIONS[name]
    check(*tied(t, size), **options, implementation="xla")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OPTIONS)
def test_gradients_cancel_under_a_one_hot_softmax(name):
    t, options = OPTIONS[name]
    query, key, value = draw(t=t, k=2, d=32)
    large = ((x * 2**16).astype(jnp.bfloat16) for x in (query, key))
    check(*large, value, **options, implementation="xla")


@pytest.mark.emulated("summed-several tiles", slow=True)
@pytest.mark.flash
@pytest.mark.parametrize("name", ON_FLASH)
def test_on_flash(name, parts):
    t, options = ON_FLASH[name]
    for size in 2.0**9, 2.0**16:
        check(*tied(t, size, jnp.bfloat16), **options, implementation="flash")
        query, key, value = draw(t=t, k=2, d=128)
        large = ((x * size).astype(jnp.bfloat16) for x in (query, key))
        check(*large, value, **options, implementation="flash")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sm", [80, 100])
def test_where_cudnn_runs_the_backward_pass(sm):
    query, key, value = draw(k=2)
    bias = np.zeros((64, 64), np.float32)
    bias[:9] = -1e9
    with routed_for(sm), warnings.catch_warnings(action="ignore", category=fmha.FallbackWarning):
        assert fmha.explain(query, key, value, bias).backward.implementation == "cudnn"
        check(*tied(64, 2.0**9, jnp.bfloat16))
        check(query, key, value, bias)


def test_with_one_query():
    """Its forward pass alone runs on cuDNN."""
    query, key, value = draw(b=128, t=1, s=50)
    large = ((x * 2**12).astype(jnp.bfloat16) for x in (query, key))
    with warnings.catch_warnings(action="ignore", category=fmha.FallbackWarning):
        check(*large, value)


@pytest.mark.parametrize("above", [-8, 12])
def test_beside_a_sink_of_their_size(own, above):
    query, key, value = draw(dtype=np.float32)
    query[...], query[..., 0], key[..., 0] = 0, 2.0**28, 1
    sinks = np.full(4, 2.0**25 + above, np.float32)

    def by_values(derivative):
        return lambda f, x, *rest: derivative(
            lambda v: f(x | v), {"value": x["value"]}, None, rest[1]
        )

    for derivative in vjp, gradient_penalty:
        check_derivative(by_values(derivative), query, key, value, sinks=sinks, implementation=own)


@pytest.mark.parametrize(
    "function", [fmha.dot_product_attention, pytest.param(in_context, marks=pytest.mark.slow)]
)
def test_second_derivatives(own, function):
    query, key, value = draw(b=1, t=128)
    large = [(x * 8191).astype(jnp.bfloat16) for x in (query, key)]

    def penalty(f, x, _, cotangents):
        return gradient_penalty(lambda v: f(x | {"value": v}), x["value"], None, cotangents)

    check_derivative(penalty, *large, value, function=function, implementation=own)


def test_the_tangent_stays_in_float16s_range(own, rounding_as_on_a_gpu):
    query, _, value = draw(t=192, dtype=np.float16)

    def along_itself(f, x, *_):
        return jvp(f, x, x, None)

    check_derivative(along_itself, query * 100, query * 120, value, implementation=own)


def test_the_optimising_compiler_rounds_each_score_alike():
    """The other tests compile without optimisation on the CPU, where nothing is fused."""
    query, key, value = draw(d=32, dtype=np.float32)
    primals, d_out = [query * 2**16, key * 2**16, value], uneven_cotangent(value.shape, np.float32)
    lowered = training_step(implementation="xla").lower(primals, d_out)
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    actual = lowered.compile(options)(primals, d_out)
    out, _, *gradients = oracle.attention(primals, [d_out], {})
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5), actual, (out, *gradients)
    )
