"""`attention_fn` against Flax's own attention, in linen and nnx modules."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_cudnn_fmha import block_mask, dot_product_attention, mask_mods, score_mods
from jax_cudnn_fmha.flax import attention_fn, make_attention_fn
from tests.api.test_packing import FULL
from tests.support.compare import draw, normal
from tests.support.jaxprs import equations
from tests.support.settings import lenient


def strict(function):
    """Puts the suite's promotion rules back for our own code, where Flax calls it."""
    return jax.numpy_rank_promotion("raise")(jax.numpy_dtype_promotion("strict")(function))


T = 40
X = normal((2, T, 64), np.float32)
REAL = np.arange(T) >= np.array([[0], [13]])
ON_CUDNN = strict(functools.partial(attention_fn, implementation="cudnn"))
LOWEST = np.finfo(np.float32).min
MASKS = {
    "none": lambda: None,
    "causal": lambda: nn.make_causal_mask(X[..., 0]),
    "hidden rows": lambda: nn.make_attention_mask(REAL, REAL),
    "left padding": lambda: 2.5 * REAL[:, None, None, :],
}


def by_partial(**options):
    """Not `strict`: inside a wrapper, nnx would override its `is_causal`."""
    return functools.partial(attention_fn, **options)


def in_a_wrapper(**options):
    return strict(make_attention_fn(decode=True, **options))


BINDINGS = pytest.mark.parametrize("bind", [by_partial, in_a_wrapper])


@lenient()
def assert_like_flax(run, ours=ON_CUDNN):
    """`run(dtype, attention_fn or None)` returns arrays. Flax in float32 is the reference."""
    with jax.default_matmul_precision("highest"):
        exact = run(jnp.float32, None)
    results = (
        jax.tree.leaves(x) for x in (run(jnp.bfloat16, ours), run(jnp.bfloat16, None), exact)
    )
    for actual, stock, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (stock.shape, stock.dtype)
        error, usual = (np.linalg.norm(np.float32(x) - expected) for x in (actual, stock))
        assert error <= 2 * usual


def with_gradients(apply, *primals, **arrays):
    @jax.jit
    def step(primals, arrays):
        out, pull_back = jax.vjp(functools.partial(apply, **arrays), *primals)
        return out, pull_back(jnp.asarray(X[::-1], out.dtype))

    return step(primals, arrays)


def linen_module(dtype, function, **options):
    function = {"attention_fn": function} if function else {}
    return nn.MultiHeadDotProductAttention(4, dtype=dtype, use_bias=False, **function, **options)


@functools.cache
@lenient()
def linen_params():
    return jax.jit(linen_module(None, None).init)(jax.random.key(0), X)


def nnx_module(dtype, function, **options):
    options = {"decode": False, "num_kv_heads": 2, "use_bias": False} | options
    function = {"attention_fn": function} if function else {}
    return nnx.MultiHeadAttention(4, 64, dtype=dtype, rngs=nnx.Rngs(0), **function, **options)


def run_nnx(module, mask=None, **options):
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def apply(params, x, mask):
        return nnx.merge(graph, params, rest, copy=True)(x, mask=mask, **options)

    return with_gradients(apply, params, X, mask=mask)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dropout_rate", [0.0, 0.25])
def test_linen(mask, dropout_rate):
    def run(dtype, function):
        module = linen_module(dtype, function, dropout_rate=dropout_rate, deterministic=False)
        apply = functools.partial(module.apply, rngs={"dropout": jax.random.key(1)})
        return with_gradients(apply, linen_params(), X, mask=MASKS[mask]())

    assert_like_flax(run)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mask", ["none", "left padding"])
@pytest.mark.parametrize("dropout_rate", [0.0, 0.25])
def test_nnx_with_grouped_heads_and_is_causal(mask, dropout_rate):
    def run(dtype, function):
        module = nnx_module(dtype, function, dropout_rate=dropout_rate, deterministic=False)
        # Flax's own function cannot combine is_causal with a mask that broadcasts over rows.
        given = MASKS[mask]()
        given = given if function or given is None else np.broadcast_to(given, (2, 1, T, T))
        return run_nnx(module, given, is_causal=True)

    assert_like_flax(run)


def test_a_step_averages_a_hidden_example_without_a_pass_over_the_cache():
    arrays = *draw(t=1, s=T, d=16, dtype=np.float32), None, (REAL & REAL[:, :1])[:, None, None]
    with lenient():
        expected = nn.dot_product_attention(*arrays, precision="highest")
    np.testing.assert_allclose(jax.jit(attention_fn)(*arrays), expected, atol=1e-5)
    reading = (x for x in equations(attention_fn, *arrays) if x.primitive.name != "jit")
    large = {
        x.primitive.name for x in reading if any(y.aval.size >= arrays[2].size for y in x.invars)
    }
    assert large == {"fmha_attend"}


