"""Forward mode and second derivatives through the rewriter and the Flax adapter."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha.flax import attention_fn
from tests.support import smooth
from tests.support.compare import draw, normal, random_mask
from tests.support.settings import lenient

pytestmark = pytest.mark.usefixtures("full_precision")

T = 12
# Its first three rows are hidden entirely.
MASK = random_mask((1, 1, T, T)) & (np.arange(T) >= 3)[:, None]
PADDING = np.where(np.arange(T) < 5, np.finfo("f").min, normal((1, 1, T, T), "f"))


def model(masked):
    def attention(query, key, value):
        scores = jnp.einsum("btnd,bsnd->bnts", query, key) / 3
        return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(masked(scores)), value)

    return attention, fmha.fuse_attention(attention, strict=True)


def as_in_flax(**options):
    return (lambda *xs, f=f: f(*xs, **options) for f in (nn.dot_product_attention, attention_fn))


PAIRS = {
    "a chosen fill": lambda: model(lambda scores: jnp.where(MASK, scores, -1e9)),
    "an added fill": lambda: model(lambda scores: scores + jnp.where(MASK, 0, -1e30)),
    "flax": lambda: as_in_flax(mask=MASK),
    "flax with left padding": lambda: as_in_flax(mask=np.tri(T, dtype=bool), bias=PADDING),
}
SECOND = smooth.jvp_of_grad, smooth.grad_of_jvp, smooth.gradient_penalty


@pytest.mark.crossed
@pytest.mark.parametrize(
    "derivative", [smooth.jvp, *(pytest.param(x, marks=pytest.mark.slow) for x in SECOND)]
)
@pytest.mark.parametrize("name", PAIRS)
@lenient()
def test_they_are_those_of_the_original(name, derivative):
    tokens = tuple(draw(t=T, n=2, d=8, dtype="f"))
    arguments = tokens, smooth.like(tokens, 1), smooth.like(tokens[0], 2)
    original, ours = (
        jax.jit(lambda *xs, f=f: derivative(lambda x: f(*x), *xs))(*arguments)
        for f in PAIRS[name]()
    )
    assert max(jax.tree.leaves(smooth.relative_errors(ours, original))) < 2e-5
