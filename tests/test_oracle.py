"""The oracle against jax.nn, and the comparison against errors that it must catch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle
from tests.support.compare import check_function, draw, normal, random_mask


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"local_window_size": (3, 2)},
        {"local_window_size": 4, "is_causal": True},
        {"mask": random_mask((2, 1, 24, 32))},
        {"key_value_seq_lengths": np.int32([32, 7])},
    ],
    ids=lambda options: ",".join(options),
)
def test_agrees_with_jax_nn(options):
    primals = *draw(t=24, s=32, k=2, d=16, dtype=np.float32), normal((1, 4, 24, 32), np.float32)

    d_out = normal((2, 24, 4, 16), np.float32, seed=5)

    @jax.jit
    def stock(*xs):
        attention = functools.partial(jax.nn.dot_product_attention, return_residual=True, **options)
        out, pull_back, lse = jax.vjp(attention, *xs, has_aux=True)
        return out, lse, *pull_back(d_out)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = stock(*primals)
    for ours, theirs in zip(oracle.attention(primals, [d_out], options), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_the_logsumexps_gradient_agrees_with_autodiff():
    query, key, value = draw(t=8, d=16, dtype=np.float32)
    d_lse = normal((2, 8, 4), np.float32)

    def loss(query, key):
        scores = jnp.einsum("btnd,bsnd->btns", query, key, precision="highest") / 4
        return (jax.nn.logsumexp(scores, axis=-1) * d_lse).sum()

    ours = oracle.attention([query, key, value], [0 * query, d_lse], {})[2:4]
    np.testing.assert_allclose(ours, jax.jit(jax.grad(loss, (0, 1)))(query, key), atol=2e-5)


def test_bottom_right_follows_each_examples_lengths():
    options = {
        "query_seq_lengths": np.int32([2]),
        "key_value_seq_lengths": np.int32([4]),
        "is_causal": True,
        "local_window_size": (1, 0),
        "causal_alignment": "bottom_right",
    }
    expected = [[0, 1, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 0]]
    np.testing.assert_array_equal(oracle.keep_mask((1,), 3, 5, options)[0, 0], expected)


@pytest.mark.parametrize("slip", [{"local_window_size": (41, 0)}, {"scale": 0.125 * 1.02}])
def test_the_comparison_catches_a_small_slip(slip):
    options = {"local_window_size": (40, 0)}

    def slipped(*xs):
        wide = (x.astype(jnp.float32) for x in xs)
        return jax.nn.dot_product_attention(*wide, **options | slip).astype(xs[0].dtype)

    with pytest.raises(AssertionError, match="plain attention"):
        check_function(slipped, draw(), options)