def test_a_constant_mask_with_hidden_rows():
    def run(dtype, function):
        apply = functools.partial(linen_module(dtype, function).apply, mask=MASKS["hidden rows"]())
        return with_gradients(apply, linen_params(), X)

    assert_like_flax(run)


def test_linen_decoding():
    def run(dtype, function):
        module = linen_module(dtype, function, decode=True)
        cache = jax.jit(module.init)(jax.random.key(0), X[:, :6])["cache"]
        step, outputs = jax.jit(functools.partial(module.apply, mutable="cache")), []
        for i in range(6):
            out, state = step(linen_params() | {"cache": cache}, X[:, i : i + 1])
            outputs, cache = [*outputs, out], state["cache"]
        return jnp.concatenate(outputs, axis=1)

    assert_like_flax(run)


@BINDINGS
def test_nnx_decoding(bind):
    def run(dtype, function):
        module = nnx_module(dtype, function, decode=True)
        module.init_cache((2, 6, 64), dtype)
        step = nnx.jit(lambda module, x: module(x))
        return jnp.concatenate([step(module, X[:, i : i + 1]) for i in range(6)], axis=1)

    assert_like_flax(run, bind(implementation="cudnn", is_causal=True))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("api", ["linen", "nnx"])
@BINDINGS
def test_our_options_can_be_bound(api, bind):
    ids = FULL[:, ::8]
    distance = np.arange(T)[:, None] - np.arange(T)
    mask = (ids[:, None, :, None] == ids[:, None, None, :]) & (distance >= 0) & (distance <= 5)

    def run(dtype, function):
        given = None if function else mask
        if api == "nnx":
            return run_nnx(nnx_module(dtype, function), given)
        return with_gradients(linen_module(dtype, function).apply, linen_params(), X, mask=given)

    options = {"segment_ids": ids, "is_causal": True, "local_window_size": (5, 5)}
    assert_like_flax(run, bind(implementation="cudnn", **options))


APIS = pytest.mark.parametrize("api", ["linen", "nnx"])


@lenient()
def attend_once(api, function, *inputs, **options):
    if api == "nnx":
        return nnx_module(None, function)(*inputs, **options)
    return linen_module(None, function).apply(linen_params(), *inputs, **options)


@lenient()
def assert_decodes_like(api, function, whole_function):
    """Six steps with `function` give what `whole_function` gives the whole causal sequence."""
    x, outputs = X[:, :6], []
    if api == "nnx":
        module = nnx_module(None, function)
        module.init_cache(x.shape)
        outputs = [module(x[:, i : i + 1], decode=True) for i in range(6)]
    else:
        module = linen_module(None, function, decode=True)
        state = {"cache": module.init(jax.random.key(0), x)["cache"]}
        for i in range(6):
            out, state = module.apply(linen_params() | state, x[:, i : i + 1], mutable="cache")
            outputs.append(out)
    whole = attend_once(api, whole_function, x, mask=np.tri(6, dtype=bool))
    np.testing.assert_allclose(jnp.concatenate(outputs, axis=1), whole, atol=1e-4)


@pytest.mark.sampled(3)
@APIS
@BINDINGS
@pytest.mark.usefixtures("full_precision")
def test_a_bound_band_and_modifier_mean_the_same_when_decoding(api, bind):
    alibi = score_mods.alibi(np.linspace(1, 2, 8))
    function = bind(is_causal=True, local_window_size=(2, 0), score_mod=alibi, implementation="xla")
    assert_decodes_like(api, function, function)


BANDS = {"is_causal": True, "local_window_size": (2, 0)}
BY_POSITION = BANDS | {"score_mod": score_mods.alibi(np.ones(4)), "mask_mod": mask_mods.chunked(4)}
BY_KEY = {"score_mod": lambda s, b, h, q, kv: s * (kv > 1), "mask_mod": lambda b, h, q, kv: kv != 1}
INNER = pytest.mark.parametrize("inner", [attention_fn, make_attention_fn()], ids=["plain", "made"])


def wrapped(inner=attention_fn, transform=lambda f: f, **options):
    """A user's own `attention_fn`, which passes on the mask and adds options."""
    attend = transform(functools.partial(inner, implementation="xla", **options))
    return lambda query, key, value, mask=None, **_: attend(query, key, value, mask=mask)


