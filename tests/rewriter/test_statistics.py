"""Models that read a softmax's row maxima and sums: to clip, to merge parts, or beside a sink."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_fmha as fmha
from tests.support.compare import draw
from tests.support.fusion import check_fused, check_left_alone, in_bfloat16, primitives
from tests.support.settings import lenient
from tests.support.sites import mixed, scores

pytestmark = pytest.mark.usefixtures("full_precision")

QKV = draw(b=2, t=6, s=8, n=2, d=4, dtype=np.float32)
PRIMALS = *QKV, np.float32([0.5, -1])
# The second example has no keys in the first half, and one row has none at all.
KEPT = (np.arange(8) >= np.array([1, 5])[:, None, None, None]) & (np.arange(6) != 2)[:, None]
MASKS = {
    "chosen": lambda s, kept: jnp.where(kept, s, -1e30),
    "added": lambda s, kept: s + jnp.where(kept, 0, -1e12),
    "true": lambda s, kept: jnp.where(kept, s, -jnp.inf),
}


def by_query(rows):
    return rows.swapaxes(1, 2)


def part(logits, v, shift=lambda top: top):
    top = shift(logits.max(-1, keepdims=True))
    weights = jnp.exp(logits - top)
    return mixed(weights, v), by_query(top), by_query(weights.sum(-1, keepdims=True))


def merged(mask, with_sinks=False):
    def function(primals, kept):
        q, k, v, sinks = primals
        first, second = (mask(scores(q, k[:, x]), kept[..., x]) for x in (slice(4), slice(4, 8)))
        if with_sinks:
            first = jnp.concatenate(
                [first, jnp.broadcast_to(sinks[:, None, None], (2, 2, 6, 1))], -1
            )
        top = first.max(-1, keepdims=True)
        weights = jnp.exp(first - top)
        l1, m1 = by_query(weights.sum(-1, keepdims=True)), by_query(top)
        # These values are computed after the first maximum is.
        o1, (o2, m2, l2) = mixed(weights[..., :4], 2 * v[:, :4]), part(second, v[:, 4:])
        a, b = (jnp.exp(x - jnp.maximum(m1, m2)) for x in (m1, m2))
        return (a * o1 + b * o2) / sum([a * l1, b * l2])

    return function


def sink_in_the_denominator(primals, kept, mask=MASKS["true"]):
    q, k, v, sinks = primals
    logits, sinks = mask(scores(q, k), kept), sinks[:, None, None]
    top = jnp.maximum(logits.max(-1, keepdims=True), sinks)
    weights = jnp.exp(logits - top)
    return mixed(weights / (weights.sum(-1, keepdims=True) + jnp.exp(sinks - top)), v)


def clipping(primals, kept):
    logits = MASKS["chosen"](scores(*primals[:2]), kept)
    return mixed(jax.nn.softmax(logits), primals[2]), jnp.maximum(logits.max((-2, -1)), -9)


def with_a_z_loss(primals, kept):
    logits = scores(*primals[:2])
    top = lax.stop_gradient(logits.max(-1, keepdims=True))
    total = (weights := jnp.exp(logits - top)).sum(-1, keepdims=True)
    return mixed(weights / total, primals[2]), top + jnp.log(total)


def plus_one(primals, kept):
    weights = jnp.exp(MASKS["chosen"](scores(*primals[:2]), kept))
    return mixed(weights / (1 + weights.sum(-1, keepdims=True)), primals[2])


def unmerged(primals, kept):
    """The maxima leave the function, so their gradients count."""
    return part(5 * jnp.tanh(scores(*primals[:2])), primals[2])


BOTH = "row maxima", "row sums"
FORMS = {
    "a sink in the denominator": (sink_in_the_denominator, ["mask", *BOTH]),
    "plus one": (plus_one, ["mask", "row sums"]),
    "each head's maximum": (clipping, ["mask", "row maxima"]),
    "unmerged": (unmerged, ["soft cap 5", *BOTH]),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FORMS)
def test_results_and_gradients(name):
    function, recognised = FORMS[name]
    check_fused(function, PRIMALS, KEPT, recognised=recognised)


@pytest.mark.parametrize(
    ("mask", "with_sinks"), [("chosen", True), pytest.param("added", False, marks=pytest.mark.slow)]
)
def test_parts_are_merged_even_where_they_have_no_keys(mask, with_sinks):
    check_fused(merged(MASKS[mask], with_sinks), PRIMALS, KEPT, sites=2)


@pytest.mark.slow
def test_in_16_bits_a_maximum_that_is_rounded_leaves_the_sums_finite():
    function = lenient()(lambda q, k, v: part(scores(q * 1000, k * 1000), v)[2])
    whole = lenient()(lambda q, k, v: part(scores(q * 1000, k * 1000), v))
    arguments = in_bfloat16(QKV)
    sums = jax.jit(fmha.fuse_attention(whole, implementation="xla", strict="all"))(*arguments)[2]
    np.testing.assert_allclose(np.float32(sums), np.float32(function(*arguments)), rtol=0.01)


def transposed_maxima(primals, kept):
    q, k, v = (x[:, :2] for x in primals[:3])
    out, top, total = part(scores(q, k), v)
    return out * jnp.exp(by_query(top)) / (total * jnp.exp(top))


@pytest.mark.parametrize(
    ("function", "needs_it"),
    [
        (merged(MASKS["chosen"], True), False),
        (sink_in_the_denominator, False),
        (with_a_z_loss, False),
        (unmerged, True),
        (transposed_maxima, True),
    ],
)
def test_a_maximum_gets_its_slow_derivative_only_if_it_does_not_cancel(function, needs_it):
    fused = fmha.fuse_attention(lenient()(function), strict="all")
    assert ("custom_jvp_call" in primitives(fused, PRIMALS, KEPT)) == needs_it


def test_what_the_fused_call_cannot_supply():
    def unmasked_maximum(primals):
        logits = scores(*primals[:2])
        return mixed(jax.nn.softmax(jnp.where(KEPT, logits, -1e30)), primals[2]), logits.max(-1)

    def circular(primals):
        logits = scores(*primals[:2])
        largest = logits.max()
        return mixed(jax.nn.softmax(logits), primals[2] * largest)

    check_left_alone(unmasked_maximum, PRIMALS, reason="scores are used elsewhere")
    check_left_alone(circular, PRIMALS, reason="is read before a reduce_max that the site needs")
    # That its sums are used too is not what stops this site.
    on_cudnn = fmha.fuse_attention(lenient()(with_a_z_loss), implementation="cudnn")
    assert "cuDNN does not give" in on_cudnn.report(PRIMALS, KEPT).skipped[0].reason


def test_a_maximum_keeps_its_gradient_where_xla_computes_the_scores_twice():
    """With one small head, the product is fused into each of its users."""

    def largest(bias, q, k):
        logits = jnp.einsum("td,sd->ts", q, k) * 0.3 + bias
        return logits.max(axis=-1).sum(), jax.nn.softmax(logits) @ k

    q, k = (np.random.default_rng(0).standard_normal((n, 8), np.float32) for n in (3, 32))
    gradient = jax.grad(fmha.fuse_attention(largest, strict="all"), has_aux=True)
    actual, _ = jax.jit(gradient)(np.zeros((3, 32), np.float32), q, k)
    np.testing.assert_allclose(actual, np.eye(32)[(q @ k.T).argmax(axis=-1)], atol=1e-6)
