"""Float32's accuracy, `precision`, and `accurate_grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha.flax import attention_fn, make_attention_fn
from tests.api.test_large_logits import OPTIONS, tied
from tests.conftest import TOO_WIDE
from tests.support.compare import check, draw, normal, random_mask
from tests.support.jaxprs import equations, shapes
from tests.support.smooth import check_derivative, jvp, vjp

BOUND = 5e-6
check_in_float64 = functools.partial(check_derivative, in_float64=True, tolerance=BOUND)


@TOO_WIDE("flash-*'d': *")
@pytest.mark.parametrize(
    "sizes",
    [
        {"t": 197, "k": 2},
        *(
            pytest.param(x, marks=pytest.mark.gpu)
            for x in (
                {"t": 300, "d": 128},
                {"t": 100, "d": 256},
                {"t": 100, "d": 72, "dv": 20},
                {"b": 1, "n": 1, "t": 64, "s": 2**14},
                {"b": 1, "n": 1, "t": 2**17, "s": 64},
            )
        ),
    ],
    ids=str,
)
def test_float32_keeps_its_accuracy(own, sizes):
    query, key, value = draw(**sizes, dtype=np.float32)
    # With a mean in the values, truncated sums would drift.
    for derivative in vjp, jvp:
        print(check_in_float64(derivative, query, key, value + 0.5, implementation=own))


@pytest.mark.flash
def test_float32_over_a_very_long_row():
    """A mean in the values would cancel in dQ, and magnify its error. docs/training.md says so."""
    tokens = draw(b=1, n=1, t=64, s=2**17, dtype=np.float32)
    check_in_float64(vjp, *tokens, implementation="flash")


@pytest.mark.flash
@pytest.mark.emulated(slow=True)
def test_a_float32_tangent_over_a_long_row_of_values_with_a_mean():
    """It is a small difference of two long sums."""
    query, key, value = draw(b=1, n=1, t=64, s=2**16, dtype=np.float32)
    check_in_float64(jvp, query, key, value + 0.5, implementation="flash")


def scaled(by_query, by_value, by_cotangent):
    def derivative(f, x, _, cotangents):
        x = {
            "query": x["query"] * by_query,
            "key": x["key"] / by_query,
            "value": x["value"] * by_value,
        }
        return vjp(f, x, _, (cotangents[0] * by_cotangent,))

    return derivative


@pytest.mark.flash
@pytest.mark.parametrize("large", [1e-6, 1e6])
@pytest.mark.parametrize("which", [*np.eye(3, dtype=int).tolist(), [1, 1, 1], [1, -1, 1]], ids=str)
def test_float32_at_any_magnitude(which, large):
    derivative, tokens = scaled(*(large**x for x in which)), draw(t=700, dtype=np.float32)
    check_in_float64(derivative, *tokens, is_causal=True, implementation="flash")
    check_in_float64(derivative, *tokens, precision="high", tolerance=1e-3, implementation="flash")


@pytest.mark.flash
def test_huge_hidden_tokens_cost_the_others_no_digits():
    query, key, value = draw(t=200, dtype=np.float32)
    key[:, 150:], value[:, 150:] = 1e15, 1e30
    check_in_float64(vjp, query, key, value, mask=np.arange(200) < 150, implementation="flash")


@pytest.mark.emulated(slow=True)
@pytest.mark.flash
@pytest.mark.parametrize("name", OPTIONS)
def test_float32_under_huge_logits(name):
    t, options = OPTIONS[name]
    query, key, value = draw(t=t, k=2, d=64, dtype=np.float32)
    check(query * 2**16, key * 2**16, value, **options, implementation="flash")
    if name in ("plain", "several tiles"):
        check(*tied(t, 2.0**9), **options, implementation="flash")


@TOO_WIDE("128-128-None", "256-*")
@pytest.mark.emulated("24-40-tensorfloat32", slow=True)
@pytest.mark.emulated("24-40-None")
@pytest.mark.flash
@pytest.mark.sanitized
@pytest.mark.parametrize("precision", [None, "tensorfloat32"])
@pytest.mark.parametrize(("d", "dv"), [(24, 40), (128, 128), (256, 200)])
def test_float32_on_each_kind_of_tile(d, dv, precision):
    tokens = draw(t=131, s=203, k=2, d=d, dv=dv, dtype=np.float32)
    options = {"key_value_seq_lengths": np.int32([203, 70]), "bias": normal((4, 131, 203), "f")}
    options |= {"precision": precision, "tolerance": 1e-3 if precision else BOUND}
    for derivative in vjp, jvp:
        check_in_float64(derivative, *tokens, **options, is_causal=True, implementation="flash")


def takes_tf32(function, **options):
    found = equations(functools.partial(function, **options), *shapes(dtype=jnp.float32))
    (config,) = (x.params["config"] for x in found if x.primitive.name == "fmha_attend")
    return config.tf32


PRESETS = lax.DotAlgorithmPreset
FINE = [None, "highest", "float32", lax.Precision.HIGHEST, ("high", "highest")]
FINE += [PRESETS.F32_F32_F32, "TF32_TF32_F32_X3", PRESETS.BF16_BF16_F32_X6]
COARSE = ["tensorfloat32", "high", "default", "bfloat16", lax.Precision.DEFAULT, ["high", "high"]]
COARSE += [PRESETS.TF32_TF32_F32, "BF16_BF16_F32", lax.DotAlgorithm("f2", "f2", "f4")]


@pytest.mark.parametrize("precision", FINE + COARSE, ids=str)
def test_precision_is_what_einsum_takes(precision):
    assert takes_tf32(fmha.dot_product_attention, precision=precision) == (precision in COARSE)


def test_none_follows_the_default_and_a_bad_one_is_named():
    with jax.default_matmul_precision("tensorfloat32"):
        assert takes_tf32(fmha.dot_product_attention)
        assert not takes_tf32(fmha.dot_product_attention, precision="highest")
        assert not takes_tf32(fmha.dot_product_attention, accurate_grad=True)
    with pytest.raises(ValueError, match=r"precision must be what jnp\.einsum takes.*got 'tf32'"):
        fmha.dot_product_attention(*draw(), precision="tf32")


def test_flax_and_the_rewriter_pass_on_the_models_precision():
    def model(q, k, v, first, second):
        weights = jax.nn.softmax(jnp.einsum("btnd,bsnd->bnts", q, k, precision=first))
        return jnp.einsum("bnts,bsnd->btnd", weights, v, precision=second)

    assert takes_tf32(attention_fn, precision="high") and not takes_tf32(attention_fn)
    assert takes_tf32(make_attention_fn(precision="high"), precision=None)
    for first, second in ("high", "default"), ("high", "highest"), (None, None):
        fused = fmha.fuse_attention(functools.partial(model, first=first, second=second))
        assert takes_tf32(fused) == (second == "default")


def shared_mean(**sizes):
    query, key, value = draw(**{"t": 512, "k": 2, "d": 32} | sizes)
    query[..., :16] = key[..., :16] = 30
    return (query, key, value), {}


def mean_in_the_keys_alone(**sizes):
    (query, key, value), _ = shared_mean(**sizes)
    query[..., :16] = 0
    return (query, key, value), {}


def errors_of(tokens, **options):
    _, gradients = check_derivative(vjp, *tokens, tolerance=np.inf, in_float64=True, **options)
    print(options.get("accurate_grad"), gradients)
    return gradients


@pytest.mark.slow_on_cpu("xla")
def test_accurate_grad_mends_what_16_bits_spoil(own, rounding_as_on_a_gpu):
    tokens, options = shared_mean()
    plain, accurate = (
        errors_of(tokens, **options, accurate_grad=x, implementation=own) for x in (False, True)
    )
    assert plain["query"] > 0.02
    assert max(accurate.values()) < 0.01


def with_a_huge_key(**options):
    query, key, value = draw(t=192, k=2)
    query[..., 0], key[:, 100, :, 0] = -1, 1e18
    return (query, key, value), options


def with_a_mean_in_one_document():
    query, key, value = draw(t=192, k=2)
    key[:, 96:, :, :16] += 60
    return (query, key, value), {"segment_ids": np.arange(192) // 96}


UNLIKE_THE_OTHERS = {
    "a later key": lambda: with_a_huge_key(is_causal=True),
    "a key without weight": with_a_huge_key,
    "another document": with_a_mean_in_one_document,
}


@pytest.mark.parametrize("name", UNLIKE_THE_OTHERS)
def test_accurate_grad_heeds_only_a_rows_own_keys(own, name, rounding_as_on_a_gpu):
    tokens, options = UNLIKE_THE_OTHERS[name]()

    def of_first_rows(f, *arguments):
        return vjp(f, *arguments)[1]["query"][:, :96]

    options |= {"accurate_grad": True, "implementation": own}
    check_derivative(of_first_rows, *tokens, **options, tolerance=4e-3)


BESIDE_IT = {
    "a logsumexp and lengths": {
        "return_residual": True,
        "is_causal": True,
        "key_value_seq_lengths": np.int32([400, 0]),
    },
    "sinks": {"sinks": np.float32([-9, -2, 3, 8]), "segment_ids": np.arange(512) // 200 - 1},
    "a cap": {"logits_soft_cap": 50.0},
    "dropout": {"dropout_rate": 0.3, "dropout_mask": random_mask((512, 512))},
    "a bias": {"bias": normal((4, 512, 512)), "deterministic_grad": True},
    "a modifier": {"score_mod": lambda score, *_: score / 2, "scale": -0.2},
    "a learned scale": {"learned_scale": np.float32(-0.2)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BESIDE_IT)
def test_accurate_grad_beside_other_options(own, name, rounding_as_on_a_gpu):
    tokens, _ = mean_in_the_keys_alone()
    errors = errors_of(tokens, **BESIDE_IT[name], accurate_grad=True, implementation=own)
    assert max(errors.values()) < 0.01


@pytest.mark.emulated("*-32-200")
@pytest.mark.flash
@pytest.mark.sanitized
@pytest.mark.parametrize(("d", "t"), [(32, 200), (64, 512), (96, 300), (128, 300), (256, 130)])
def test_accurate_grad_on_each_kind_of_launch(d, t, parts):
    tokens, _ = mean_in_the_keys_alone(d=d, t=t)
    errors = errors_of(tokens, is_causal=True, accurate_grad=True, implementation="flash")
    assert max(errors.values()) < 0.005


def test_cudnn_refuses_accurate_grad():
    with pytest.raises(fmha.UnsupportedError, match="accurate_grad"):
        fmha.dot_product_attention(*draw(), accurate_grad=True, implementation="cudnn")
