"""Biases, score modifiers and dropout inside the flash kernels. `check` puts NaN in all padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import score_mods
from jax_cudnn_fmha._backends.flash.launch import bias_gradient
from tests.api.test_attention import label
from tests.api.test_score_mod import unforeseen_fill
from tests.backends.flash.test_kernels import CAUSAL, check, draw
from tests.support import modifiers
from tests.support.compare import (
    EXACT_RATE,
    attention_with,
    drawn_dropout_mask,
    normal,
    random_mask,
)
from tests.support.jaxprs import shapes, training_step
from tests.support.modifiers import LEARNED

pytestmark = pytest.mark.flash

KEY = np.uint32([0, 5])
LENGTHS = {"query_seq_lengths": np.int32([130, 190]), "key_value_seq_lengths": np.int32([264, 70])}
IDS = np.int32([0, -1, 2, 1])[np.arange(264) // 70]
BESIDE = {
    "lengths": LENGTHS | CAUSAL,
    "ids and a cap": {"segment_ids": (IDS[:200], IDS), "logits_soft_cap": 3.0},
    "masks": {
        "mask": random_mask((2, 1, 1, 264)),
        "mask_mod": lambda b, h, q, kv: (kv // 64 + q // 64 + h) % 3 > 0,
    },
}


def arrays(**sizes):
    """Several tiles along both sides, of which the last are partly filled."""
    return draw(**{"t": 200, "s": 264, "k": 2, "d": 64} | sizes)


@pytest.mark.parametrize("name", modifiers.OPERATIONS)
def test_each_operation(name):
    check(*arrays(b=1), score_mod=modifiers.of_distance(name))


@pytest.mark.parametrize(
    "function",
    [
        lambda s: jnp.expm1(s * 1e-7) * 1e7 + jnp.log1p(s * 1e-7) * 1e7,
        lambda s: jnp.sin(s + 1000) + jax.lax.erf(s) + jax.lax.erf_inv(jnp.tanh(s) / 2),
        lambda s: jax.lax.digamma(s * s + 1) + jax.lax.bessel_i0e(s) + jax.lax.igamma(2.0, s * s),
    ],
    ids=["small arguments", "sin and erf", "special"],
)
def test_accurate_functions(function):
    check(*arrays(b=1, t=60, s=32), score_mod=lambda s, *_: function(s), error_cap=0.01)


def test_a_huge_fill_that_is_known_only_at_run_time():
    check(*arrays(), score_mod=unforeseen_fill, learned=np.float32(-1e9))


@pytest.mark.emulated("summed-*", slow=True)
@pytest.mark.emulated("summed-a table by distance", "apart-a gate by query")
@pytest.mark.sanitized
@pytest.mark.parametrize("name", LEARNED)
def test_gradients_of_learned_arrays(name, parts):
    # With wider heads, a look-up would become a bias.
    primals = arrays(d=32 if name in ("a table by both", "indices out of range") else 64, dv=8)
    check(*primals, **LEARNED[name], **LENGTHS, return_residual=True, more_grids=True)


def test_a_look_up_that_many_examples_share_becomes_a_bias():
    primals, table = arrays(b=4, t=49, s=49), LEARNED["a table by both"]
    route = fmha.explain(*primals, score_mod=table["score_mod"](jnp.asarray(table["learned"])))
    assert "score_mod_as_bias" in dict(route.backward.adapters)
    check(*primals, **table, deterministic_grad=True, mask_mod=BESIDE["masks"]["mask_mod"])


@pytest.mark.parametrize("d", [32, 128, 256])
@pytest.mark.parametrize("beside", BESIDE)
def test_a_t5_table_beside_masks(beside, d):
    options = {"score_mod": score_mods.t5_relative_bias, "learned": normal((32, 4), np.float32)}
    check(*arrays(d=d), **options, **BESIDE[beside], more_grids=True)


@pytest.mark.emulated("summed-64-float32")
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_a_bias_in_tiles(d, dtype, parts):
    check(*arrays(d=d), normal((4, 200, 264), dtype), **LENGTHS, more_grids=True)


@pytest.mark.emulated("b1ts-201", "bn1s-264")
@pytest.mark.sanitized
@pytest.mark.parametrize("s", [264, 201])
@pytest.mark.parametrize("pattern", ["bnts", "b1ts", "11ts", "bn1s", "111s", "b1t1"])
def test_each_broadcast_of_a_bias(pattern, s):
    shape = [{"b": 2, "n": 4, "t": 200, "s": s, "1": 1}[axis] for axis in pattern]
    options = {"local_window_size": (60, 9), "return_residual": True, "more_grids": True}
    check(*arrays(s=s), normal(shape, jnp.float16), **options)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_much_shared_bias_with_odd_rows(dtype):
    check(*arrays(b=9, t=197, s=197, n=2), normal((2, 197, 197), dtype))


@pytest.mark.emulated("3-lengths", slow=True)
@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize("count", [1, 3])
def test_a_bias_gradient_in_parts_beside_masks(beside, count, monkeypatch):
    monkeypatch.setattr(bias_gradient, "choose_parts", lambda *_: count)
    jax.clear_caches()
    check(*arrays(), normal((200, 264)), **BESIDE[beside], more_grids=True)


def test_more_tiles_of_a_bias_than_sms():
    check(*arrays(b=3, t=520, s=648, n=12, d=32), normal((12, 520, 648)), **CAUSAL)


# The older CPU code generator, which conftest.py picks on jax 0.10, rounds a tiny negative number
# to NaN in e4m3fnuz. So only a GPU runs that case.
@pytest.mark.emulated("float8_e4m3fn", "float8_e5m2", "float64", slow=True)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float64"])
def test_a_bias_of_a_rare_dtype(dtype):
    primals, d_out = arrays(b=1), normal((1, 200, 4, 64))
    bias, step = normal((200, 264), jnp.dtype(dtype)), training_step(implementation="flash")
    with jax.enable_x64(dtype == "float64"):
        actual, wide = (
            jax.device_get(step([*primals, x], d_out)) for x in (bias, np.float32(bias))
        )
    assert actual[4].dtype == bias.dtype
    for found, expected in zip(actual, wide, strict=True):
        expected = np.float32(expected.astype(found.dtype))
        assert np.linalg.norm(np.float32(found) - expected) <= 0.02 * np.linalg.norm(expected)


def test_a_bias_gradient_is_rounded_once():
    """The float32 bias's gradient is the unrounded sum."""
    primals, d_out, bias = arrays(b=24, t=128, s=128), normal((24, 128, 4, 64)), normal((128, 128))
    step = training_step(implementation="flash")
    narrow, wide = (np.asarray(step([*primals, x], d_out)[4]) for x in (bias, np.float32(bias)))
    assert (narrow == wide.astype(narrow.dtype)).mean() > 0.99
    assert (wide != np.float32(narrow)).mean() > 0.9


