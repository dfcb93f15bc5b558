"""One device plays the ranks of a sharded sequence, so that the fused kernels run their parts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from benchmarks.ranks import playing
from tests.api.test_random import Dice
from tests.ops.test_sharded_sequence import DEALT, dealt_primals, drawn_case
from tests.support.compare import EXACT_RATE, check, check_forward, draw


@pytest.mark.long("2")
@pytest.mark.flash
@pytest.mark.emulated("0", "1", "2", "3", slow=True)
@pytest.mark.parametrize("seed", range(24))
def test_drawn_options_on_played_ranks(seed):
    dice = Dice(f"played {seed}")
    is_cache, sizes, options = drawn_case(dice, ranks := dice.pick(2, 4))
    print(ranks, sizes, [*options])
    with playing(ranks, splits_queries=not is_cache):
        check(*draw(**sizes), implementation="flash", more_grids=True, **options)


@pytest.mark.long("dropout")
@pytest.mark.flash
@pytest.mark.emulated("dropout", "an array", slow=True)
@pytest.mark.parametrize("name", DEALT)
def test_dealt_queries_on_played_ranks(name, deals):
    with playing(4):
        check(*dealt_primals(name), implementation="flash", **DEALT[name])
    assert len(deals) >= 2


def test_keys_that_a_mask_mod_hides_from_all_dealt_queries_may_hold_nan(own, deals):
    (query, *cache), is_real = draw(b=1, t=512, n=1, d=16), jnp.arange(512) % 9 > 0
    options = {"is_causal": True, "mask_mod": lambda b, h, q, kv: is_real[kv]}
    attention = functools.partial(fmha.dot_product_attention, **options, implementation=own)
    spoiled = (
        np.where(is_real[:, None, None], np.float32(x), np.nan).astype(x.dtype) for x in cache
    )
    with playing(2):
        out = jax.jit(lambda *xs: attention(*xs))(query, *spoiled)
    check_forward([out], [query, *cache], options)
    assert deals


@pytest.mark.parametrize(
    ("tokens", "heads"),
    [(64, 4), (64, 1), (512, 1), (36, 1)],
    ids=["heads", "queries", "dealt", "odd"],
)
def test_dropout_draws_the_same_mask_as_on_one_device(own, tokens, heads):
    options = {"dropout_rng": jax.random.key(3), "dropout_rate": 0.5, "is_causal": True}
    attention = functools.partial(fmha.dot_product_attention, **options, implementation=own)
    primals = draw(b=1, t=tokens, n=heads, d=16)
    with playing(2):
        split = jax.jit(lambda *xs: attention(*xs))(*primals)
    np.testing.assert_allclose(np.float32(split), np.float32(attention(*primals)), atol=0.04)


@pytest.mark.parametrize(("heads", "is_causal"), [(4, True), (3, False)], ids=["heads", "queries"])
def test_cudnn_follows_too(heads, is_causal):
    options = {"is_causal": is_causal, "dropout_rng": np.uint32([0, 1]), "dropout_rate": EXACT_RATE}
    with playing(2):
        check(*draw(t=64, n=heads), implementation="cudnn", **options)
