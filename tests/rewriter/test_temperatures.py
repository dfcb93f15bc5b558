"""Factors on the float32 logits of 16-bit tokens, which must not be rounded into the query."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.support.compare import draw, random_mask
from tests.support.fusion import check_left_alone, fused_call, results_and_gradients
from tests.support.jaxprs import shapes
from tests.support.meshes import make_mesh
from tests.support.settings import lenient
from tests.support.smooth import relative_errors

pytestmark = pytest.mark.usefixtures("full_precision", "rounding_as_on_a_gpu")

B, T, N, D = 2, 64, 4, 64
# Every fifth row sees nothing.
MASK = random_mask((B, 1, T, T)) & (np.arange(T) % 5 > 0)[:, None]
BY_HEAD, BY_EXAMPLE, BY_QUERY, BY_ROW = (N, 1, 1), (B, 1, 1, 1), (T, 1), (B, N, T, 1)
RISING = np.linspace(0.9, 1.5, N, dtype=np.float32).reshape(BY_HEAD)


def for_each_head(tokens):
    *outer, heads, features = tokens.shape
    groups = jnp.broadcast_to(tokens[..., None, :], (*outer, heads, N // heads, features))
    return groups.reshape(*outer, N, features)


def product(query, key):
    return jnp.einsum("btnd,bsnd->bnts", query, key, preferred_element_type=jnp.float32)


def model(logits):
    """`logits` takes query, key, the temperature and the mask."""

    @lenient()
    def function(primals, mask):
        query, key, value, temperature = primals
        key, value = map(for_each_head, (key, value))
        weights = jax.nn.softmax(logits(query, key, temperature, mask))
        return jnp.einsum("bnts,bsnd->btnd", weights.astype(value.dtype), value)

    return function


def of_scores(change):
    return model(lambda q, k, *rest: change(product(q, k) / 8, *rest))


def of_halves(combine):
    def logits(q, k, temperature, _):
        first, second = (product(q[..., x], k[..., x]) / 8 for x in (slice(32), slice(32, None)))
        return combine(first, second, temperature)

    return model(logits)


TIMES = of_scores(lambda s, t, _: s * t)
CAPPED = of_scores(lambda s, t, _: 50 * jnp.tanh(s * t / 50))
CHOSEN = of_scores(lambda s, t, m: jnp.where(m, s * t, -1e9))
ADDED = of_scores(lambda s, t, m: s * t + jnp.where(m, 0, -1e9))
# The model, the temperature's shape, and the number of key heads.
FORMS = {
    "a scalar": (TIMES, (), N),
    "by head": (TIMES, BY_HEAD, N),
    "by example": (TIMES, BY_EXAMPLE, N),
    "a divisor": (of_scores(lambda s, t, _: s * 16 / t), BY_HEAD, N),
    "grouped heads": (TIMES, BY_HEAD, 2),
    "a cap": (CAPPED, BY_HEAD, N),
    "a chosen fill": (CHOSEN, BY_HEAD, N),
    "an added fill": (ADDED, BY_HEAD, 2),
    "on a sum": (of_halves(lambda a, b, t: (a + b) * t), BY_HEAD, N),
    "by query": (TIMES, BY_QUERY, N),
    "by query, head and example": (TIMES, BY_ROW, 2),
    "by query, a cap": (CAPPED, BY_QUERY, N),
    "by query, a chosen fill": (CHOSEN, BY_QUERY, N),
    "by query, an added fill": (ADDED, BY_QUERY, N),
    "a constant ratio": (of_halves(lambda a, b, t: (a * 0.3 + b * 1.4) * t), (), N),
    "a constant array on one product": (of_halves(lambda a, b, t: (a * RISING + b) * t), (), N),
    "on one of two products, by query": (of_halves(lambda a, b, t: a + b * t), BY_QUERY, 2),
    "on one of two products": (of_halves(lambda a, b, t: a * t * 1.4 + b), BY_HEAD, N),
}


def inputs(name, level, dtype=jnp.bfloat16):
    _, shape, heads = FORMS[name]
    spread = np.linspace(1, 1.05, np.prod(shape, dtype=int)).reshape(shape)
    return *draw(b=B, t=T, n=N, k=heads, d=D, dtype=dtype), np.asarray(level * spread, np.float32)


def assert_accurate(function, primals, implementation, placed=lambda x: x):
    """The output and each gradient are within 1% of float32's, or twice the original's error."""
    wide = jax.tree.map(lambda x: x.astype(np.float32), primals)
    fused = fmha.fuse_attention(function, implementation=implementation, strict=True)

    def results(f, primals):
        # The same cotangent for all three.
        return results_and_gradients(lambda *xs: f(*xs).astype(dtype), placed((primals, MASK)))

    dtype = primals[0].dtype
    exact = results(function, wide)
    ours, original = (relative_errors(results(f, primals), exact) for f in (fused, function))
    assert all(x <= max(0.01, 2 * y) for x, y in zip(ours, original, strict=True)), (ours, original)


QUICK = "by head", "an added fill", "by query"


@pytest.mark.crossed
@pytest.mark.sampled(3)
@pytest.mark.parametrize("level", [pytest.param(2.7, marks=pytest.mark.slow_on_cpu), 5.3])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow_on_cpu] * (x not in QUICK)) for x in FORMS]
)
def test_in_bfloat16(name, level, own):
    assert_accurate(FORMS[name][0], inputs(name, level), own)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["by head", "an added fill", "by query", "a constant ratio"])
def test_in_float16(name, own):
    assert_accurate(FORMS[name][0], inputs(name, 5.3, jnp.float16), own)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["a constant ratio", "a constant array on one product"])
def test_summed_products_under_large_logits(name, own):
    assert_accurate(FORMS[name][0], inputs(name, 21.0), own)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_on_explicit_axes(name):
    function, shape, _ = FORMS[name]
    spec = {BY_HEAD: P("model"), BY_EXAMPLE: P("data"), BY_ROW: P("data", "model")}.get(shape, P())
    specs = (*[P("data", None, "model")] * 3, spec), P("data")
    with jax.set_mesh(make_mesh("explicit", data=2, model=2)):
        assert_accurate(function, inputs(name, 5.3), "xla", lambda x: jax.device_put(x, specs))


def rounded(function):
    return lambda q, k, *rest: function(jnp.einsum("btnd,bsnd->bnts", q, k), *rest)


@pytest.mark.parametrize(
    ("function", "shape", "head_size", "options"),
    [
        (TIMES, BY_HEAD, D, set()),
        (TIMES, BY_QUERY, D, {"score_mod"}),
        (model(rounded(lambda s, t, _: s * t)), BY_QUERY, D, set()),
        (of_halves(lambda a, b, t: (a - b / 4) * t), BY_HEAD, D, set()),
        (of_halves(lambda a, b, t: (a + b / 3) * t), BY_HEAD, D + 32, set()),
        (of_halves(lambda a, b, t: a * t + b), BY_HEAD, 32, {"bias"}),
    ],
)
def test_only_a_factor_that_would_lose_digits_costs_more(function, shape, head_size, options):
    primals = *shapes(b=B, t=T, d=D), np.ones(shape, np.float32)
    call = fused_call(function, primals, MASK, gpus=["sm90"])
    assert (call["query"].shape[-1], {"score_mod", "bias"} & {*call}) == (head_size, options)


@pytest.mark.parametrize("name", ["by head", "by query"])
def test_a_learned_factor_on_each_product_leaves_the_site_alone(name):
    function = of_halves(lambda a, b, t: a * t + b / t)
    check_left_alone(function, inputs(name, 5.3), MASK, reason="run-time factor of its own")


def test_a_product_whose_remainder_has_no_room_stays_a_bias():
    function = model(lambda q, k, *_: product(q, k) + product(k, q) / 3)
    call = fused_call(function, (*shapes(b=B, t=T, d=128), np.float32(1)), MASK)
    assert (call["query"].shape[-1], "bias" in call) == (128, True)
