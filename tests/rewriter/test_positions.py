"""Masks and biases that a model computes from positions, or from one number for each token."""

import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._ops import primitives
from jax_cudnn_fmha._rewriter.match import bands
from tests.conftest import ON_GPU
from tests.support.fusion import check_fused, fused_call, in_bfloat16
from tests.support.jaxprs import equations, shapes
from tests.support.meshes import make_mesh
from tests.support.settings import lenient
from tests.support.sites import EXTRAS, MASK, QKV, B, N, attention, causal

pytestmark = pytest.mark.usefixtures("full_precision")

LONG = 16000
# Each example ends in padding, whose rows see nothing.
IDS = np.int32([[1] * 9 + [2] * 12 + [0] * 3, [-3] * 20 + [0] * 4])
SLOPES = np.float32([0.5, 0.25, 0.125, 0.0625])[:, None, None]


def grid(t, s, dtype=jnp.int32):
    return jnp.arange(t).astype(dtype)[:, None], jnp.arange(s).astype(dtype)


def masked_by(rule, fill=-1e9):
    return attention(lambda s, *_: jnp.where(rule(*s.shape[-2:]), s, fill))


def on_grid(rule, dtype=jnp.int32):
    return lambda t, s: rule(*grid(t, s, dtype))


def same_document(ids):
    return (ids[:, None, :, None] == ids[:, None, None]) & (ids != 0)[:, None, :, None]


def packed(fill=-1e9, before=lambda s: s):
    return attention(
        lambda s, _, ids: jnp.where(causal(s.shape[-1]) & same_document(ids), before(s), fill)
    )


def alibi(scores, slopes=SLOPES):
    rows, keys = grid(*scores.shape[-2:])
    return scores - (slopes * abs(rows - keys)).astype(scores.dtype)


def summed_ones(t, s):
    ones = jnp.ones((1, t, s), jnp.int32)
    return ones.cumsum(1) >= ones.cumsum(2)


BANDS = {
    "tri": (masked_by(lambda t, s: jnp.tri(t, s, dtype=bool)), (None, 0)),
    "tril of floats": (masked_by(lambda t, s: jnp.tril(jnp.ones((t, s))) != 0), (None, 0)),
    "cut from a larger one": (
        masked_by(lambda t, s: causal(t + 9)[5 : t + 5, 2 : s + 2]),
        (None, 3),
    ),
    "summed ones": (masked_by(summed_ones), (None, 0)),
    "absolute distance": (masked_by(on_grid(lambda i, j: abs(i - j) <= 7)), (7, 7)),
    "two sides": (masked_by(on_grid(lambda i, j: (j <= i) & (j > i - 512), "f")), (511, 0)),
    "added": (
        attention(lambda s, *_: s + jnp.triu(jnp.full(s.shape[-2:], -jnp.inf), 1)),
        (None, 0),
    ),
    "made outside a body": (
        lambda x: jax.checkpoint(attention(lambda s, _, m: jnp.where(m, s, -1e9)))(x, causal(LONG)),
        (None, 0),
    ),
}


@pytest.mark.parametrize("name", BANDS)
def test_a_long_band_is_found_without_its_array(name, monkeypatch):
    monkeypatch.delattr(bands, "row_blocks")
    function, sides = BANDS[name]
    tracemalloc.start()
    try:
        call = fused_call(function, (*shapes(t=LONG), {}))
        assert tracemalloc.get_traced_memory()[1] < LONG**2 / 10
    finally:
        tracemalloc.stop()
    assert call["local_window_size"] == sides
    assert not call.keys() & {"mask", "mask_mod", "bias", "score_mod"}


def kept_by(call, t, s):
    """[N, T, S], for the first example."""
    rows, keys = np.ogrid[:t, :s]
    keep = np.ones((N, t, s), bool)
    left, right = call.get("local_window_size", (None, None))
    ahead = keys - rows - (s - t) * (call.get("causal_alignment") == "bottom_right")
    keep &= (-ahead <= (t + s if left is None else left)) & (
        ahead <= (s if right is None else right)
    )
    return keep & call.get("mask", True)