@pytest.mark.crossed
@pytest.mark.sampled(3)
@APIS
@INNER
@pytest.mark.parametrize(
    "options",
    [
        *({name: x} for name, x in BANDS.items()),
        {"local_window_size": 2, "causal_alignment": "bottom_right"},
        BANDS | BY_KEY,
    ],
    ids=" ".join,
)
@pytest.mark.usefixtures("full_precision")
def test_a_band_inside_a_wrapper_follows_the_decoding_module(api, inner, options):
    assert_decodes_like(api, wrapped(inner, **options), wrapped(**options))


class OlderAttention:
    """Passes `is_causal=True` in a decoding step too, as older releases of nnx do."""

    def __init__(self, function):
        self.attention_fn = function

    def __call__(self, *tokens, mask, decode):
        return self.attention_fn(*tokens, mask=mask, is_causal=True, implementation="xla")


@INNER
@pytest.mark.parametrize("bind", [lambda f: f, functools.partial, strict])
def test_a_module_that_passes_is_causal_when_decoding(inner, bind):
    (q, k, v), mask = draw(t=12, d=8, dtype=np.float32), np.arange(12) < 8
    step = OlderAttention(bind(inner))(q[:, 7:8], k, v, mask=mask, decode=True)
    whole = dot_product_attention(q, k, v, is_causal=True, implementation="xla")
    np.testing.assert_allclose(step, whole[:, 7:8], atol=1e-5)


def without_the_mask(inner):
    return lambda *tokens, mask, **options: inner(*tokens, **options)


@APIS
@pytest.mark.parametrize(
    ("name", "transform"),
    [
        *((name, lambda f: f) for name in BY_KEY),
        *((name, x) for name in BY_POSITION for x in (jax.jit, without_the_mask)),
        ("is_causal", jax.checkpoint),
    ],
)
def test_a_step_whose_position_is_in_doubt_raises(api, name, transform):
    function = wrapped(transform=transform, **{name: BY_POSITION[name]})
    with pytest.raises(ValueError, match=f"make_attention_fn .* {name} from"):
        assert_decodes_like(api, function, function)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.usefixtures("full_precision")
def test_a_step_that_needs_no_position_runs_inside_any_wrapper(transform):
    assert_decodes_like("nnx", wrapped(transform=transform, **BY_KEY), wrapped(**BY_KEY))


@pytest.mark.usefixtures("full_precision")
def test_a_wrapper_may_place_its_band_by_lengths():
    def by_lengths(query, key, value, mask, **_):
        options = {"key_value_seq_lengths": mask.sum(axis=(1, 2, 3)).astype(int), **BANDS}
        attend = wrapped(causal_alignment="bottom_right", **options)
        return attend(query, key, value, np.ones(6, bool))

    assert_decodes_like("nnx", by_lengths, wrapped(**BANDS))


@APIS
@pytest.mark.usefixtures("full_precision")
def test_one_query_of_a_module_that_does_not_decode_stands_at_the_start(api):
    options = BY_POSITION | {"is_causal": False, "local_window_size": 2}
    one, two = (
        attend_once(api, wrapped(**options), X[:, :t], X, mask=np.arange(T) < 30) for t in (1, 2)
    )
    np.testing.assert_allclose(one, two[:, :1], atol=1e-4)


@pytest.mark.usefixtures("full_precision")
def test_several_queries_stand_at_the_end_of_the_mask():
    q, k, v = draw(t=12, d=8, dtype=np.float32)
    options = {"local_window_size": (3, 1), "score_mod": score_mods.alibi(np.linspace(1, 2, 4))}
    options["mask_mod"] = mask_mods.chunked(3)
    attend = make_attention_fn(decode=True, is_causal=True, implementation="xla", **options)
    whole = attend(q, k, v)
    np.testing.assert_allclose(
        attend(q[:, 5:8], k, v, mask=np.arange(12) < 8), whole[:, 5:8], atol=1e-5
    )
    np.testing.assert_allclose(attend(q[:, 9:], k, v), whole[:, 9:], atol=1e-5)


@pytest.mark.parametrize("name", BY_POSITION)
def test_without_a_module_an_option_that_counts_positions_must_be_told_about_decoding(name):
    q, k, v = draw(t=12, d=8, dtype=np.float32)
    step = q[:, :1], k, v, None, np.arange(12) < 8
    options = {name: BY_POSITION[name], "implementation": "xla"}
    given = (functools.partial(f, **options) for f in (attention_fn, make_attention_fn()))
    for function in make_attention_fn(**options), *given:
        with pytest.raises(ValueError, match=f"make_attention_fn .* decode=True .* {name}"):
            function(*step)
    at_the_start = make_attention_fn(decode=False, **options)(*step)
    np.testing.assert_array_equal(at_the_start, dot_product_attention(*step, **options))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("form", ["BlockMask", "mask_mod"])
