"""A rewritten decoding step reads its KV cache once, as it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.support.compare import draw, normal
from tests.support.fusion import check_fused, check_left_alone, in_bfloat16, large_operations
from tests.support.jaxprs import equations, shapes
from tests.support.settings import lenient
from tests.support.sites import attention

pytestmark = pytest.mark.usefixtures("full_precision")

B, S, K, G, D = 2, 32, 2, 3, 16
QUERY, *CACHE = draw(b=B, t=1, s=S, n=K * G, k=K, d=D, dtype=np.float32)
# The first example has no keys.
KEPT = np.arange(S) < np.array([0, 20])[:, None, None, None, None]
SIZE = B * S * K * D


def step(q, k, v, kept=KEPT, order="bskd", before=lambda s: s, after=lambda p: p):
    scores = before(jnp.einsum(f"btkgd,{order}->bkgts", q.reshape(B, -1, K, G, D), k))
    weights = jax.nn.softmax(scores if kept is None else jnp.where(kept, scores, -1e30))
    return jnp.einsum(f"bkgts,{order}->btkgd", after(weights), v)


def stored(order):
    return [np.einsum(f"bskd->{order}", x) for x in CACHE]


def site_of(function, *arguments):
    (site,) = fmha.fusion_report(lenient()(function), *arguments).fused
    return site


def test_the_kernel_takes_the_mean_for_a_row_without_keys():
    function = lambda primals, kept: step(*primals, kept, "skbd")  # noqa: E731
    (site,) = check_fused(function, (QUERY, *stored("skbd")), KEPT).fused
    assert "kv_layout SKBD" in site.passed and "q[2,1,6,16] k[32,2,2,16]" in site.shapes
    assert large_operations(SIZE, step, QUERY, *CACHE, KEPT) == []


def with_sinks(primals, kept, fill=-1e30):
    *qkv, sinks = primals
    sinks = jnp.broadcast_to(sinks.reshape(K, G, 1, 1), (B, K, G, 1, 1))

    def joined(scores):
        return jnp.concatenate([sinks, jnp.where(kept, scores, fill)], -1)

    return step(*qkv, None, before=joined, after=lambda p: p[..., 1:])


def merging(primals, kept):
    q, k, v, _ = primals
    scores = jnp.where(kept, jnp.einsum("btkgd,bskd->bkgts", q.reshape(B, 1, K, G, D), k), -1e30)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    return jnp.einsum("bkgts,bskd->btkgd", weights, v), jnp.maximum(top, -9), weights.sum(-1)


STEPS = {
    "row statistics": merging,
    "an added fill": lambda x, kept: step(*x[:3], None, before=lambda s: s + ~kept * -1e15),
    "a mild fill": lambda *x: with_sinks(*x, fill=-1e4),
    "sinks for each head of a group": with_sinks,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_no_branch(name):
    primals = QUERY, *CACHE, np.float32([-np.inf, 0.5, -2e30, 1, 2, -1])
    fused = fmha.fuse_attention(lenient()(STEPS[name]), strict="all")
    assert "fmha_rare_branch" not in {x.primitive.name for x in equations(fused, primals, KEPT)}
    check_fused(STEPS[name], primals, KEPT)


def test_float32_with_few_tiles_over_many_keys_is_left_alone():
    tokens = shapes(t=64, s=4096, n=10, dtype=np.float32)
    check_left_alone(attention(), (*tokens, {}), reason="10 tiles of queries")


def test_so_is_one_wide_head_of_a_small_image():
    check_left_alone(attention(), (*shapes(t=4096, n=1, d=512), {}), reason="faster unfused")
    assert site_of(attention(), (*shapes(b=2, t=4096, n=1, d=512), {}))


def test_a_plain_head_major_cache_needs_no_kv_layout():
    function = lambda *qkv: step(*qkv, None, "bksd")  # noqa: E731
    assert site_of(function, QUERY, *stored("bksd")).shapes.endswith("v[2,2,32,1,16]")
    assert large_operations(SIZE, function, QUERY, *stored("bksd")) == []


EIGHT_BITS = [(x * 30).astype(np.int8) for x in stored("bksd")]
SCALES = [(1 + abs(normal((B, K, S), np.float32, seed=i))) / 60 for i in (1, 2)]


def scaling_the_scores(primals, k, v):
    q, *scales = primals
    of_k, of_v = (x[:, :, None, None] for x in scales)
    return step(q, k, v, KEPT, "bksd", lambda s: s * of_k, lambda p: p * of_v)


def dequantising(primals, k, v):
    q, of_k, of_v = primals
    return step(q, k * of_k[..., None], v / (1 / of_v[..., None]), KEPT, "bksd")


@pytest.mark.parametrize("function", [scaling_the_scores, dequantising])
def test_an_8_bit_cache_is_read_in_place(function):
    function, arguments = lenient()(function), ((QUERY, *SCALES), *EIGHT_BITS)
    assert {"cache in int8", "kv_layout BKSD"} <= {*site_of(function, *arguments).passed}
    fused = jax.jit(fmha.fuse_attention(function, implementation="xla"))
    np.testing.assert_allclose(fused(*arguments), jax.jit(function)(*arguments), atol=1e-5)


def test_an_8_bit_cache_keeps_the_models_gradients():
    check_fused(scaling_the_scores, (QUERY, *SCALES), *EIGHT_BITS)


@pytest.mark.slow
def test_many_queries_get_the_8_bit_cache_multiplied_out():
    queries = normal((B, 12, K * G, D), np.float32)
    (site,) = check_fused(scaling_the_scores, (queries, *SCALES), *EIGHT_BITS).fused
    assert "widened from int8" in site.passed


def test_a_float32_query_keeps_more_digits_than_the_16_bit_cache_and_does_not_widen_it():
    @lenient()
    def function(q, k, v):
        return step(q, k, v, after=jnp.bfloat16).astype(jnp.float32)

    # Large logits, of which several share a row's weight.
    arguments = QUERY * 40, *in_bfloat16([CACHE[0] * 0.05, CACHE[1]])
    arguments = (
        arguments[0] + 200,
        arguments[1] - arguments[1].mean(-1, keepdims=True),
        arguments[2],
    )
    assert large_operations(SIZE, function, *arguments) == []
    exact = lenient()(step)(*map(np.float32, arguments))
    fused = jax.jit(fmha.fuse_attention(function, implementation="xla"))
    rounded = jax.jit(function)(np.float32(in_bfloat16(arguments[0])), *arguments[1:])
    ours, if_rounded = (np.linalg.norm(x - exact) for x in (fused(*arguments), rounded))
    assert ours < if_rounded / 3


def test_what_would_take_another_pass_stays_a_bias():
    def mild(q, k, v):
        return step(q, k, v, None, before=lambda s: s + np.float32(np.arange(S) > 20) * -1e4)

    def two_products(q, k, v):
        second = jnp.einsum("btkgd,bskd->bkgts", q.reshape(B, 1, K, G, D), v)
        return step(q, k, v, None, before=lambda s: s + second)

    assert large_operations(SIZE, mild, QUERY, *CACHE) == []
    assert large_operations(SIZE, two_products, QUERY, *CACHE) == ["dot_general"]


@pytest.mark.parametrize(("axis", "repeats", "fuses"), [(0, 1, True), (1, 1, False), (1, G, True)])
def test_a_cache_that_is_cut_out_with_gaps_fuses_only_if_the_model_copies_it(axis, repeats, fuses):
    def of_stacked(q, stacked):
        k, v = (jax.lax.index_in_dim(stacked, i, axis, keepdims=False) for i in (0, 1))
        k, v = (jnp.repeat(x.at[:, 5].set(0), repeats, axis=2) for x in (k, v))
        weights = jax.nn.softmax(jnp.einsum("btnd,bsnd->bnts", q, k))
        return jnp.einsum("bnts,bsnd->btnd", weights, v)

    arrays = (2, 1, 4 * repeats, 128), (2, 2, 4096, 4, 128)
    report = fmha.fusion_report(of_stacked, *(jax.ShapeDtypeStruct(x, "bfloat16") for x in arrays))
    assert len(report.fused) == fuses
    assert fuses or "cut out of a larger array" in report.skipped[0].reason


def test_a_site_that_would_copy_the_cache_is_left_alone():
    by_feature = lambda *qkv: step(*qkv, order="bkds")  # noqa: E731
    check_left_alone(by_feature, QUERY, *stored("bkds"), reason="no kv_layout describes")
    check_left_alone(step, QUERY, *in_bfloat16(CACHE), reason="Pass compute_dtype")
    narrowed = fmha.fuse_attention(lenient()(step), compute_dtype=jnp.bfloat16)
    (site,) = narrowed.report(QUERY, *in_bfloat16(CACHE)).fused
    assert "narrowed from float32" in site.recognised
