"""A selection as the mask of a Flax module."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha.flax import attention_fn, make_attention_fn
from tests.ops.test_sharding import TOKENS
from tests.support.compare import draw, normal
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh
from tests.support.selections import draw_indices, spell
from tests.support.settings import lenient

T, S = 16, 200


def by_linen(x, mask, attention_fn=nn.dot_product_attention):
    module = nn.MultiHeadDotProductAttention(4, attention_fn=attention_fn)
    return module.apply(module.init(jax.random.key(0), x), x, mask=mask)


def by_nnx(x, mask, **options):
    return nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0), **options)(x, mask=mask)


def with_a_low_bias(x, mask, attention_fn=nn.dot_product_attention):
    """The keys that the mask hides get weight too, where all others have the lowest bias."""
    bias = np.where(np.arange(T) < 6, np.finfo(np.float32).min, np.float32(0))
    return attention_fn(*[x.reshape(2, T, 4, 8)] * 3, bias.reshape(1, 1, 1, T), mask)


@pytest.mark.slow_on_cpu("*bias*")
@pytest.mark.long("*nnx*")
@pytest.mark.parametrize(("run", "is_causal"), [(by_linen, 1), (by_nnx, 0), (with_a_low_bias, 0)])
@lenient()
def test_as_the_mask_of_flax(run, is_causal, full_precision):
    x, indices = normal((2, T, 32), np.float32), draw_indices((2, T, 2, 2), 3, T)
    mask = spell(indices, 3, 4, T) & (np.tri(T, dtype=bool) | (not is_causal))
    assert not mask.any(axis=-1).all()
    ours = make_attention_fn(is_causal=is_causal, implementation="xla")

    def results(mask, **options):
        out, pull_back = jax.vjp(lambda x: run(x, mask, **options), x)
        return out, *pull_back(jnp.cos(out))

    selected = jax.jit(functools.partial(results, attention_fn=ours))
    actual = selected(fmha.key_selection(indices, block_size=3))
    for one, expected in zip(actual, jax.jit(results)(mask), strict=True):
        np.testing.assert_allclose(one, expected, atol=2e-5)


@pytest.mark.slow_on_cpu
def test_as_the_mask_of_flax_on_a_mesh():
    mesh, tokens = make_mesh(), draw(2, T, S, 8, 4, d=8, dtype=np.float32)
    indices, attend = draw_indices((2, T, 4, 2), 2, S), make_attention_fn(implementation="xla")
    expected = jax.jit(attend)(*tokens, mask=spell(indices, 2, 8, S))
    with jax.set_mesh(mesh):
        *placed, indices = jax.device_put([*tokens, indices], TOKENS)
        actual = jax.jit(attend)(*placed, mask=fmha.key_selection(indices, block_size=2))
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_flax_hands_the_selection_on():
    mask = fmha.key_selection(draw_indices((2, T, 2, 2), 3, S), block_size=3)
    traced = equations(attention_fn, *draw(t=T, s=S, d=8), None, mask)
    shapes = {x.aval.shape[-2:] for equation in traced for x in equation.outvars}
    assert (T, S) not in shapes
    with pytest.raises(ValueError, match="not a KeySelection"):
        make_attention_fn(decode=True)(*draw(t=T, s=S, d=8), mask=mask)
