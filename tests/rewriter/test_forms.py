"""Work on the scores, sinks, a late division and sums of products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.support.compare import normal
from tests.support.fusion import check_fused, check_left_alone, fused_call, in_bfloat16
from tests.support.jaxprs import shapes
from tests.support.meshes import make_mesh
from tests.support.settings import lenient
from tests.support.sites import EXTRAS, MASK, PADDING, QKV, B, D, N, T, attention, causal, keep

pytestmark = pytest.mark.usefixtures("full_precision")

LEARNED = EXTRAS | {"gate": normal((B, T), np.float32), "table": normal((T, T, D), np.float32)}
PRIMALS = *QKV, LEARNED


def by_head(x):
    return x["heads"][:, None, None]


def product(query, key):
    return jnp.einsum("btnd,bsnd->bnts", query, key)


def with_sinks(before=lambda s, *_: s, sinks=by_head, first=False, kept=None, shifted=False):
    def joined(scores, x, mask):
        columns = jnp.asarray(sinks(x), scores.dtype)
        columns = jnp.broadcast_to(columns, (*scores.shape[:-1], columns.shape[-1]))
        logits = jnp.concatenate([before(scores, x, mask), columns][:: -1 if first else 1], -1)
        return logits - logits.max(-1, keepdims=True) if shifted else logits

    kept = kept or (slice(-T, None) if first else slice(T))
    return attention(joined, lambda p, *_: p[..., kept])


def divided_late(before=lambda s, _: s, after=lambda e: e, divide=None):
    @lenient()
    def function(primals, mask):
        q, k, v, _ = primals
        scores = before(product(q, k) / 4, mask)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        out = jnp.einsum("bnts,bsnd->btnd", after(weights).astype(v.dtype), v)
        sums = weights.sum(-1).swapaxes(1, 2)[..., None]
        return divide(out, sums) if divide else out / sums

    return function


def summed(combine):
    """`combine` gets a product for each head, and one whose key all heads share."""

    @lenient()
    def function(primals, mask):
        q, k, v, x = primals
        shared = jnp.einsum("btnd,bsd->bnts", q[..., 10:], k[:, :, 0, 10:])
        scores = combine(product(q[..., :10], k[..., :10]), shared, x)
        return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores).astype(v.dtype), v)

    return function


def hidden(scores, _, mask):
    return jnp.where(mask, scores, -1e9)


def switched_off(x):
    return jnp.where(by_head(x) == 2, -jnp.inf, by_head(x))


def left_padded(scores, x, _):
    return jnp.where(causal(), scores + jnp.where(PADDING, x["bias"], -jnp.inf), -1e9)


def late_sinks(primals, _):
    q, k, v, x = primals
    sinks = jnp.broadcast_to(by_head(x)[None], (B, N, T, 1))
    weights = jnp.exp(jnp.concatenate([product(q, k) / 4, sinks], -1))
    return jnp.einsum("bnts,bsnd->bntd", weights[..., :-1], v) / weights.sum(-1, keepdims=True)


def sinks_under_vmap(primals, _):
    def head(q, k, v, sink):
        scores = jnp.concatenate([q @ k.T / 4, jnp.full((T, 1), sink)], 1)
        return jax.nn.softmax(scores)[:, :-1] @ v

    *tokens, x = primals
    return jax.vmap(head, (1, 1, 1, 0))(*(y[0] for y in tokens), x["heads"])


QUICK = {
    "gated by key": (
        attention(
            lambda s, x, m: hidden(
                s * jax.nn.sigmoid(s + x["gate"][:, None, None]) * by_head(x), x, m
            )
        ),
        ["score_mod", "mask"],
    ),
    "between a cap and a bias": (
        attention(lambda s, x, _: jax.nn.relu(3 * jnp.tanh(s / 3)) * -2 + x["bias"]),
        ["soft cap 3", "score_mod", "bias"],
    ),
    "sinks, one switched off": (with_sinks(hidden, switched_off, shifted=True), ["mask", "sinks"]),
    "late division": (
        divided_late(lambda s, m: hidden(s, None, m), lambda e: jnp.where(keep(), e / 0.8, 0)),
        ["mask", "dropout", "late division"],
    ),
    "two products": (
        summed(lambda a, b, _: jnp.where(causal(), (a + b) / 4, -jnp.inf)),
        ["sum of 2 products", "causal"],
    ),
}
SLOW = {
    "a mild fill": (
        attention(lambda s, x, _: jnp.where(causal(), jnp.where(s > 0, s, s * x["scale"]), -2)),
        ["score_mod"],
    ),
    "a cap after a bias": (attention(lambda s, x, _: jnp.tanh(s + x["bias"])), ["score_mod"]),
    "a modifier as low as the fill": (
        attention(lambda s, *_: jnp.where(causal(), jnp.maximum(s - 2e9 * ~PADDING, -1e9), -1e9)),
        ["score_mod", "causal"],
    ),
    "two sinks in front": (
        with_sinks(sinks=lambda x: x["gate"][:, None, None, :2] * by_head(x), first=True),
        ["sinks"],
    ),
    "sinks beside left padding": (
        with_sinks(left_padded, switched_off),
        ["bias", "causal", "sinks"],
    ),
    "sinks and a late division": (late_sinks, ["sinks", "late division"]),
    "sinks under vmap": (sinks_under_vmap, ["sinks"]),
    "products with scales of their own": (
        summed(lambda a, b, x: 5 * jnp.tanh((a / 3 * x["scale"] - b * by_head(x) / 8) / 5)),
        ["sum of 2 products", "run-time scale", "soft cap 5"],
    ),
}
FORMS = QUICK | SLOW


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow_on_cpu) for x in SLOW)]
)
def test_fused(name):
    function, recognised = FORMS[name]
    check_fused(function, PRIMALS, MASK, recognised=recognised, implementation=None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUICK)
def test_in_bfloat16_on_flash(name):
    function = QUICK[name][0]
    check_fused(function, in_bfloat16(PRIMALS), MASK, implementation="flash", exact=function)


@pytest.mark.parametrize("name", [x for x in FORMS if "score_mod" in FORMS[x][1]])
def test_flash_compiles_the_modifier(name):
    assert "score_mod" in fused_call(FORMS[name][0], in_bfloat16(PRIMALS), MASK, gpus=["sm90"])


def test_steps_on_integers_and_a_row_that_the_modifier_hides():
    def before(scores, *_):
        halved = jax.lax.div((scores * 0 + jnp.arange(T)).astype(jnp.int32), 2)
        return jnp.minimum(halved * 0.5, jnp.where(PADDING.mT, jnp.inf, -jnp.inf))

    function = attention(before)
    actual, expected = (jax.jit(f)(PRIMALS) for f in (fmha.fuse_attention(function), function))
    assert np.isnan(expected).any()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


LEFT_ALONE = {
    "sinks by query": (with_sinks(sinks=lambda x: x["bias"][..., :1]), "sinks of its own"),
    "the wrong column cut": (with_sinks(kept=slice(1, None)), "concatenate stands between"),
    "sinks from the scores": (
        attention(
            lambda s, *_: jnp.concatenate([s, s.mean(-1, keepdims=True)], -1),
            lambda p, *_: p[..., :-1],
        ),
        "scores are used elsewhere",
    ),
    "the sinks' weight used": (
        attention(
            lambda s, *_: jnp.concatenate([s, jnp.zeros((B, N, T, 1))], -1),
            lambda p, *_: p[..., :-1] / (1 - p[..., -1:]),
        ),
        "concatenate stands between",
    ),
    "weights changed": (divided_late(after=jnp.square), "square is applied to the probabilities"),
    "a product of products": (summed(lambda a, b, _: a * b), "array of B x T x S"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_near_misses_are_reported(name):
    function, reason = LEFT_ALONE[name]
    check_left_alone(function, PRIMALS, MASK, reason=reason)


def test_a_product_with_keys_for_each_query_stays_a_bias():
    def before(scores, x, _):
        return scores + jnp.einsum("btnd,tsd->bnts", QKV[0], x["table"])

    call = fused_call(attention(before), PRIMALS)
    assert (call["query"].shape[-1], call["bias"].shape) == (D, (B, N, T, T))


@pytest.mark.parametrize(("sizes", "head_size"), [((128, 64), 192), ((256, 64), 256)])
def test_products_are_joined_only_within_the_kernels_head_sizes(sizes, head_size):
    def function(first, second):
        weights = jax.nn.softmax(product(*first[:2]) + product(*second[:2]))
        return jnp.einsum("bnts,bsnd->btnd", weights, first[2])

    call = fused_call(function, *(shapes(d=d) for d in sizes), gpus=["sm90"])
    assert (call["query"].shape[-1], "bias" in call) == (head_size, head_size != sum(sizes))


@pytest.mark.slow
def test_products_and_sinks_on_explicit_axes():
    def function(primals):
        q, k, v, shared, sinks = primals
        scores = product(q, k) + jnp.einsum("btnd,bsd->bnts", q, shared)
        columns = jnp.zeros_like(scores[..., :1]) + sinks[:, None, None]
        weights = jax.nn.softmax(jnp.concatenate([scores / 4, columns], -1))
        return jnp.einsum("bnts,bsnd->btnd", weights[..., :-1], v)

    specs = *[P("data", None, "model")] * 3, P("data"), P("model")
    with jax.set_mesh(make_mesh("explicit")):
        primals = jax.device_put((*QKV, QKV[1][:, :, 0], EXTRAS["heads"]), specs)
        check_fused(function, primals, recognised=["sum of 2 products", "sinks"])


@pytest.mark.slow
def test_weighted_values_and_sums_may_be_put_to_any_use():
    def divide(out, sums):
        return out / sums, out / sums.reshape(B, N, T, 1).swapaxes(1, 2), out / (sums + 1), out

    check_fused(divided_late(divide=divide), PRIMALS, MASK, recognised=["row maxima", "row sums"])
