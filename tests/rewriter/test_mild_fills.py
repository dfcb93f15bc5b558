"""The rewriter where products of queries and keys reach a finite fill such as -1e4."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api import finite_fill
from tests.rewriter.test_positions import IDS, alibi, grid, same_document
from tests.support import smooth
from tests.support.compare import draw
from tests.support.fusion import check_fused, in_bfloat16, lowest, results_and_gradients
from tests.support.jaxprs import equations, shapes
from tests.support.meshes import make_mesh
from tests.support.settings import lenient
from tests.support.sites import EXTRAS, GROUPED, MASK, QKV, D, T, attention, causal, keep

pytestmark = pytest.mark.usefixtures("full_precision")

# The scores of every third row are moved.
ROWS = np.arange(T) % 3 == 1
EARLY = np.arange(T) < 12


def moved(early, late, tokens=QKV):
    """Adds these numbers to the scores of the early and the late keys. All sums are exact."""
    query, key, value = (np.round(x * 2) / 2 for x in tokens)
    query[..., 0], key[..., 0] = 4 * ROWS[:, None], np.where(EARLY, early, late)[:, None]
    return query, key, value


@lenient()
def with_fixed_first_feature(primals):
    """Its derivatives are so large that they would hide the errors of the others."""
    is_first = np.arange(D) == 0
    return *(jnp.where(is_first, jax.lax.stop_gradient(x), x) for x in primals[:2]), *primals[2:]


def check(function, tokens, *arguments, **options):
    """Also asserts that the fill matters: the original differs from what a true mask gives."""

    def fixed(primals, *arguments):
        return function(with_fixed_first_feature(primals), *arguments)

    check_fused(fixed, (*tokens, EXTRAS), *arguments, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax_cudnn_fmha._rewriter.match.masking.find_mild_fills", lambda *_: None)
        pair = function, fmha.fuse_attention(function, implementation="xla")
        original, masked = (jax.jit(f)((*tokens, EXTRAS), *arguments) for f in pair)
    assert np.abs(original - masked).max() > 0.1


def distance(t=T):
    return jnp.subtract(*grid(t, t))


def chosen(scores, kept, fill=-1e4):
    return jnp.where(kept, scores, fill)


def added(scores, kept, fill=-1e4):
    return scores + jnp.where(kept, 0, fill).astype(scores.dtype)


MASKS = {
    "causal": lambda _: causal(),
    "window": lambda _: abs(distance()) < 3,
    "chunks": lambda _: jnp.equal(*(x // 6 for x in grid(T, T))),
    "lengths": lambda ids: jnp.arange(T) < (ids > 0).sum(-1)[:, None, None, None] // 3 + 4,
    "ids": lambda ids: causal() & same_document(ids),
    "array": lambda _: MASK,
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", MASKS)
def test_kept_logits_below_a_chosen_fill(name):
    check(attention(lambda s, _, ids: chosen(s, MASKS[name](ids))), moved(-3e4, -1e4), IDS)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", ["causal", "window"])
@pytest.mark.parametrize("levels", [(-1e4, 0), (0, 1e4), (-6e3, 6e3)], ids=str)
def test_masked_scores_that_outweigh_an_added_fill(name, levels):
    check(attention(lambda s, *_: added(s, MASKS[name](None))), moved(*levels))


def with_a_sink(scores):
    sinks = jnp.full((*scores.shape[:-1], 1), -1e4)
    return jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1]


def in_causal(scores, *_):
    return chosen(scores, causal())


FORMS = {
    "scaled afterwards": attention(lambda s, *_: in_causal(s) * 2),
    "a constant array": attention(lambda s, *_: s + np.triu(np.full((T, T), -1e4, "f"), 1)),
    "a bias first": attention(lambda s, *_: in_causal(alibi(s))),
    "a bias last": attention(lambda s, *_: alibi(in_causal(s))),
    "a bias after an added fill": attention(lambda s, *_: alibi(added(s, causal()))),
    "two fills": attention(lambda s, *_: chosen(in_causal(s), distance() > -5, -2e4)),
    "two added fills": attention(lambda s, *_: added(added(s, causal()), distance() % 2 == 0)),
    "chosen, then added": attention(lambda s, *_: added(in_causal(s), distance() % 2 == 0)),
    "beside -inf": attention(lambda s, *_: in_causal(chosen(s, distance() < 7, -jnp.inf))),
    "a high cap": attention(lambda s, *_: in_causal(2.0**16 * jnp.tanh(s / 2.0**16))),
    "a modifier": attention(lambda s, *_: in_causal(-abs(s) * 0.4)),
    "a modifier and an added fill": attention(lambda s, *_: added(-abs(s) * 0.4375, causal())),
    "a learned scale": attention(lambda s, x, _: in_causal(s * x["heads"][:, None, None])),
    "dropout": attention(in_causal, lambda p, *_: p * (keep() / 0.8)),
    "masked again": attention(in_causal, lambda p, *_: jnp.where(causal(), p, 0)),
    "a sink": attention(in_causal, softmax=with_a_sink),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow_on_cpu] * (i % 3 > 0)) for i, x in enumerate(FORMS)],
)
def test_other_work_beside_the_fill(name):
    check(FORMS[name], moved(-3e4, 0))


def test_grouped_heads():
    def function(primals):
        query, *shared, _ = primals
        repeated = (jnp.repeat(x, 2, axis=2) for x in shared)
        return attention(lambda s, *_: added(s, causal()))((query, *repeated, {}))

    query, key, value = moved(0, 2e4, GROUPED)
    key[:, :, 0, 0] = 0
    check(function, (query, key, value), recognised=["causal", "grouped heads"])


@pytest.mark.sampled(2)
def test_16_bits(implementation):
    function = attention(lambda s, *_: chosen(s, causal(), -(2.0**14)))
    primals = (*in_bfloat16(moved(-(2.0**15), 0)), {})
    check_fused(function, primals, implementation=implementation, exact=function)


@pytest.mark.parametrize(
    "derivative", [smooth.jvp, pytest.param(smooth.gradient_penalty, marks=pytest.mark.slow)]
)
@lenient()
def test_other_derivatives(derivative):
    function, tokens = attention(in_causal), moved(-1e4, -1e4)
    arguments = tokens, smooth.like(tokens, 1), smooth.like(tokens[0], 2)

    def result(f):
        return derivative(lambda x: f((*with_fixed_first_feature(x), {})), *arguments)

    fused = fmha.fuse_attention(function, implementation="xla")
    original, ours = (jax.jit(result, static_argnums=0)(f) for f in (function, fused))
    assert max(jax.tree.leaves(smooth.relative_errors(ours, original))) < 1e-3


@pytest.mark.parametrize(
    ("before", "dtype", "has_a_branch"),
    [
        (lambda s: chosen(s, causal(), -1e8), jnp.bfloat16, True),
        (lambda s: chosen(s, causal(), -1e9), jnp.bfloat16, False),
        (lambda s: chosen(s, causal(), -5e4), jnp.float16, True),
        (lambda s: chosen(s, causal(), -65504), jnp.float32, True),
        (lambda s: s + jnp.where(causal(), 0, jnp.float16(-65504)), jnp.float32, True),
        (lambda s: chosen(s, causal(), -jnp.inf), jnp.float32, False),
        (lambda s: chosen(s, causal(), 0.7 * lowest(s)), jnp.float32, False),
        (lambda s: chosen(s, causal(), lowest(s)) / 8, jnp.bfloat16, False),
        (lambda s: chosen(s, causal(), lowest(s)), jnp.float16, False),
        (lambda s: added(s, causal(), lowest(s)), jnp.float16, False),
        (lambda s: added(50 * jnp.tanh(s / 50), causal()), jnp.float32, False),
        (lambda s: chosen(jnp.sin(s), causal()), jnp.float32, False),
    ],
)
def test_only_a_fill_within_reach_has_a_branch(before, dtype, has_a_branch):
    fused = fmha.fuse_attention(attention(lambda s, *_: before(s)), implementation="xla")
    names = {x.primitive.name for x in equations(fused, (*shapes(t=T, dtype=dtype), {}))}
    assert ("fmha_rare_branch" in names) == has_a_branch


IN_DOCUMENTS = attention(lambda s, _, ids: chosen(s, MASKS["ids"](ids), -(2.0**26)))


def test_ordinary_rows_and_rows_without_keys_do_not_ask_for_the_branch(monkeypatch):
    monkeypatch.setattr(finite_fill, "_with_low_rows", lambda *x: [y + jnp.nan for y in x[-1]])
    fused = jax.jit(fmha.fuse_attention(IN_DOCUMENTS, implementation="xla"))
    asks = [np.isnan(fused((*x, {}), IDS)).any() for x in (QKV, moved(-(2.0**28), 0))]
    assert asks == [False, True]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("outer", [jax.vmap, lambda f: jax.vmap(jax.checkpoint(f))])
def test_under_vmap_it_stays_a_branch(outer):
    def mapped(f):
        return outer(lambda x: f((*with_fixed_first_feature(x), {}), IDS))

    fused = mapped(fmha.fuse_attention(IN_DOCUMENTS, implementation="xla"))
    stacked = [np.stack(x) for x in zip(QKV, moved(-(2.0**28), 0), strict=True)]
    assert "stablehlo.case" in jax.jit(fused).lower(stacked).as_text()
    pairs = (results_and_gradients(f, [stacked]) for f in (fused, mapped(IN_DOCUMENTS)))
    for actual, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("fill", [chosen, added])
def test_neither_branch_builds_an_array_of_all_scores(fill):
    t = 2**15
    function = attention(
        lambda s, *_: alibi(fill(fill(s, causal(t), -1e7), distance(t) % 2 == 0, -2e7))
    )
    results = equations(fmha.fuse_attention(function, strict=True), (*shapes(t=t), {}))
    assert max(x.aval.size for equation in results for x in equation.outvars) < t * t / 16


def test_several_blocks_of_rows():
    query, key, value = draw(b=1, t=300, n=2, d=8, dtype=np.float32)
    query[:, 100::70, :, 0], key[..., 0] = -2e5, 1
    function = attention(lambda s, *_: chosen(s, causal(300)))
    fused = fmha.fuse_attention(function, implementation="xla")
    actual, expected = (jax.jit(f)((query, key, value, {})) for f in (fused, function))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


SHARDED = {
    "added": lambda s, *_: added(s, causal()),
    "a rule": lambda s, _, ids: chosen(s, MASKS["ids"](ids)),
    "step by step": lambda s, *_: added(in_causal(s), distance() % 2 == 0),
    "a learned modifier": lambda s, x, _: in_causal(
        -abs(s) * 0.25 + jnp.sin(x["scale"] * jnp.tanh(s))
    ),
}


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map", "partial shard_map"])
def test_low_rows_on_only_some_devices(name, kind):
    mesh, spec = make_mesh("auto" if kind == "auto" else "explicit"), P("data", None, "model")
    function, (query, key, value) = attention(SHARDED[name]), moved(-6e4, 0)
    query[1:, ..., 0] = 0
    extras = {"scale": EXTRAS["scale"]}
    expected = results_and_gradients(function, ((query, key, value, extras), IDS))
    if kind == "shard_map":
        specs = (*[spec] * 3, P()), P("data")
        function = jax.shard_map(function, in_specs=specs, out_specs=spec)
    elif kind == "partial shard_map":
        specs = (*[P("data")] * 3, P()), P("data")
        function = jax.shard_map(function, in_specs=specs, out_specs=P("data"), axis_names={"data"})
    fused = fmha.fuse_attention(function, implementation="xla", strict=True)
    with jax.set_mesh(mesh):
        primals = *jax.device_put((query, key, value), spec), jax.device_put(extras, P())
        actual = results_and_gradients(fused, (primals, jax.device_put(IDS, P("data"))))
    # The gradient of the queries' first feature is rounding noise times the keys' 6e4.
    actual[1], expected[1] = actual[1][..., 1:], expected[1][..., 1:]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())
