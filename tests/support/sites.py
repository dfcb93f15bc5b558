"""Attention written by hand, and its inputs, for the rewriter's tests."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.compare import draw, normal, random_mask
from tests.support.settings import lenient

B, T, N, D = 2, 24, 4, 16
QKV = draw(b=B, t=T, n=N, d=D, dtype=np.float32)
GROUPED = draw(b=B, t=T, n=N, k=2, d=D, dtype=np.float32)
# With rows that see nothing.
MASK = random_mask((B, 1, T, T)) & (np.arange(T) % 5 > 0)[:, None]
PADDING = np.arange(T) >= np.array([0, 7])[:, None, None, None]
EXTRAS = {
    "bias": normal((N, T, T), np.float32),
    "scale": np.float32(0.3),
    "heads": np.float32([1, 2, 0, 3]),
}


def causal(t=T):
    return jnp.tril(jnp.ones((t, t), bool))


def scores(q, k):
    return jnp.einsum("btnd,bsnd->bnts", q, k)


def mixed(weights, v):
    return jnp.einsum("bnts,bsnd->btnd", weights.astype(v.dtype), v)


def attention(before=lambda s, *_: s, after=lambda p, *_: p, softmax=jax.nn.softmax):
    """A function of ((q, k, v, extras), mask), with changes before and after the softmax."""

    @lenient()
    def function(primals, mask=None):
        q, k, v, extras = primals
        return mixed(after(softmax(before(scores(q, k) / 4, extras, mask)), extras, mask), v)

    return function


def keep():
    return jax.random.bernoulli(jax.random.key(0), 0.8, (B, N, T, T))
