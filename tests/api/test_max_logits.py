"""`return_max_logits`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha.flax import make_attention_fn
from tests.support.compare import attention_with, draw, normal, random_mask, spoil_primals
from tests.support.oracle import keep_mask

T = 150
OPTIONS = {
    "is_causal": True,
    "query_seq_lengths": np.int32([[T, 70], [9, 9]]),
    "key_value_seq_lengths": np.int32([[T, 50], [0, 9]]),
    "mask": random_mask((T, T)),
    "bias": normal((4, T, T)) - 30,
    "logits_soft_cap": 3.0,
    "score_mod": lambda score, *_: 2 * score,
    "sinks": np.full(4, 99, "f"),
    "dropout_rate": 0.9,
    "dropout_rng": np.uint32([0, 1]),
}


@pytest.mark.emulated
def test_they_are_the_largest_logits_that_the_softmax_gets(own):
    query, key, _ = tokens = draw(b=(2, 2), t=T, k=2)
    attention = attention_with(own, **OPTIONS, return_residual=True, return_max_logits=True)
    out, lse, largest = attention(*spoil_primals(tokens, OPTIONS))
    assert (out.shape, lse.shape, largest.dtype) == (query.shape, query.shape[:-1], np.float32)

    scores = np.einsum("...tnd,...snd->...nts", np.float32(query), np.float32(key).repeat(2, -2))
    logits = 6 * np.tanh(scores / 8 / 3) + np.float32(OPTIONS["bias"])
    keep = keep_mask((2, 2), T, T, OPTIONS) & OPTIONS["mask"]
    expected = np.where(keep, logits, -np.inf).max(axis=(-2, -1))
    assert np.isneginf(expected[1, 0]).all()
    np.testing.assert_allclose(largest, expected, atol=0.01)


def test_a_run_that_diverges_shows(own):
    query, key, value = draw(t=1, s=4096)
    key[0, 7, 1, 0], key[1, 7, 2] = np.nan, 1e4 * query[1, 0, 2]
    _, largest = attention_with(own, return_max_logits=True)(query, key, value)
    assert np.argwhere(np.isnan(largest)).tolist() == [[0, 1]]
    assert np.argwhere(np.asarray(largest) > 1e4).tolist() == [[1, 2]]


def test_they_have_no_derivative_and_change_none():
    tokens = tuple(draw(t=16, d=8, dtype=np.float32))
    attention = jax.vmap(attention_with("xla", return_max_logits=True))
    gradients = jax.grad(lambda xs: sum(x.sum() for x in attention(*xs)))(tokens)
    expected = jax.grad(lambda xs: attention_with("xla")(*xs).sum())(tokens)
    np.testing.assert_allclose(jnp.stack(gradients), jnp.stack(expected), atol=1e-6)
    (_, largest), (_, tangent) = jax.jvp(attention, tokens, tokens)
    assert largest.all() and not tangent.any()


def test_without_queries_there_is_none():
    _, largest = fmha.dot_product_attention(*draw(t=0, s=8), return_max_logits=True)
    np.testing.assert_array_equal(largest, np.full((2, 4), -np.inf))


def test_refusals():
    with pytest.raises(fmha.UnsupportedError, match="return_max_logits"):
        fmha.dot_product_attention(*draw(), return_max_logits=True, implementation="cudnn")
    with pytest.raises(ValueError, match="return_max_logits cannot be bound"):
        make_attention_fn(return_max_logits=True)
