"""A scale that is run-time data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.support.caches import NEWEST, paginate
from tests.support.compare import check_forward, draw, normal, spoil_primals, uneven_cotangent
from tests.support.smooth import check_derivative, jvp, jvp_of_grad, vjp

LENGTHS = {"query_seq_lengths": np.int32([32, 9]), "key_value_seq_lengths": np.int32([20, 32])}
IDS = {"segment_ids": np.int32([0] * 11 + [-1] * 9 + [1] * 12)}
SCALE = np.float32(0.2)


def gradients(primals, **options):
    """Of the query, key, value and scale."""

    @jax.jit
    def run(*arguments):
        out, pull_back = jax.vjp(
            lambda *xs: fmha.dot_product_attention(*xs[:3], scale=xs[3], **options), *arguments
        )
        return pull_back(uneven_cotangent(out.shape, out.dtype))

    return [run(*x, SCALE) for x in primals]


@pytest.mark.parametrize("t", [1, 192])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"), [(np.float16, 2000, 20.0), (jnp.bfloat16, 4, -1.37)]
)
def test_it_gives_what_a_constant_does(own, t, dtype, size, scale):
    query, key, value = draw(t=t, s=192, k=2, dtype=dtype)
    tokens = (query * size).astype(dtype), (np.float32(key) / size / scale).astype(dtype), value
    attention = functools.partial(fmha.dot_product_attention, *tokens, implementation=own)
    traced, constant = np.float32([jax.jit(attention)(scale=scale), attention(scale=scale)])
    assert np.linalg.norm(traced - constant) < 3e-4 * np.linalg.norm(constant)


BESIDE = {
    "nothing": ({}, {}),
    "zero": ({}, {"learned_scale": np.float32(0), "is_causal": True}),
    "a cap": ({}, {"logits_soft_cap": 4.0, "learned_scale": np.float32(-0.3)}),
    "a bias": ({"t": 600}, {"bias": normal((600, 600)), "return_residual": True, **LENGTHS}),
    "float16": ({"dtype": np.float16}, {"is_causal": True}),
    "float32": ({"dtype": np.float32}, {"sinks": np.float32([0, 1, 2, 3])}),
    "few queries": ({"t": 2, "s": 600}, {}),
}


@pytest.mark.crossed
@pytest.mark.emulated("*nothing*")
@pytest.mark.parametrize("derivative", [vjp, jvp])
@pytest.mark.parametrize(
    "name",
    [x if x == "nothing" else pytest.param(x, marks=pytest.mark.slow_on_cpu) for x in BESIDE],
)
def test_its_derivatives(own, name, derivative):
    sizes, options = BESIDE[name]
    options = {"learned_scale": SCALE, "implementation": own} | options
    check_derivative(derivative, *draw(**{"t": 130, "k": 2} | sizes), **options)


@pytest.mark.slow
def test_its_second_derivative(own):
    check_derivative(jvp_of_grad, *draw(dtype=np.float32), learned_scale=SCALE, implementation=own)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("scale", [0, 0.05])
def test_with_wide_heads(scale):
    tokens, options = draw(t=130, k=2, d=320), {"learned_scale": np.float32(scale)}
    check_derivative(vjp, *tokens, **options, tolerance=0.02, implementation="flash")


@pytest.mark.parametrize("options", [LENGTHS, IDS], ids=["lengths", "ids"])
def test_padding_reaches_no_gradient(implementation, options):
    clean = draw(t=32, d=16)
    both = clean, spoil_primals(clean, options)
    expected, actual = gradients(both, **options, implementation=implementation)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)
    # The scores depend only on the product of scale and query.
    terms = np.float32(actual[0]) * np.float32(clean[0]) / SCALE
    assert abs(actual[3] - terms.sum()) < 2**-7 * np.linalg.norm(terms)


def test_nan_in_a_real_row_still_shows():
    query, key, value = draw(t=32, d=16)
    query[0, 3] = np.nan
    [actual] = gradients([(query, key, value)], implementation="xla")
    assert np.isnan(actual[3])


def test_under_context_parallelism():
    def on_rank(scale, *primals):
        def loss(scale):
            out = fmha.context_parallel_attention(
                *primals, axis_name="rank", scale=scale, **LENGTHS
            )
            return jnp.float32(out).sum()

        return jax.grad(loss)(scale)

    run, clean = jax.jit(jax.vmap(on_rank, axis_name="rank")), draw(t=32, d=16)
    expected, actual = (
        run(np.full(2, SCALE), *(np.stack(np.split(x, 2, axis=1)) for x in primals))
        for primals in (clean, spoil_primals(clean, LENGTHS))
    )
    assert np.isfinite(actual).all()
    np.testing.assert_array_equal(actual, expected)


def test_over_pages(implementation):
    clean, options = draw(t=32, d=16), LENGTHS | {"scale": np.float32(0.25)}
    query, key, value = spoil_primals(clean, LENGTHS)
    cache = paginate(key, value, 16, np.isnan(key).any(axis=(2, 3)))
    paged = jax.jit(fmha.paged_attention, static_argnames="implementation")
    out = paged(query, *cache, **options, implementation=implementation)
    check_forward([out], clean, NEWEST | options)
