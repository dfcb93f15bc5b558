"""A key that the masks hide from every query is padding. The checks put NaN there."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.conftest import TOO_WIDE
from tests.support.compare import check, check_inference, draw, normal, random_mask
from tests.support.smooth import check_derivative, jvp, jvp_of_grad

T, S = 130, 333
BY_KEY = random_mask((2, 1, 1, S)) & (np.arange(S) >= 70)
MASKS = {
    "by key": BY_KEY,
    "by key and head": BY_KEY & random_mask((4, 1, S), seed=1),
    "by query too": BY_KEY & random_mask((T, S), seed=2),
}


@pytest.mark.emulated("*by key")
@pytest.mark.parametrize("name", MASKS)
def test_in_training(implementation, name):
    check(*draw(t=T, s=S, k=2), mask=MASKS[name], implementation=implementation)


@pytest.mark.emulated("*-64-5")
@pytest.mark.parametrize("t", [1, 5])
@pytest.mark.parametrize("d", [64, pytest.param(320, marks=pytest.mark.hopper)])
def test_in_a_cache(own, t, d):
    check_inference(*draw(t=t, s=S, k=2, d=d), mask=BY_KEY, implementation=own)


@TOO_WIDE("*320*")
@pytest.mark.flash
@pytest.mark.sanitized
@pytest.mark.parametrize(
    "sizes",
    [{"d": 128}, {"dtype": np.float16}, {"dtype": np.float32}, {"d": 256}, {"d": 320}],
    ids=str,
)
def test_on_each_kind_of_launch(sizes, parts):
    bias = normal((T, S)) if sizes.get("d", 0) <= 256 else None
    check(*draw(t=T, s=S, k=2, **sizes), bias, mask=BY_KEY, implementation="flash")


@pytest.mark.parametrize("derivative", [jvp, pytest.param(jvp_of_grad, marks=pytest.mark.slow)])
def test_in_other_derivatives(own, derivative):
    check_derivative(derivative, *draw(t=T, s=S, k=2), mask=BY_KEY, implementation=own)


FORMS = {
    "a mask_mod": lambda _: {"mask_mod": lambda b, h, i, j: jnp.asarray(BY_KEY)[b, 0, 0, j]},
    "a BlockMask": lambda mask: {"mask": fmha.block_mask(mask)},
}


@pytest.mark.parametrize("name", FORMS)
def test_in_other_forms(own, name):
    def attention(*tokens, mask, **options):
        return fmha.dot_product_attention(*tokens, **FORMS[name](mask), **options)

    check(*draw(t=T, s=S, k=2), mask=BY_KEY, attention=attention, implementation=own)


def test_under_a_constant_that_looks_like_a_band(own):
    band = np.tri(T, S, dtype=bool)

    def attention(*tokens, mask, **options):
        return fmha.dot_product_attention(*tokens, mask=band, **options)

    check(*draw(t=T, s=S, k=2), mask=band, attention=attention, implementation=own)
