"""The kernels for small calls. `--small` runs all other tests on them too, where they can serve."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from benchmarks.ranks import on_emulated_ranks
from jax_cudnn_fmha._backends.flash.heuristics import small
from tests.api.test_random import Dice, drawn_bias, drawn_mask, score_mod, summary, window
from tests.conftest import REAL_PAYS
from tests.support.caches import NEWEST, check_dense_cache
from tests.support.compare import check, check_forward, check_inference, draw, normal, random_mask
from tests.support.jaxprs import shapes
from tests.support.predicates import drawn_predicate
from tests.support.smooth import check_derivative, jvp, vjp

pytestmark = pytest.mark.small
FLASH = {"implementation": "flash"}


def routes(arrays, **options):
    found = fmha.explain(*arrays, **options)
    return ["for small calls" in x.reason for x in (found.forward, found.backward)]


def drawn_options(dice, b, t, s, n, dtype, seed):
    generator = np.random.default_rng(seed)
    options = {
        "is_causal": dice.sometimes(),
        "causal_alignment": dice.pick("bottom_right", "bottom_right", "top_left"),
        "local_window_size": dice.pick(None, None, window(dice)),
        "scale": dice.pick(None, None, 0.05, -0.1),
        "return_residual": dice.either(),
    }
    ids = np.sort(generator.integers(-1, 2, (b, max(t, s)), np.int32))
    rare = [
        {"query_seq_lengths": generator.integers(t + 1, size=b, dtype=np.int32)},
        {"key_value_seq_lengths": generator.integers(s + 1, size=b, dtype=np.int32)},
        {"mask": dice.pick(drawn_mask(dice, (b,), n, t, s), random_mask((b, 1, 1, s), 0.5, seed))},
        {"segment_ids": (ids[:, -t:], ids[:, -s:])},
        {"mask_mod": drawn_predicate(dice)},
        {"bias": drawn_bias(dice, (b, n, t, s), dtype)["bias"]},
        {"logits_soft_cap": 2.0},
        {"sinks": normal((n,), np.float32) * 2},
        *[{"score_mod": score_mod}] * (n <= 6),
    ]
    return options | {k: x for more in rare if dice.sometimes() for k, x in more.items()}


def drawn_case(seed, trains):
    dice = Dice(f"small {seed} {trains}")
    dtype = dice.pick(jnp.bfloat16, jnp.float16, np.float32)
    group, k = dice.pick(1, 1, 2, 3, 8), dice.pick(1, 2, 3, 4)
    widest = 128 if trains or dtype is np.float32 else 256
    d = dice.pick(64, widest, dice.integer(1, widest))
    sizes = {
        "b": dice.integer(1, 5),
        "t": dice.pick(1, dice.integer(1, 16 // group if trains else 40)),
        "s": dice.pick(dice.integer(1, 8), dice.integer(9, 70), dice.integer(70, 1200)),
        "n": k * group,
        "dtype": dtype,
        "seed": seed,
    }
    sizes, options = (
        sizes | {"k": k, "d": d, "dv": dice.pick(d, d, 32)},
        drawn_options(dice, **sizes),
    )
    learnable = ("bias", "score_mod") if trains and dtype is np.float32 else ()
    return sizes, {name: x for name, x in options.items() if name not in learnable}


@pytest.mark.flash
@pytest.mark.emulated("?-[01]")
@pytest.mark.emulated("?-[2-9]", slow=True)
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("trains", [0, 1])
def test_drawn_calls_agree_with_the_oracle(trains, seed):
    sizes, options = drawn_case(seed, trains)
    print(summary(sizes, options))
    arrays = draw(**sizes)
    assert routes(arrays, **options, **FLASH)[0]
    if trains:
        check(*arrays, **options, **FLASH, bias_grad=False, more_grids=True)
    else:
        check_inference(*arrays, **options, **FLASH)


@pytest.mark.flash
@pytest.mark.emulated
@pytest.mark.parametrize(
    "sizes",
    [{"t": 1, "s": 4, "d": 16}, {"t": 4, "s": 7, "k": 2}, {"t": 16}, {"t": 1, "s": 2000, "k": 1}],
    ids=["four heads in a tile", "two heads", "a whole tile", "many splits"],
)
def test_nan_in_one_example_reaches_no_other(sizes):
    arrays = draw(b=3, **sizes)
    assert routes(arrays, **FLASH) == [True, True]
    clean = check(*arrays, **FLASH)

    def step(*arrays):
        out, pull_back = jax.vjp(lambda *x: fmha.dot_product_attention(*x, **FLASH), *arrays)
        return out, *pull_back(out)

    spoilt = [np.where(np.arange(3).reshape(3, 1, 1, 1) == 1, x * np.nan, x) for x in arrays]
    expected, actual = (
        jax.jit(step)(*(y.astype(jnp.bfloat16) for y in x)) for x in (arrays, spoilt)
    )
    np.testing.assert_array_equal(np.float32(expected[0]), np.float32(clean["out"]))
    for x, y in zip(expected, actual, strict=True):
        np.testing.assert_array_equal(np.float32(x)[::2], np.float32(y)[::2])
        assert np.isnan(np.float32(y)[1]).all()


@pytest.mark.flash
@pytest.mark.emulated
def test_float32_keeps_its_digits_and_its_range():
    query, key, value = draw(t=3, s=100, dtype=np.float32)
    exact = fmha.dot_product_attention(query, key, value, implementation="xla")
    actual = fmha.dot_product_attention(query * 2.0**90, key / 2.0**90, value * 2.0**120, **FLASH)
    assert abs(actual / 2.0**120 - exact).max() < 1e-6


TINY = {
    "plain": {},
    "all at once": {
        "mask": random_mask((3, 1, 7, 8)),
        "key_value_seq_lengths": np.int32([8, 3, 0]),
        "logits_soft_cap": 2.0,
        "sinks": normal((4,), np.float32),
        "return_residual": True,
    },
    "one query": {"mask": random_mask((3, 1, 1, 70)), "return_residual": True},
    "one query, two heads in a tile": {"key_value_seq_lengths": np.int32([8, 3, 0])},
    "a ring": {"attention": on_emulated_ranks(2), "is_causal": True},
}


@pytest.mark.flash
@pytest.mark.emulated("all at once")
@pytest.mark.emulated("a ring", "one query*", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("name", TINY)
def test_tiny_rows_train_in_float32(name):
    sizes = {"plain": (16, 16, 4, 64), "all at once": (7, 8, 2, 20), "one query": (1, 70, 4, 72)}
    t, s, k, d = sizes.get(name, (8 if name == "a ring" else 1, 8, 4, 16))
    arrays = draw(b=3, t=t, s=s, k=k, d=d, dtype=np.float32)
    assert routes(arrays, **FLASH) == [True, True]
    check(*arrays, **TINY[name], **FLASH)


@pytest.mark.flash
@pytest.mark.emulated("vjp", slow=True)
@pytest.mark.parametrize("derivative", [vjp, jvp])
def test_their_derivatives_survive_a_one_hot_softmax(derivative):
    query, key, value = draw(t=8, d=32, dtype=np.float32)
    check_derivative(
        derivative, query * 2**16, key * 2**16, value, in_float64=True, floor=1e-3, **FLASH
    )


@pytest.mark.flash
@pytest.mark.emulated(slow=True)
def test_examples_that_share_a_bias_under_vmap():
    arrays, bias = draw(b=(3, 2), t=20, s=40, d=16), normal((2, 4, 20, 40))
    attention = jax.vmap(lambda *x: fmha.dot_product_attention(*x, bias, **FLASH))
    assert "flash_small_forward" in jax.jit(attention).lower(*arrays).as_text()
    check_forward([jax.jit(attention)(*arrays)], [*arrays, bias[None]], {})


@pytest.mark.flash
@pytest.mark.emulated
def test_the_kernel_applies_sinks_of_any_size():
    options = {"sinks": np.float32([-np.inf, 3, 200, np.inf]), "return_residual": True}
    lengths = {"key_value_seq_lengths": np.int32([300, 0])}
    check_inference(*draw(t=5, s=300, k=2), **options, **lengths, **FLASH)


@pytest.mark.flash
@pytest.mark.emulated("KSBD")
@pytest.mark.parametrize("kv_layout", ["BKSD", "KSBD"])
def test_a_cache_is_read_in_any_layout(kv_layout):
    lengths = {"key_value_seq_lengths": np.int32([300, 17])}
    arrays = draw(t=2, s=300, k=2)
    check_dense_cache(*arrays, None, kv_layout=kv_layout, **NEWEST, **lengths, **FLASH)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"b": 1, "t": 1, "s": 1024, "n": 32, "k": 8}, [True, True]),
        ({"b": 64, "t": 1, "s": 8192, "n": 32, "k": 8}, [False, True]),
        ({"b": 1, "t": 1, "s": 65536, "n": 8, "k": 1}, [False, False]),
        ({"b": 999, "t": 12, "s": 12, "n": 8}, [True, True]),
        ({"b": 999, "t": 24, "s": 24, "n": 8}, [True, False]),
        ({"b": 8, "t": 512, "s": 512, "n": 8}, [False, False]),
        ({"b": 4, "t": 1, "s": 4096, "n": 8, "dtype": jnp.float32}, [True, True]),
    ],
)
def test_which_passes_are_small_on_an_h100(sizes, expected, hopper, monkeypatch):
    monkeypatch.setattr(small, "pays", REAL_PAYS)
    assert routes(shapes(d=128, **sizes)) == expected


def _one_token_under_a_mask(devices):
    sharding = jax.sharding.SingleDeviceSharding(devices[0])
    arrays = *shapes(t=1, s=2048, n=16, k=8, d=128), None, jax.ShapeDtypeStruct((2048,), bool)
    sinks = jax.ShapeDtypeStruct((16,), jnp.float32)
    arrays, sinks = jax.tree.map(lambda x: x.update(sharding=sharding), (arrays, sinks))
    return jax.jit(fmha.dot_product_attention).lower(*arrays, sinks=sinks)


@pytest.mark.slow
def test_one_token_under_a_mask_and_sinks_is_one_launch(absent_gpus):
    hlo = absent_gpus.hlo(_one_token_under_a_mask, 1)
    assert re.findall(r" (custom-call|fusion|sort|copy)\(", hlo) == ["custom-call"]
    assert re.findall(r"kernel\W+(flash\w+)", hlo.replace("\\22", '"')) == ["flash_small_forward"]
