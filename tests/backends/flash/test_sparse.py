"""The kernels that go by keys. `check` puts NaN in all padding, and in keys that nobody chose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.flash.heuristics import selection
from jax_cudnn_fmha._backends.flash.launch import sparse_forward
from jax_cudnn_fmha._core import token_lists
from tests.support import compare
from tests.support.compare import draw, normal
from tests.support.selections import draw_indices, selecting

pytestmark = pytest.mark.flash

_GATHERS = jax.make_user_context(default_value=False)
CAUSAL = {"is_causal": True, "causal_alignment": "bottom_right"}


@pytest.fixture(autouse=True)
def _gathering(monkeypatch):
    """By the rules, such small calls would run as masks, or else in one chunk and one round."""
    monkeypatch.setattr(selection, "cost_by_keys", lambda _: 0)
    monkeypatch.setattr(token_lists, "_CHUNK_ROWS", 400)
    monkeypatch.setattr(token_lists, "_LIST_ROWS", 1)
    monkeypatch.setattr(sparse_forward, "_MOST_BYTES", 2**20)
    with _GATHERS(True):
        yield


def attention(*arrays, **options):
    """Fails unless both passes gather."""
    report = fmha.explain(*arrays, **options)
    assert all("go by keys" in x.reason for x in (report.forward, report.backward)), report
    return fmha.dot_product_attention(*arrays, **options)


def check(tokens, indices, block_size, **options):
    function, given = selecting(indices, block_size, *tokens[:2], attention)
    return compare.check(*tokens, attention=function, implementation="flash", **given, **options)


def problem(block_size=128, groups=1, count=3, seed=0, **sizes):
    tokens = draw(**{"b": 1, "t": 150, "s": 620, "k": 1} | sizes, seed=seed)
    (b, t, *_), s = tokens[0].shape, tokens[1].shape[1]
    return tokens, draw_indices((b, t, groups, count), block_size, s, seed), block_size


SHAPES = {
    "groups of 16": {"n": 32, "k": 2, "groups": 2, "d": 128, "t": 70},
    "blocks of 64": {"block_size": 64, "n": 8, "b": 2, "t": 90},
    "by head, over long blocks": {"block_size": 512, "k": 4, "groups": 4, "s": 1700, "d": 128},
    "two tiles": {"block_size": 256, "n": 2, "s": 900, "d": 128},
    "groups of 7, odd blocks": {"block_size": 77, "n": 7, "d": 40},
    "groups of 24 for two key heads": {"n": 24, "k": 2, "d": 96, "t": 50},
    "groups that straddle key heads": {"block_size": 200, "n": 12, "k": 2, "groups": 3, "d": 16},
    "float16": {"dtype": jnp.float16, "d": 128},
    "two launches": {"d": 192, "dv": 128, "block_size": 96},
    "three launches": {"d": 256, "n": 3},
    "heads that need padding": {"d": 20, "dv": 70},
    "one query": {"t": 1, "n": 16, "b": 3},
}


@pytest.mark.emulated("groups of 7*")
@pytest.mark.emulated("three launches", "groups that*", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name):
    check(*problem(**SHAPES[name]), **CAUSAL, return_residual=True, more_grids=True)


@pytest.mark.emulated("64", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("d", [64, 128, 256])
def test_beside_lengths_ids_a_window_a_cap_and_sinks(d):
    keys = np.arange(620)
    key_ids = np.stack([keys // 256, np.where(keys % 13 == 0, -1, keys // 50 % 2)], dtype=np.int32)
    options = {
        "segment_ids": (key_ids[:, -300::2], key_ids),
        "query_seq_lengths": np.int32([150, 131]),
        "key_value_seq_lengths": np.int32([500, 620]),
        "local_window_size": (400, 30),
        "logits_soft_cap": 3.0,
        "sinks": np.float32([0, 1, 2, -np.inf]),
    }
    check(*problem(b=2, d=d), **options, causal_alignment="bottom_right", return_residual=True)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_without_a_derivative(dtype):
    tokens, indices, size = problem(d=128, dtype=dtype)
    function, given = selecting(indices, size, *tokens[:2], attention)
    options = CAUSAL | {"return_residual": True}
    spoiled = compare.spoil_primals(tokens, given | options)
    actual = jax.jit(functools.partial(function, **options))(*spoiled, indices=indices)
    compare.check_forward(actual, tokens, given | options)


@pytest.mark.sanitized
def test_when_every_query_chooses_one_block():
    tokens = draw(b=1, t=3000, s=384, n=16, k=1, d=64)
    check(tokens, np.ones((1, 3000, 1, 1), np.int32), 128)


def drawn_problem(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([1, 6, 8, 16]))
    k, groups = map(int, rng.choice([x for x in range(1, 5) if n % x == 0], 2))
    block_size = int(rng.choice([64, 64, 128, 128, 130, 256, 500]))
    sizes = {"b": int(rng.integers(1, 3)), "t": int(rng.integers(1, 200)), "n": n, "k": k}
    sizes |= {"s": int(rng.integers(1, 1200)), "d": int(rng.choice([32, 64, 128, 128, 160]))}
    print(sizes, groups, block_size)
    return problem(block_size, groups, int(rng.integers(1, 7)), seed, **sizes)


@pytest.mark.emulated("0", slow=True)
@pytest.mark.parametrize("seed", range(12))
def test_drawn_selections(seed, request):
    for index in range(10 if request.config.option.long else 1):
        options = CAUSAL if (seed + index) % 2 else {}
        check(*drawn_problem(12 * index + seed), **options, more_grids=True)


def conditioned(kind):
    """Inputs under which dQ needs more digits of the output than 16 bits hold."""
    query, key, value = (normal(x.shape, np.float32) for x in draw(b=1, t=128, s=512, n=2, k=1))
    value = normal(value.shape, np.float32, 1) + 8 * (kind == "means")
    if kind == "means":
        key += 2
    else:
        query[..., 0], key[..., 0] = 8, 11 * (np.arange(512) == 5)[None, :, None]
    return [x.astype(jnp.bfloat16) for x in (query, key, value)]


@pytest.mark.emulated("a dominant key", slow=True)
@pytest.mark.parametrize("kind", ["a dominant key", "means"])
def test_the_partial_results_keep_the_digits_that_gradients_need(kind):
    indices = np.zeros((1, 128, 1, 3), np.int32)
    indices[0, :, 0, 1:] = np.random.default_rng(0).integers(1, 4, (128, 2))
    check(conditioned(kind), indices, 128, error_cap=0.02)


@pytest.mark.emulated(slow=True)
def test_large_logits_and_each_heads_largest():
    (query, key, value), indices, size = problem(block_size=77, n=7, d=40)
    query = (query.astype(np.float32) * 1000).astype(query.dtype)
    check((query, key, value), indices, size, more_grids=True)
    mask = fmha.key_selection(indices, block_size=size)
    got, wanted = (
        f(query, key, value, mask=mask, return_max_logits=True)[1]
        for f in (attention, compare.attention_with("xla"))
    )
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_nan_in_a_chosen_value_shows_in_exactly_the_rows_that_chose_it():
    (query, key, value), indices, size = problem()
    block = np.bincount(indices[(indices >= 0) & (indices < 4)]).argmax()
    value[0, block * size + 3] = np.nan
    call = functools.partial(attention, mask=fmha.key_selection(indices, block_size=size))
    for out in call(query, key, value), jax.vjp(call, query, key, value)[0]:
        spoiled = np.isnan(np.float32(out)).any(axis=(2, 3))
        np.testing.assert_array_equal(spoiled, (indices == block).any(axis=(2, 3)))


def test_other_layouts_and_shared_keys_give_the_same_bits():
    (query, key, value), indices, size = problem(b=2, k=2, groups=2)
    mask = fmha.key_selection(indices, block_size=size)
    wanted = attention(query, key, value, mask=mask)
    by_head = (x.swapaxes(1, 2) for x in (key, value))
    np.testing.assert_array_equal(attention(query, *by_head, mask=mask, kv_layout="BKSD"), wanted)
    mapped = jax.vmap(lambda q: attention(q, key, value, mask=mask))(np.stack([-query, query]))
    np.testing.assert_array_equal(mapped[1], wanted)