@pytest.mark.emulated("summed-dropout_rng-128", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("d", [32, 128, 256])
@pytest.mark.parametrize("kind", ["dropout_rng", "dropout_mask"])
def test_dropout(kind, d, parts):
    given = KEY if kind == "dropout_rng" else random_mask((4, 200, 264))
    check(*arrays(d=d), **{kind: given}, dropout_rate=EXACT_RATE, **LENGTHS, more_grids=True)


@pytest.mark.parametrize("parts", ["summed"], indirect=True)
def test_one_warp_draws_beside_those_that_add_in_turns(parts):
    options = {"dropout_rng": KEY, "dropout_rate": EXACT_RATE, "deterministic_grad": True}
    check(*arrays(b=9, t=260, n=8), **options, **CAUSAL, more_grids=True)


@pytest.mark.emulated("t=77*")
@pytest.mark.parametrize("sizes", [{}, {"t": 77, "s": 333, "d": 128}, {"b": (3, 2)}], ids=label)
def test_blockwise_draws_the_same_mask(sizes):
    flash, blockwise = (
        drawn_dropout_mask(
            attention_with(x, dropout_rate=0.3), arrays(**sizes), {"dropout_rng": KEY}
        )
        for x in ("flash", "xla")
    )
    assert 0.69 < flash.mean() < 0.71
    np.testing.assert_array_equal(flash, blockwise)


@pytest.mark.filterwarnings("ignore::jax_cudnn_fmha.FallbackWarning")
def test_blockwise_goes_back_through_the_mask_that_flash_drew():
    options = {"dropout_rate": EXACT_RATE, "dropout_rng": KEY, "deterministic_grad": True}
    check(*arrays(), **LEARNED["a factor by distance"], **options, implementation=None)


@pytest.mark.emulated("apart-masks", slow=True)
@pytest.mark.parametrize("beside", BESIDE)
def test_everything_together(beside, parts):
    dropout = {"dropout_rate": EXACT_RATE, "dropout_rng": KEY}
    options = (
        LEARNED["a gate by key"] | dropout | BESIDE[beside] | {"sinks": np.float32([0, 1, 2, 3])}
    )
    check(*arrays(), normal((4, 200, 264)), **options, more_grids=True)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("name", ["slopes", "t5", "a bias", "a bias by key"])
def test_deterministic_gradients_repeat_their_bits(name, implementation):
    shape, options_from = {
        "slopes": ((6,), lambda x: {"score_mod": LEARNED["slopes"]["score_mod"](x)}),
        "t5": ((32, 4), lambda x: {"score_mod": score_mods.t5_relative_bias(x)}),
        "a bias": ((1024, 1024), lambda x: {"bias": x}),
        "a bias by key": ((1024,), lambda x: {"bias": x}),
    }[name]
    attention = attention_with(implementation, deterministic_grad=True)

    @jax.jit
    def gradient(learned, primals):
        out, pull_back = jax.vjp(lambda x: attention(*primals, **options_from(x)), learned)
        return pull_back(out)[0]

    given = jax.device_put((normal(shape, np.float32), arrays(b=4, t=1024, s=1024)))
    results = [np.asarray(gradient(*given)) for _ in range(20)]
    assert results[0].any() and len({x.tobytes() for x in results}) == 1


@pytest.mark.gpu
@pytest.mark.large
def test_a_t5_table_takes_linear_memory():
    def memory(with_table):
        def step(table, *primals):
            def attention(table, *primals):
                score_mod = score_mods.t5_relative_bias(table) if with_table else None
                return fmha.dot_product_attention(
                    *primals, score_mod=score_mod, implementation="flash"
                )

            out, pull_back = jax.vjp(attention, table, *primals)
            return out, pull_back(out)

        given = jnp.zeros((32, 16)), *(jnp.ones(x.shape, x.dtype) for x in shapes(t=65536, n=16))
        compiled = jax.jit(step).lower(*given).compile()
        assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(compiled(*given)))
        sizes = compiled.memory_analysis()
        return sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes

    plain, with_table = memory(False), memory(True)
    print(f"{with_table / 1e9:.3f} GB with the table, and {plain / 1e9:.3f} GB without")
    assert with_table < 1.3 * plain
