"""The rewriter replaces `jax.nn.dot_product_attention(implementation="cudnn")`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

import jax_cudnn_fmha as fmha
from tests.conftest import ON_GPU
from tests.support.compare import draw, normal
from tests.support.fusion import check_left_alone, results_and_gradients
from tests.support.settings import lenient

T = 8
QKV = draw(b=2, t=T, n=4, k=2, d=8)
BIAS = normal((1, 4, T, T))
PADDING = np.broadcast_to(np.arange(T) < np.array([T, 5])[:, None, None, None], (2, 1, T, T))
LENGTHS = {"query_seq_lengths": np.int32([8, 6]), "key_value_seq_lengths": np.int32([3, 8])}


@pytest.fixture(autouse=True)
def traces_without_a_gpu(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91000)


@lenient()
def call(primals, implementation="cudnn", **options):
    return jax.nn.dot_product_attention(*primals, implementation=implementation, **options)


def assert_alike(first, primals, second, others):
    with lenient():
        pairs = results_and_gradients(first, [primals]), results_and_gradients(second, [others])
    for actual, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=0.04, rtol=0.03)


CALLS = {
    "lengths": ((*QKV, BIAS), {"is_causal": True, **LENGTHS}, ["bias", "causal", "lengths"]),
    "padding": (
        QKV,
        {"is_causal": True, "local_window_size": (3, 0), "mask": PADDING},
        ["window (3, 0)", "constant mask"],
    ),
    "a logsumexp": (
        QKV,
        {"mask": np.tri(T, dtype=bool), "scale": 0.7, "return_residual": True},
        ["causal", "row sums"],
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CALLS)
def test_it_keeps_the_meaning(name):
    primals, options, recognised = CALLS[name]
    function = functools.partial(call, **options)
    (site,) = fmha.fusion_report(function, primals).fused
    assert {*site.recognised} == {"scale", "grouped heads", *recognised}
    fused = fmha.fuse_attention(function, strict="all")
    plain = functools.partial(function, implementation="xla")
    assert_alike(fused, primals, plain, jax.tree.map(np.float32, primals))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [64, 128])
def test_it_gives_what_cudnn_gives(queries):
    """With fewer queries than keys, this shows where the band starts."""
    primals = draw(b=2, t=queries, s=128, n=4, k=2, d=64)
    mask = np.broadcast_to(np.arange(128) % 3 < 2, (2, 1, queries, 128))
    function = functools.partial(call, mask=mask, is_causal=True, local_window_size=(20, 0))
    assert_alike(fmha.fuse_attention(function), primals, function, primals)


def test_repeated_heads_are_read_once():
    def function(q, k, v):
        return call((q, jnp.repeat(k, 2, axis=2), jnp.repeat(v, 2, axis=2)))

    assert "k[2,8,2,8]" in fmha.fusion_report(function, *QKV).fused[0].shapes


def test_calls_that_stay():
    dropping = functools.partial(jax_cudnn.dot_product_attention, dropout_rate=0.1)
    check_left_alone(dropping, *QKV, reason="cuDNN with dropout")
    check_left_alone(functools.partial(call, local_window_size=(2, 0)), QKV, reason="is_causal")
    check_left_alone(jax.vmap(call), [x[None] for x in QKV], reason="under vmap")
