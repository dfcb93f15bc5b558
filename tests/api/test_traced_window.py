"""Sides of the window that are known only at run time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from benchmarks.ranks import on_emulated_ranks
from jax_cudnn_fmha.flax import make_attention_fn
from tests.support.compare import attention_with, check_function, draw

BOTTOM_RIGHT = {"causal_alignment": "bottom_right"}
LENGTHS = {"query_seq_lengths": np.int32([150, 70]), "key_value_seq_lengths": np.int32([200, 60])}


@pytest.mark.sampled(2)
@pytest.mark.emulated("*alone", slow=True)
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True} | BOTTOM_RIGHT | LENGTHS], ids=["alone", "with more"]
)
def test_one_program_serves_every_window(options, implementation):
    def attention(*arrays, left):
        return attention_with(implementation, **options)(*arrays, local_window_size=(left, 20))

    for given, meant in (-3, 0), (70, 70), (2**31 - 1, None):
        static = options | {"local_window_size": (meant, 20)}
        check_function(attention, draw(t=150, s=200, k=2), static, {"left": np.int32(given)})


def test_scanned_and_mapped_layers_alternate(implementation):
    arrays, sides = draw(t=40, s=50, d=16), np.uint8([3, 255])

    def layer(side):
        return attention_with(implementation, **BOTTOM_RIGHT)(*arrays, local_window_size=side)

    expected = np.float32([layer(side) for side in sides])
    for actual in jax.lax.map(layer, sides), jax.vmap(layer)(jnp.stack([sides] * 2, axis=1)):
        np.testing.assert_allclose(np.float32(actual), expected, atol=0.02)


@pytest.mark.filterwarnings("ignore::jax_cudnn_fmha.FallbackWarning")
def test_a_paged_cache_and_flax_take_it_too():
    query, key, value = draw(b=1, t=2, s=32, d=16)
    paged = query, key.reshape(2, 16, 4, 16), value.reshape(2, 16, 4, 16), [[0, 1]], [32]
    decode = make_attention_fn(decode=True, is_causal=True)
    for function in (
        lambda side: fmha.paged_attention(*paged, local_window_size=side),
        lambda side: decode(query, key, value, local_window_size=side),
    ):
        np.testing.assert_allclose(*np.float32([jax.jit(function)(5), function(5)]), atol=0.02)


def test_what_cannot_be_a_side_is_refused():
    arrays = draw(t=8, d=8)
    for side in jnp.float32(3), jnp.int32([1, 2, 3]), jnp.bool_(True):
        with pytest.raises(TypeError, match="local_window_size must be an int or a pair"):
            fmha.dot_product_attention(*arrays, local_window_size=side)
    with pytest.raises(TypeError, match="sides of local_window_size as Python ints"):
        on_emulated_ranks(2)(*arrays, local_window_size=jnp.int32(3))