def flipped(mask, row, key):
    mask = np.array(mask)
    mask[row, key] ^= True
    return mask


# With the sides of the band that each must give.
NEARLY_BANDS = {
    "bottom right": (on_grid(lambda i, j: j <= i - 40), (None, 0)),
    "an array": (lambda t, s: np.tri(t, s, 2, bool), (None, 2)),
    "no proof": (on_grid(lambda i, j: j * j <= i * i), (None, 0)),
    "one entry more": (lambda t, s: flipped(np.tri(t, s, dtype=bool), 200, 230), None),
    "one entry less": (lambda t, s: flipped(np.tri(t, s, dtype=bool), t - 1, 5), None),
    "rounded positions": (on_grid(lambda i, j: j <= i, jnp.bfloat16), None),
    "overflow": (on_grid(lambda i, j: j * 2**24 <= i * 2**24), None),
    "another slope": (on_grid(lambda i, j: j <= 2 * i), None),
    "for each head": (on_grid(lambda i, j: abs(i - j) <= jnp.arange(N)[:, None, None]), None),
    "dilated": (on_grid(lambda i, j: (j <= i) & ((i - j) % 2 == 0)), (None, 0)),
    "off the diagonal": (on_grid(lambda i, j: j > i), None),
}


@pytest.mark.parametrize("name", NEARLY_BANDS)
def test_a_band_is_claimed_only_where_it_is_exact(name, monkeypatch):
    monkeypatch.setattr(bands, "_BLOCK_ENTRIES", 150 * 260)
    (rule, sides), t, s = NEARLY_BANDS[name], 300, 260
    # For cuDNN, what the band leaves is an array.
    call = fused_call(masked_by(rule), (*shapes(t=t, s=s), {}), implementation="cudnn")
    assert call.get("local_window_size") == sides
    expected = jax.jit(lenient()(rule), static_argnums=(0, 1))(t, s)
    assert (kept_by(call, t, s) == np.asarray(expected)).all()


def flax_style(scores, _, ids):
    pairs = (ids[:, None, :, None] * ids[:, None, None]).astype(scores.dtype)
    return jnp.where(pairs, scores, -1e9)


def by_positions(scores, _, positions):
    distance = positions[:, None, :, None] - positions[:, None, None]
    return scores + jnp.where((distance >= 0) & (distance < 2), 0, -1e30).astype(scores.dtype)