def test_a_module_takes_a_block_mask_or_a_predicate(form, implementation):
    chunks, array = mask_mods.chunked(16), np.arange(T)[:, None] // 16 == np.arange(T) // 16

    def run(dtype, function):
        mask = block_mask(chunks, shape=(T, T)) if form == "BlockMask" else None
        apply = linen_module(dtype, function).apply
        return with_gradients(apply, linen_params(), X, mask=mask if function else array)

    held = {"mask_mod": chunks} if form == "mask_mod" else {}
    assert_like_flax(run, strict(make_attention_fn(implementation=implementation, **held)))


@pytest.mark.usefixtures("full_precision")
def test_beside_a_lowest_bias_a_predicate_counts_as_part_of_flaxs_mask():
    q, k, v = draw(t=T, d=8, dtype=np.float32)
    bias, mask = np.where(REAL, 0, LOWEST)[:, None, None].astype("f"), np.tri(T, dtype=bool)
    ours = attention_fn(q, k, v, bias, mask, mask_mod=mask_mods.chunked(16), implementation="xla")
    with lenient():
        mask &= np.arange(T)[:, None] // 16 == np.arange(T) // 16
        np.testing.assert_allclose(ours, nn.dot_product_attention(q, k, v, bias, mask), atol=1e-5)


def test_made_functions_get_linens_mask_and_dropout():
    def run(dtype, function):
        module = linen_module(dtype, function, dropout_rate=0.25, deterministic=False)
        apply = functools.partial(module.apply, rngs={"dropout": jax.random.key(1)})
        return with_gradients(apply, linen_params(), X, mask=MASKS["hidden rows"]())

    assert_like_flax(run, make_attention_fn(implementation="cudnn"))


def test_a_calls_options_replace_the_held_ones_but_cannot_undo_is_causal():
    q, k, v = draw(t=12, d=8, dtype=np.float32)
    bias = normal((4, 12, 12), np.float32)
    held = make_attention_fn(is_causal=True, scale=1.0, bias=bias, implementation="xla")
    expected = attention_fn(q, k, v, bias, is_causal=True, scale=0.5, implementation="xla")
    np.testing.assert_array_equal(held(q, k, v, is_causal=False, scale=0.5), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"causal": True}, TypeError, "no option 'causal'. It has .*is_causal"),
        ({"dropout_rate": 0.1}, TypeError, "come from the Flax module"),
        ({"decode": "yes"}, TypeError, "decode must be True or False"),
        ({"return_residual": True}, ValueError, "expects one array"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        make_attention_fn(**options)


def gradients(function, *primals):
    @jax.jit
    def step(*primals):
        out, pull_back = jax.vjp(function, *primals)
        return out, *pull_back(normal(out.shape, seed=5).astype(out.dtype))

    return step(*primals)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("level", [LOWEST, -np.inf, -1e9])
@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.usefixtures("full_precision")
def test_left_padding_as_a_bias(level, rate):
    bias = np.where(REAL, 0, level).astype(np.float32)[:, None, None]
    mask = np.tri(T, dtype=bool) & (np.arange(T) != 20)[:, None]
    options = {"mask": mask, "dropout_rate": rate, "dropout_rng": jax.random.key(0)}
    ours, flax = (
        gradients(functools.partial(f, **options), *draw(t=T, d=8, dtype=np.float32), bias)
        for f in (make_attention_fn(implementation="xla"), lenient()(nn.dot_product_attention))
    )
    for actual, expected in zip(ours, flax, strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-5, equal_nan=False)


@pytest.mark.parametrize("beside", ["nothing", "left padding"])
@pytest.mark.usefixtures("full_precision")
def test_hidden_rows_beside_sinks(beside):
    mask = np.tri(T, dtype=bool) & (np.arange(T) % 7 > 0)[:, None]
    padding = [np.where(REAL, 0, LOWEST)[:, None, None]] * (beside != "nothing")

    @lenient()
    def plain(query, key, value, sinks, bias=0):
        logits = jnp.where(mask, jnp.einsum("btnd,bsnd->bnts", query, key) / 4 + bias, LOWEST)
        column = jnp.broadcast_to(sinks[:, None, None], (*logits.shape[:-1], 1))
        weights = jax.nn.softmax(jnp.concatenate([logits, column], -1))[..., :-1]
        return jnp.einsum("bnts,bsnd->btnd", weights, value)

    def ours(query, key, value, sinks, bias=None):
        return attention_fn(query, key, value, bias, mask, sinks=sinks, implementation="xla")

    primals = *draw(t=T, d=16, dtype=np.float32), np.float32([-np.inf, LOWEST, 0.5, -1e9]), *padding
    for actual, expected in zip(*(gradients(f, *primals) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)


def test_left_padding_as_a_bias_on_cudnn_with_grouped_heads_and_a_modifier():
    slopes = np.float32([0.1, 0.2, 0.3, 0.4])
    alibi = -slopes[:, None, None] * np.abs(np.arange(T)[:, None] - np.arange(T), dtype=np.float32)

    def run(dtype, function):
        primals = [x.astype(dtype) for x in draw(t=T, k=2)]
        bias = np.where(REAL, 0, jnp.finfo(dtype).min).astype(dtype)[:, None, None]
        if function is None:
            bias = (bias + alibi).astype(dtype)
            # With a rate, nnx computes the weights itself and fills as linen does.
            function = functools.partial(nnx.dot_product_attention, dropout_rate=0.1)
        options = {"bias": bias, "is_causal": True, "deterministic": True}
        return gradients(functools.partial(function, **options), *primals)

    ours = make_attention_fn(score_mod=score_mods.alibi(slopes), implementation="cudnn")
    assert_like_flax(run, strict(ours))


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["lengths", "segment ids"])
@pytest.mark.parametrize("beside", ["nothing", "dropout", "a bias"])
@pytest.mark.usefixtures("full_precision")
def test_nan_in_bound_padding_reaches_nothing(padding, beside):
    lengths = np.int32([T, 9])
    real = np.arange(T) < lengths[:, None]
    options = {"segment_ids": real.astype(np.int32) - 1}
    if padding == "lengths":
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    # It hides the padding, and a real row too.
    rows = real & (np.arange(T) != 3)
    options |= {"mask": rows[:, None, :, None] & real[:, None, None, :] & np.tri(T, dtype=bool)}
    options |= {
        "dropout": {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)},
        "a bias": {"bias": np.where(np.arange(T) < 2, LOWEST, 0)},
    }.get(beside, {})
    attend = functools.partial(attention_fn, implementation="xla", **options)
    clean = draw(t=T, d=8, dtype=np.float32)
    actual = gradients(attend, *(np.where(real[..., None, None], x, np.nan) for x in clean))
    for ours, expected in zip(actual, gradients(attend, *clean), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6, equal_nan=False)
    assert not actual[0][1, 9:].any()
    if beside != "dropout":
        np.testing.assert_allclose(actual[0][1, 3], clean[2][1, :9].mean(0), atol=1e-6)


