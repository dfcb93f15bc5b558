"""The kernels that go by queries. The checks put NaN in padding, and in keys that nobody chose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api.attention import DEFAULTS, reduce_arguments
from jax_cudnn_fmha._backends.blockwise import weights as plain_weights
from jax_cudnn_fmha._backends.flash import offer
from jax_cudnn_fmha._backends.flash.heuristics import selection
from jax_cudnn_fmha._backends.flash.schedule import key_lists
from jax_cudnn_fmha._runtime import gpus, launches
from tests.api import test_paged_selection as paged
from tests.support import compare
from tests.support.compare import draw, normal
from tests.support.latents import check_latent
from tests.support.selections import draw_indices, selecting, spell
from tests.support.weights import check_weights

pytestmark = pytest.mark.flash

_GATHERS = jax.make_user_context(default_value=False)
CAUSAL = {"is_causal": True, "causal_alignment": "bottom_right"}


@pytest.fixture(autouse=True)
def _gathering(monkeypatch):
    """By the rule, many such small calls would run as masks."""
    monkeypatch.setattr(selection, "cost_by_queries", lambda _: 0)
    with _GATHERS(True):
        yield


def attention(*arrays, **options):
    """Fails unless both passes gather."""
    report = fmha.explain(*arrays, **options)
    assert all("go by queries" in x.reason for x in (report.forward, report.backward)), report
    return fmha.dot_product_attention(*arrays, **options)


def problem(block_size=1, groups=1, count=150, seed=0, **sizes):
    tokens = draw(**{"b": 1, "t": 40, "s": 400, "k": 1} | sizes, seed=seed)
    (b, t, *_), s = tokens[0].shape, tokens[1].shape[1]
    return tokens, draw_indices((b, t, groups, count), block_size, s, seed), block_size


def check(tokens, indices, block_size, value_size=None, **options):
    options |= {"implementation": "flash"}
    if value_size:
        return check_latent(
            *tokens[:2], value_size, indices, block_size, attention=attention, **options
        )
    function, given = selecting(indices, block_size, *tokens[:2], attention)
    return compare.check(*tokens, attention=function, **given, **options)


def hiding(t, s):
    keys = np.arange(s)
    key_ids = np.stack([keys // 256, np.where(keys % 13 == 0, -1, keys // 50 % 2)], dtype=np.int32)
    return {
        "segment_ids": (key_ids[:, -2 * t :: 2], key_ids),
        "query_seq_lengths": np.int32([t, t - 9]),
        "key_value_seq_lengths": np.int32([s - 70, s]),
        "local_window_size": (s * 3 // 4, 30),
        "causal_alignment": "bottom_right",
    }


@pytest.mark.emulated("tokens")
@pytest.mark.emulated("blocks", "windows", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("size", "count", "s"),
    [(1, 300, 700), (5, 40, 700), (700, 30, 70000)],
    ids=["tokens", "blocks", "windows"],
)
def test_the_lists_hold_each_key_that_counts_once_and_in_order(size, count, s):
    tokens, indices, _ = problem(size, 2, count, b=2, t=10, s=s, n=2, d=8)
    options = hiding(10, s)

    @jax.jit
    def listed(indices):
        given = dict(zip(("query", "key", "value"), tokens, strict=True))
        given["mask"] = fmha.key_selection(indices, block_size=size)
        problem = reduce_arguments(DEFAULTS | options | given)[:2]
        return launches.run("forward", key_lists.plan(*problem), gpus.find("cuda", "this test"))

    query_ids, key_ids = options["segment_ids"]
    t, end = (options[f"{x}_seq_lengths"][:, None, None] for x in ("query", "key_value"))
    rows, keys = np.arange(10)[:, None], np.arange(s)
    distance = keys - (rows + end - t)
    seen = (rows < t) & (keys < end) & (-distance <= s * 3 // 4) & (distance <= 30)
    seen &= (query_ids[..., None] == key_ids[:, None]) & (key_ids[:, None] >= 0)
    kept = (spell(indices, size, 2, s) & seen[:, None]).swapaxes(1, 2).reshape(-1, s)
    found = jax.device_get(listed(indices))
    assert kept.any()
    for own, row, length in zip(kept, found["rows"], found["counts"], strict=True):
        assert length == own.sum()
        np.testing.assert_array_equal(row[:length], np.flatnonzero(own))
        assert (row[length : length + -length % 64] == -1).all()


SHAPES = {
    "DeepSeek V3.2": {"n": 128, "d": 576, "value_size": 512, "t": 9},
    "GLM-5": {"n": 64, "d": 576, "value_size": 512, "count": 300, "t": 150},
    "DeepSeek V4": {"n": 64, "d": 512, "value_size": 512, "t": 20, "b": 2},
    "Qwen3.8": {"n": 24, "k": 2, "d": 256, "block_size": 4, "count": 50},
    "latents of 72 heads in blocks": {
        "n": 72,
        "d": 200,
        "value_size": 136,
        "block_size": 70,
        "count": 3,
    },
    "latents narrower than a tile": {"n": 8, "d": 64, "value_size": 40},
    "groups that straddle key heads": {"n": 12, "k": 2, "groups": 3, "d": 128, "t": 100},
    "float16": {"n": 32, "d": 192, "dv": 128, "dtype": jnp.float16},
    "heads that need padding": {"n": 3, "d": 20, "dv": 70, "count": 5},
}


@pytest.mark.hopper
@pytest.mark.sanitized
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name):
    sizes = dict(SHAPES[name])
    value_size = sizes.pop("value_size", None)
    check(*problem(**sizes), value_size, **CAUSAL, return_residual=True, more_grids=True)


@pytest.mark.hopper
@pytest.mark.sanitized
@pytest.mark.parametrize(("d", "value_size"), [(128, None), (576, 512)])
def test_beside_lengths_ids_a_window_a_cap_and_sinks(d, value_size):
    options = {"logits_soft_cap": 3.0, "sinks": np.float32([0, 1, 2, -np.inf]), **hiding(40, 400)}
    check(*problem(b=2, d=d), value_size, **options, return_residual=True)


@pytest.mark.hopper
@pytest.mark.sanitized
@pytest.mark.parametrize("t", [1, 200])
def test_without_a_derivative_few_queries_split_their_lists(t):
    tokens, indices, _ = problem(count=900, t=t, s=1500, b=2, n=16, d=128)
    function, given = selecting(indices, 1, *tokens[:2], attention)
    options = CAUSAL | {"return_residual": True, "sinks": normal((16,), np.float32)}
    spoiled = compare.spoil_primals(tokens, given | options)
    actual = jax.jit(functools.partial(function, **options))(*spoiled, indices=indices)
    compare.check_forward(actual, tokens, given | options)


@pytest.mark.hopper
@pytest.mark.parametrize("scale", [1.5, -0.1])
def test_latents_in_float16_take_any_scale(scale):
    check(*problem(n=16, d=128, dtype=jnp.float16), 128, scale=scale, more_grids=True)


@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["a dominant key", "large logits"])
def test_hard_inputs(kind):
    (query, key, value), indices, _ = problem(n=16, d=64, dtype=np.float32)
    indices[..., 0] = 5
    if kind == "a dominant key":
        query[..., 0], key[..., 0] = 8, 10 * (np.arange(400) == 5)[None, :, None]
    else:
        query *= 1000
    check([x.astype(jnp.bfloat16) for x in (query, key, value)], indices, 1, more_grids=True)


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(6))
def test_drawn_selections(seed, request):
    for index in range(10 if request.config.option.long else 1):
        rng = np.random.default_rng([seed, index])
        n, d = int(rng.choice([1, 6, 16, 80])), int(rng.choice([32, 128, 128, 256]))
        k, groups = map(int, rng.choice([x for x in (1, 2, 3) if n % x == 0], 2))
        sizes = {
            "b": int(rng.integers(1, 3)),
            "t": int(rng.integers(1, 90)),
            "n": n,
            "k": k,
            "d": d,
        }
        sizes |= {"s": int(rng.integers(1, 900)), "count": int(rng.integers(1, 200))}
        print(sizes, groups)
        drawn = problem(int(rng.choice([1, 1, 2, 7])), groups, seed=seed, **sizes)
        check(*drawn, d * (seed % 3 == 0), **CAUSAL if seed % 2 else {}, more_grids=True)


@pytest.mark.hopper
@pytest.mark.sanitized
@pytest.mark.parametrize("name", [*SHAPES][:5] + [*SHAPES][6:8])
def test_weights(name, monkeypatch):
    monkeypatch.delattr(plain_weights, "weigh")
    sizes = SHAPES[name] | {"b": 2, "t": 20}
    size = sizes.pop("value_size", None)
    (query, key, value), indices, block_size = problem(**sizes)
    options = {"sinks": normal(query.shape[2:3], np.float32), "value_size": size}
    options |= hiding(20, 400) | {"logits_soft_cap": 4.0} if "Qwen" in name else CAUSAL
    check_weights(query, key, None if size else value, indices, block_size, **options)


@pytest.fixture
def no_masks(monkeypatch):
    monkeypatch.delattr(offer, "_offer_as_a_mask")


@pytest.mark.hopper
@pytest.mark.sanitized
@pytest.mark.parametrize("name", [x for x in paged.CASES if x != "modifiers"])
@pytest.mark.parametrize("call", paged.CHECKS)
def test_over_pages(call, name, no_masks):
    paged.check(call, **paged.CASES[name], implementation="flash")


@pytest.mark.hopper
@pytest.mark.sanitized
@pytest.mark.parametrize("stored", [None, jnp.float8_e4m3fn], ids=["16 bits", "8 bits"])
@pytest.mark.parametrize("t", [1, 50])
def test_latents_over_pages(t, stored, no_masks):
    tokens, indices, _ = problem(count=700, b=3, t=t, s=1280, n=64, d=576)
    options = {
        "mask": fmha.key_selection(indices),
        "key_value_seq_lengths": np.int32([1280, 700, 50]),
    }
    options |= {"stored": stored, "key_scale": np.float32(0.37)} if stored else {}
    paged.check_paged(*tokens, 64, value_size=512, implementation="flash", **options)


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(8))
def test_drawn_pages(seed, no_masks):
    arguments, options = paged.drawn_case(100 + seed)
    [*paged.CHECKS.values()][seed % 2](*arguments, **options, implementation="flash")