RULES = {
    "documents": (packed(), ["causal", "mask"], "mask_mod"),
    "chunks": (
        masked_by(on_grid(lambda i, j: (j <= i) & (i // 8 == j // 8))),
        ["causal", "constant mask"],
        "mask_mod",
    ),
    "run-time positions": (attention(by_positions), ["mask"], "mask_mod"),
    "products of flags": (attention(flax_style), ["mask"], "mask_mod"),
    "alibi": (packed(before=alibi), ["bias", "causal", "mask"], "score_mod"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow_on_cpu] * (i > 1)) for i, x in enumerate(RULES)],
)
def test_rules_give_what_their_arrays_give(name):
    function, recognised, _ = RULES[name]
    if ON_GPU:
        options = {"implementation": "flash", "exact": function}
        check_fused(function, (*in_bfloat16(QKV), {}), IDS, recognised=recognised, **options)
    check_fused(function, (*QKV, {}), IDS, recognised=recognised)


@pytest.mark.parametrize("name", RULES)
def test_a_long_rule_runs_on_flash_without_an_array(name):
    function, _, option = RULES[name]
    arguments = (*shapes(b=B, t=2**15), {}), jax.ShapeDtypeStruct((B, 2**15), np.int32)
    call = fused_call(function, *arguments, gpus=["sm90", "sm80"])
    assert option in call and not call.keys() & {"mask", "bias"}
    results = (
        x.aval for e in equations(fmha.fuse_attention(function), *arguments) for x in e.outvars
    )
    assert max(x.size for x in results) < 2**30


def test_a_position_bias_takes_no_tangent():
    """Flash has none for an array that a `score_mod` reads."""
    fused = fmha.fuse_attention(RULES["alibi"][0])

    with mock.patch.object(primitives, "tangent", wraps=primitives.tangent) as tangent:
        jax.jit(lambda x: jax.jvp(lambda x: fused((*x, {}), IDS), (x,), (x,))).lower(QKV)
    config, operands, _, changes = tangent.call_args.args
    assert config.score_mod and operands.captures and not jax.tree.leaves(changes.captures)


def test_a_row_that_a_rule_fills_with_minus_infinity_stays_nan():
    function, arguments = packed(-jnp.inf), ((*QKV, {}), IDS)
    actual, expected = (jax.jit(f)(*arguments) for f in (fmha.fuse_attention(function), function))
    assert np.isnan(expected[:, -1]).all()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_rule_hides_nan_in_a_masked_key():
    query, key, value = QKV
    function, ids = packed(), IDS != 0
    arguments = (query, np.where(ids[..., None, None], key, np.nan), value, {}), IDS
    actual, expected = (jax.jit(f)(*arguments) for f in (fmha.fuse_attention(function), function))
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


def in_float16(scores, _, ids):
    tiny = ids.astype(jnp.float16) * 1e-4
    return jnp.where(tiny[:, None, :, None] * tiny[:, None, None], scores, -1e9)


ARRAYS = {
    "beside an array": attention(lambda s, _, x: jnp.where(same_document(x) & MASK, s, -1e9)),
    "keys alone": attention(lambda s, _, x: jnp.where(x[:, None, None], s, -1e9)),
    "underflow": attention(in_float16),
    "learned slopes": attention(lambda s, x, _: alibi(s, x["heads"][:, None, None])),
    "a bias that may reach the fill": attention(
        lambda s, x, ids: jnp.where(same_document(ids), s + x["bias"], -1e9)
    ),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_stay_where_a_rule_would_be_wrong_or_slower(name):
    call = fused_call(ARRAYS[name], (*QKV, EXTRAS), IDS)
    assert call.keys() & {"mask", "bias"} and not call.keys() & {"mask_mod", "score_mod"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_rules_on_a_mesh(kind):
    mesh, tokens = make_mesh("auto" if kind == "auto" else "explicit"), P("data", None, "model")
    function = packed(before=jnp.sin)
    if kind == "shard_map":
        specs = (*[tokens] * 3, {}), P("data")
        function = jax.shard_map(function, in_specs=specs, out_specs=tokens)
    with jax.set_mesh(mesh):
        arguments = (*jax.device_put(QKV, tokens), {}), jax.device_put(IDS, P("data"))
        check_fused(function, *arguments, recognised=["score_mod", "causal", "mask"])


def repeated(step, start, times=1100):
    """Deeper than Python's stack."""
    step = jax.jit(step)
    for _ in range(times):
        start = step(start)
    return start


DEEP = {
    "negations": (lambda s, m: jnp.where(repeated(jnp.invert, causal()), s, -1e9), "causal"),
    "shared parts": (
        lambda s, m: jnp.where(repeated(lambda x: x | x, causal()), s, -1e9),
        "causal",
    ),
    "run-time mask": (lambda s, m: jnp.where(repeated(lambda x: x & m, m), s, -1e9), "mask"),
    "bias": (lambda s, m: s + repeated(lambda x: x * x, np.float32(0.5) * m + s.size), "bias"),
    "scores": (lambda s, m: repeated(lambda x: x.mT, s), "scale"),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_expressions(name):
    before, recognised = DEEP[name]
    (site,) = fmha.fusion_report(attention(lambda s, _, m: before(s, m)), (*QKV, {}), MASK).fused
    assert recognised in site.recognised


def test_a_deep_modifier_is_reported():
    function = attention(lambda s, *_: repeated(jnp.sin, s))
    (site,) = fmha.fusion_report(function, (*QKV, {})).skipped
    assert "over 128 operations" in site.reason