def test_under_a_transfer_guard():
    bias = np.where(REAL, 0, LOWEST)[:, None, None]
    q, k, v, bias, mask = jax.device_put((*draw(t=T, d=8), bias, np.tri(T, dtype=np.float32)))
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    attend = make_attention_fn(decode=True, local_window_size=5, implementation="xla")
    for arguments in (q, k, v, bias, mask), (q[:, :1], k, v, None, mask[9]):
        with jax.transfer_guard("disallow"):
            actual = attend(*arguments, **options)
        np.testing.assert_array_equal(actual, attend(*arguments, **options))


@lenient()
def test_dropout_without_broadcast_differs_between_examples_and_obeys_deterministic():
    module = linen_module(jnp.bfloat16, ON_CUDNN, dropout_rate=0.5, broadcast_dropout=False)
    twins, rngs = np.stack([X[0]] * 2), {"dropout": jax.random.key(1)}
    dropped, kept = (
        module.apply(linen_params(), twins, deterministic=off, rngs=rngs) for off in (False, True)
    )
    assert jnp.array_equal(*kept)
    assert not jnp.array_equal(*dropped)


@lenient()
def test_what_cannot_be_honoured_is_an_error():
    with pytest.raises(ValueError, match="sow_weights"):
        linen_module(None, attention_fn).apply(linen_params(), X, sow_weights=True)
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_module(None, attention_fn)(X, sow_weights=True)
    einsums = dict.fromkeys(
        ("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum
    )
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        linen_module(None, attention_fn, **einsums).apply(linen_params(), X)
    with pytest.raises(ValueError, match="input_positions"):
        attention_fn(*[X[:, :, None]] * 3, input_positions=np.arange(T))


@lenient()
def test_a_float32_module_is_told_how_to_reach_cudnn():
    with pytest.raises(NotImplementedError, match=r"give the module dtype=jnp\.bfloat16"):
        linen_module(None, ON_CUDNN).apply(linen_params(), X)
