"""The rewriter on attention written by hand: what it fuses, what it leaves, and what it says."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.conftest import ON_GPU
from tests.support.compare import draw
from tests.support.fusion import check_fused, lowest, results_and_gradients
from tests.support.meshes import make_mesh
from tests.support.settings import lenient
from tests.support.sites import EXTRAS, GROUPED, MASK, QKV, B, D, N, T, attention, causal, keep

pytestmark = pytest.mark.usefixtures("full_precision")


def written_out(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def distance():
    return jnp.arange(T)[:, None] - jnp.arange(T)


FUSED = {
    "plain": (attention(), []),
    "written out": (attention(softmax=written_out), []),
    "without the maximum": (
        attention(softmax=lambda s: (e := jnp.exp(s)) * (1 / e.sum(-1, keepdims=True))),
        [],
    ),
    "without the maximum, exponentiated twice": (
        attention(softmax=lambda s: jnp.exp(s) * (1 / jnp.exp(s).sum(-1, keepdims=True))),
        [],
    ),
    "causal": (attention(lambda s, *_: jnp.where(causal(), s, -jnp.inf)), ["causal"]),
    "causal, inverted": (attention(lambda s, *_: jnp.where(distance() < 0, -1e9, s)), ["causal"]),
    "window": (
        attention(lambda s, *_: jnp.where((distance() < 4) & (distance() > -2), s, lowest(s))),
        ["window (3, 1)"],
    ),
    "constant additive": (
        attention(lambda s, *_: s + np.triu(np.full((T, T), -np.inf, "f"), 1)),
        ["causal"],
    ),
    "additive -1e4": (attention(lambda s, *_: s - 1e4 * (1 - causal())), ["causal"]),
    "constant mask": (attention(lambda s, *_: jnp.where(MASK, s, -1e30)), ["constant mask"]),
    "run-time mask": (attention(lambda s, _, m: jnp.where(m, s, lowest(s))), ["mask"]),
    "causal and a mask": (
        attention(lambda s, _, m: jnp.where(causal(), jnp.where(m, s, -1e9), -1e9)),
        ["causal", "mask"],
    ),
    "run-time additive": (attention(lambda s, _, m: s + jnp.where(m, 0, lowest(s))), ["mask"]),
    "additive that leaves the scores": (attention(lambda s, _, m: s + (1 - m) * -1e4), ["bias"]),
    "bias, then a mask": (
        attention(lambda s, x, m: jnp.where(m, (s + x["bias"]) / 2, lowest(s))),
        ["bias", "mask"],
    ),
    "soft cap": (
        attention(lambda s, x, _: 3 * jnp.tanh(s / 3) - x["bias"]),
        ["soft cap 3", "bias"],
    ),
    "learned scales": (
        attention(
            lambda s, x, _: s / x["scale"] * x["heads"][:, None, None],
            lambda p, x, _: p * x["scale"],
        ),
        ["run-time scale"],
    ),
    "dropout": (
        attention(
            lambda s, _, m: jnp.where(m, s, -1e9), lambda p, *_: jnp.where(keep(), p / 0.8, 0)
        ),
        ["mask", "dropout"],
    ),
    "dropout by a product": (attention(after=lambda p, *_: p * (keep() / 0.8)), ["dropout"]),
    "masked again": (
        attention(lambda s, _, m: jnp.where(m, s, -1e9), lambda p, _, m: jnp.where(m, p, 0)),
        ["mask"],
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    function, recognised = FUSED[name]
    # Adding -1e4 rounds the scores to three digits.
    tolerance = 5e-3 if "leaves" in name else 2e-4
    check_fused(function, (*QKV, EXTRAS), MASK, recognised=recognised, tolerance=tolerance)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["causal", "run-time additive", "soft cap", "dropout"])
def test_16_bit_sites_run_on_cudnn(name):
    primals = jax.tree.map(jnp.bfloat16, (*QKV, EXTRAS))
    function = FUSED[name][0]
    check_fused(function, primals, MASK, implementation="cudnn", exact=function)


@lenient()
def heads_first(primals):
    q, k, v = (x.swapaxes(1, 2) for x in primals)
    return jax.nn.softmax(jnp.where(causal(), q @ k.swapaxes(-1, -2), -jnp.inf)) @ v


def keys_first(primals):
    q, k, v = primals
    scores = jnp.where(causal().T[:, None, None], jnp.einsum("bsnd,btnd->snbt", k, q), -1e9)
    return jnp.einsum("bsnd,snbt->dtbn", v, jax.nn.softmax(scores, axis=0))


def merged_heads(primals):
    q, k, v = (x.swapaxes(1, 2).reshape(B * N, T, D) for x in primals)
    scores = jnp.where(causal(), jnp.einsum("xtd,xsd->xts", q, k).reshape(B, N, T, T), -1e9)
    return jax.nn.softmax(scores.reshape(B * N * T, T)).reshape(B * N, T, T) @ v


def by_repeat(primals):
    q, k, v = primals
    return heads_first((q, jnp.repeat(k, 2, axis=2), jnp.repeat(v, 2, axis=2)))


def by_group_axis(primals):
    q, k, v = primals
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(B, T, 2, 2, D), k).reshape(B, N, T, T)
    weights = jax.nn.softmax(jnp.where(causal(), scores, -1e9)).reshape(B, 2, 2, T, T)
    return jnp.einsum("bkgts,bskd->btkgd", weights, v)


def under_vmap(primals):
    def one(q, k, v):
        return jax.nn.softmax(jnp.where(causal(), q @ k.T, -1e9)) @ v

    return jax.vmap(jax.vmap(one, 1, 1))(*primals)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "function",
    [heads_first, keys_first, merged_heads, under_vmap, by_repeat, by_group_axis],
)
def test_any_order_of_axes_gives_the_same_call(function):
    grouped = function.__name__.startswith("by_")
    recognised = ["causal", *["grouped heads"] * grouped]
    (site,) = check_fused(function, GROUPED if grouped else QKV, recognised=recognised).fused
    keys = f"[2,24,{2 if grouped else 4},16]"
    assert site.shapes == f"float32 q[2,24,4,16] k{keys} v{keys}"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "sizes",
    [{"t": 1, "s": 9}, {"t": 9, "s": 1}, {"b": 1, "n": 1, "t": 5, "s": 8, "dv": 3}],
    ids=str,
)
def test_axes_of_size_one(sizes):
    check_fused(attention(), (*draw(**sizes | {"d": D, "dtype": np.float32}), {}))


def test_a_row_of_minus_infinity_stays_nan():
    function = attention(lambda s, _, m: jnp.where(m, s, -jnp.inf))
    fused = fmha.fuse_attention(function, implementation="xla")
    np.testing.assert_allclose(fused((*QKV, {}), MASK), function((*QKV, {}), MASK), atol=1e-5)


def straight_through(scores, forward=written_out):
    function = jax.custom_jvp(forward)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return function(scores)


def also_returning_the_weights(primals, mask):
    q, k, v, _ = primals
    weights = jax.nn.softmax(jnp.einsum("btnd,bsnd->bnts", q, k))
    return jnp.einsum("bnts,bsnd->btnd", weights, v), weights.max(-1)


def with_a_loss_on_the_scores(primals, mask):
    q, k, v, _ = primals
    scores = jnp.einsum("btnd,bsnd->bnts", q, k)
    return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), v), (scores**2).mean()


LEFT_ALONE = {
    "empty": (lambda x, _: attention()([y[:0] for y in x[:3]] + [{}]), None),
    "no features": (
        lambda x, _: attention()([x[0][..., :0], x[1][..., :0], x[2], {}]),
        "head size is 0",
    ),
    "no value features": (lambda x, _: attention()([*x[:2], x[2][..., :0], {}]), "head size is 0"),
    "maxima of other rows": (
        attention(
            softmax=lambda s: (e := jnp.exp(s - s.max(-1)[..., None, :])) / e.sum(-1)[..., None]
        ),
        "scores are used elsewhere",
    ),
    "weights used": (also_returning_the_weights, "probabilities are used elsewhere"),
    "scores used": (with_a_loss_on_the_scores, "scores are used elsewhere"),
    "over queries": (attention(softmax=lambda s: jax.nn.softmax(s, -2)), "not run over the keys"),
    "over heads": (attention(softmax=lambda s: jax.nn.softmax(s, 1)), "not run over the keys"),
    "over two axes": (
        attention(softmax=lambda s: jax.nn.softmax(s, (2, 3))),
        "not run over the keys",
    ),
    "transposed weights": (
        attention(after=lambda p, *_: p.swapaxes(2, 3)),
        "not run over the keys",
    ),
    "running sum": (attention(lambda s, *_: s.cumsum(-1)), "cumsum is applied to the scores"),
    "symmetric": (attention(lambda s, *_: s + s.mT), "their own transpose"),
    "centred": (
        attention(lambda s, *_: s - s.mean(-1, keepdims=True)),
        "scores are used elsewhere",
    ),
    "a rule on the scores": (
        attention(lambda s, *_: straight_through(s, lambda x: x.round())),
        "custom_jvp_call is applied to the scores",
    ),
    "fp8 scores": (
        attention(lambda s, *_: s.astype(jnp.float8_e4m3fn).astype(s.dtype)),
        "score_mod with convert_element_type to float8",
    ),
    "fill of zero": (attention(lambda s, _, m: jnp.where(m, s, 0)), "array of B x T x S"),
    "two fills": (
        attention(lambda s, _, m: jnp.where(causal(), jnp.where(m, s, -1e9), -1e20)),
        "may lose all its keys",
    ),
    "factor by key": (attention(after=lambda p, x, _: p * x["bias"]), "differs from key to key"),
    "root of the weights": (
        attention(after=lambda p, *_: jnp.sqrt(p)),
        "sqrt is applied to the prob",
    ),
    "fp8 weights": (
        attention(after=lambda p, *_: p.astype(jnp.float8_e4m3fn)),
        "convert_element_type",
    ),
    "classifier": (lambda x, _: jax.nn.softmax(x[0] @ x[1].mT), "reach no matrix product"),
    "own derivative": (attention(softmax=straight_through), "custom_jvp_call stands between"),
    "checkpointed alone": (attention(softmax=jax.checkpoint(written_out)), "stands between"),
    "shifted weights": (
        attention(after=lambda p, *_: jnp.pad(p[..., 1:], [(0, 0)] * 3 + [(0, 1)])),
        "slice stands between the softmax and the second product",
    ),
    "two blocks of keys": (
        attention(lambda s, *_: jnp.concatenate([s[..., 5:], s[..., :5]], -1)),
        "concatenate stands between the first product and the softmax",
    ),
    "under custom_vmap": (
        lambda x, _: jax.custom_batching.sequential_vmap(attention())(x),
        "inside custom_vmap_call",
    ),
    "plus one": (
        attention(softmax=lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True))),
        "normalised in another way",
    ),
    "sums of other rows": (
        attention(softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1)[..., None, :]),
        "differs from key to key",
    ),
    "log_softmax": (
        attention(softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))),
        "normalised in another way",
    ),
    "softmax with where": (
        attention(softmax=lambda s: jax.nn.softmax(s, where=causal())),
        "normalised in another way",
    ),
    # These are nothing like attention.
    "sigmoid": (attention(softmax=lambda s: 1 / (1 + jnp.exp(-s))), None),
    "cross entropy": (lambda x, _: jax.nn.log_softmax(x[0] @ x[1].mT).sum(), None),
    "mixture": (lambda x, _: (x[0] * jax.nn.softmax(x[3]["heads"])[:, None]) @ x[1].mT, None),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_look_alikes_are_left_alone(name):
    function, reason = lenient()(LEFT_ALONE[name][0]), LEFT_ALONE[name][1]
    report = fmha.fusion_report(function, (*QKV, EXTRAS), MASK)
    assert not report.fused
    assert [bool(re.search(reason, site.reason)) for site in report.skipped] == [True] * bool(
        reason
    ), str(report)
    with pytest.warns(fmha.FusionWarning, match="0 fused"):
        actual = jax.jit(fmha.fuse_attention(function))((*QKV, EXTRAS), MASK)
    jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(function)((*QKV, EXTRAS), MASK))


def masked(primals, mask):
    return FUSED["run-time mask"][0]((*primals, {}), mask)


def in_a_scan(primals, mask):
    q, k, v = primals
    return jax.lax.scan(lambda x, _: (masked((x, k, v), mask), None), q, length=2)[0]


def in_a_cond(primals, mask):
    return jax.lax.cond(primals[0].sum() < 1e9, masked, lambda x, _: x[0], primals, mask)


def with_a_custom_rule(kind):
    def function(primals, mask):
        if kind == "jvp":
            inner = jax.custom_jvp(masked)
            inner.defjvp(lambda xs, dxs: (masked(*xs), 3 * dxs[0][2]))
        else:
            inner = jax.custom_vjp(masked)
            inner.defvjp(lambda *xs: (masked(*xs), None), lambda _, d: ((d, 2 * d, 3 * d), None))
        return inner(tuple(primals), mask)

    return function


BODIES = {
    "jit": jax.jit(masked),
    "scan": in_a_scan,
    "cond": in_a_cond,
    "checkpoint": jax.checkpoint(in_a_scan, policy=jax.checkpoint_policies.dots_saveable),
    "custom_jvp": with_a_custom_rule("jvp"),
    "custom_vjp": with_a_custom_rule("vjp"),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", BODIES)
def test_inside_bodies_and_with_their_constant_masks(name):
    check_fused(lambda primals: BODIES[name](primals, causal()), QKV, recognised=["causal"])


def test_inside_a_while_loop():
    def function(q, k, v):
        body = lambda state: (state[0] + 1, masked((state[1], k, v), MASK))  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] < 2, body, (0, q))[1]

    assert len(fmha.fusion_report(function, *QKV).fused) == 1
    np.testing.assert_allclose(
        fmha.fuse_attention(function, implementation="xla")(*QKV), function(*QKV), atol=1e-5
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_on_a_mesh(kind):
    mesh, tokens = make_mesh("auto" if kind == "auto" else "explicit"), P("data", None, "model")
    function = FUSED["causal and a mask"][0]
    if kind == "shard_map":
        function = jax.shard_map(
            function, in_specs=((*[tokens] * 3, {}), P("data")), out_specs=tokens
        )
    with jax.set_mesh(mesh):
        arguments = (*jax.device_put(QKV, tokens), {}), jax.device_put(MASK, P("data"))
        check_fused(function, *arguments, recognised=["causal", "mask"])
        fused = jax.jit(fmha.fuse_attention(function, implementation="xla"))
        assert "all-gather" not in fused.lower(*arguments).compile().as_text()


def test_under_vmap_and_checkpoint():
    stacked = jax.tree.map(lambda x: np.stack([x, x[::-1]]), QKV)
    fused = fmha.fuse_attention(heads_first, implementation="xla")
    pairs = (
        results_and_gradients(jax.vmap(jax.checkpoint(f)), [stacked]) for f in (fused, heads_first)
    )
    for actual, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_signature_is_kept():
    @fmha.fuse_attention(implementation="xla")
    def model(inputs, name, *, repeats=1, activation=None):
        """Its own words."""
        return {
            "out": activation(heads_first(inputs["qkv"])) * len(range(repeats)),
            "name": name,
            "none": None,
        }

    result = model({"qkv": QKV, "unused": 3}, "layer", repeats=2, activation=jnp.tanh)
    assert (model.__name__, model.__doc__) == ("model", "Its own words.")
    assert (result["name"], result["none"]) == ("layer", None)
    np.testing.assert_allclose(result["out"], 2 * jnp.tanh(heads_first(QKV)), atol=1e-4)


def test_float32_is_narrowed_only_when_asked():
    with pytest.raises(fmha.UnsupportedError, match="only bfloat16 and float16"):
        fmha.fuse_attention(heads_first, implementation="cudnn")(QKV)
    out = fmha.fuse_attention(heads_first, compute_dtype=jnp.bfloat16, implementation="cudnn")(QKV)
    assert out.dtype == jnp.float32
    exact = heads_first(jax.tree.map(lambda x: np.float32(x.astype(jnp.bfloat16)), QKV))
    assert 1e-4 < np.linalg.norm(out - exact) / np.linalg.norm(exact) < 2.0**-8


def test_scores_in_float32_beside_16_bit_weights_run_on_cudnn():
    def function(primals):
        q, k, v = primals
        return attention()((q.astype(jnp.float32) * 0.25, k.astype(jnp.float32), v, {}))

    check_fused(function, jax.tree.map(jnp.bfloat16, QKV), implementation="cudnn", exact=function)


@pytest.mark.parametrize("by", ["casts", "products"])
def test_a_site_that_was_widened_is_narrowed_only_when_asked(by):
    def function(q, k, v):
        if by == "casts":
            q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        return product("bnts,bsnd->btnd", jax.nn.softmax(product("btnd,bsnd->bnts", q, k)), v)

    function, narrow = lenient()(function), jax.tree.map(jnp.bfloat16, QKV)
    kept = fmha.fuse_attention(function, implementation="xla")(*narrow)
    np.testing.assert_allclose(kept, function(*narrow), atol=2e-5)
    narrowed = fmha.fuse_attention(function, compute_dtype=jnp.bfloat16, implementation="cudnn")
    assert 1e-4 < np.linalg.norm(narrowed(*narrow) - kept) / np.linalg.norm(kept) < 2.0**-8


def test_no_score_tensor_is_left_in_either_pass():
    t, implementation = 1100, "cudnn" if ON_GPU else "xla"

    def loss(primals):
        function = attention(lambda s, *_: jnp.where(causal(t), s, lowest(s)))
        return function((*primals, {})).astype(jnp.float32).sum()

    texts = (
        jax.jit(jax.grad(f)).lower(draw(t=t)).compile().as_text()
        for f in (loss, fmha.fuse_attention(loss, implementation=implementation))
    )
    assert [f"{t},{t}]" in text for text in texts] == [True, False]


def test_outside_grad_it_is_right_and_says_where_it_belongs():
    gradient = jax.grad(lambda primals: heads_first(primals).sum())
    with pytest.warns(fmha.FusionWarning, match="inside grad"):
        actual = fmha.fuse_attention(gradient)(QKV)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, gradient(QKV))


def test_the_report_names_lines_and_reasons():
    def model(primals):
        return [heads_first(primals) for _ in range(2)], also_returning_the_weights(
            (*primals, {}), None
        )

    shapes = jax.eval_shape(lambda: QKV)
    summary, _, fused, skipped = str(fmha.fusion_report(model, shapes)).splitlines()
    assert summary == "2 fused, 1 skipped"
    line = heads_first.__wrapped__.__code__.co_firstlineno + 3
    assert re.match(rf"fused +2 .*test_rewriter.py:{line}.*q\[2,24,4,16\].*causal$", fused)
    assert re.match(r"skipped +1 .*also_returning.*\[2,4,24,24\].*used elsewhere", skipped)


def test_refusals():
    with pytest.raises(fmha.FusionError, match="0 fused, 0 skipped"):
        fmha.fuse_attention(jnp.sin, strict=True)(QKV[0])
    with pytest.raises(ValueError, match="compute_dtype must be bfloat16, float16 or None"):
        fmha.fuse_attention(jnp.sin, compute_dtype=jnp.int8)
    with pytest.raises(TypeError, match="fn must be a function"):
        fmha.fuse_attention(3)
