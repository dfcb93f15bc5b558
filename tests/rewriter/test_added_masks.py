"""Masks that a model adds to its scores skip tiles, and are never summed into a larger array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.support.compare import draw, normal
from tests.support.fusion import check_fused, in_bfloat16, large_operations
from tests.support.sites import attention, causal

pytestmark = pytest.mark.usefixtures("full_precision")

B, T, N = 2, 12, 2
QKV = draw(b=B, t=T, n=N, d=4, dtype=np.float32)
# 0 is padding, which sees no key.
IDS = np.int32([[1] * 5 + [2] * 4 + [0] * 3, [0] * 2 + [1] * 10])


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None, :]


def real(ids):
    return (ids > 0)[:, None, None, :]


def hiding(kept):
    return ~kept * -1e15


def capped(scores):
    return 3 * jnp.tanh(scores / 3)


def passed(before, primals=(*QKV, {})):
    return fmha.fusion_report(attention(before), primals, IDS).fused[0].passed


FORMS = {
    "summed first": lambda s, _, x: (
        capped(s) + (0.0 + hiding(causal(T)) + hiding(same(x) & real(x)))
    ),
    "beside a true mask": lambda s, _, x: jnp.where(causal(T), s, -jnp.inf) + hiding(real(x)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FORMS)
def test_a_row_that_every_key_is_hidden_from_attends_to_the_least_hidden(name):
    (site,) = check_fused(attention(FORMS[name]), (*QKV, {}), IDS).fused
    assert site.passed[-2:] == ("mask as a rule", "bias as an array [2,1,12,1]")


def test_where_each_query_sees_itself_the_band_stays():
    def before(scores, _, ids):
        return capped(scores) + (hiding(causal(T)) + hiding(same(ids))).astype(scores.dtype)

    assert passed(before, in_bfloat16((*QKV, {}))) == ("mask as a band", "mask as a rule")

    def with_other_ids(scores, _, ids):
        return capped(scores) + hiding(causal(T) & (ids[:, None, :, None] == ids[::-1, None, None]))

    assert "mask as a band" not in passed(with_other_ids)


def test_adding_zero_is_no_bias():
    assert passed(lambda s, *_: s + 0) == ()


def test_bfloat16_rounds_minus_1e4_and_it_is_still_a_fill():
    before = lambda s, *_: jnp.where(causal(T), s, -1e4)  # noqa: E731
    assert passed(before, in_bfloat16((*QKV, {}))) == ("mask as a band",)


def test_a_padding_term_is_not_summed_with_a_shared_bias():
    def before(scores, extras, kept):
        return scores + (1e9 * (kept[:, None, None] - 1) + extras["pair"])

    arguments = (*QKV, {"pair": normal((N, T, T), np.float32)}), np.float32(IDS > 0)
    check_fused(attention(before), *arguments)
    assert large_operations(B * N * T * T, attention(before), *arguments) == []


def test_clearing_the_rows_without_keys_is_no_dropout():
    function = attention(
        lambda s, _, x: jnp.where(same(x) & real(x), s, -1e30),
        lambda p, _, x: jnp.where((same(x) & real(x)).any(-1, keepdims=True), p, 0),
    )
    assert fmha.fusion_report(function, (*QKV, {}), IDS).fused[0].recognised[-1] == "cleared rows"
    fused = jax.jit(fmha.fuse_attention(function, implementation="xla"))
    np.testing.assert_allclose(
        fused((*QKV, {}), IDS), jax.jit(function)((*QKV, {}), IDS), atol=1e-5
    )
