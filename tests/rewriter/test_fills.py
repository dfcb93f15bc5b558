"""The rewriter where a bias, such as left padding, is as low as a mask's finite fill."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.support.compare import draw
from tests.support.fusion import check_fused
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh
from tests.support.sites import EXTRAS, MASK, PADDING, QKV, attention, causal, keep

pytestmark = pytest.mark.usefixtures("full_precision")


def left_padded(kept, fill, order="bias first"):
    def masked(scores, mask):
        return jnp.where(kept(mask), scores, fill)

    return {
        "bias first": attention(lambda s, x, m: masked(s + x["bias"], m)),
        "bias last": attention(lambda s, x, m: masked(s, m) + x["bias"]),
        "added": attention(lambda s, x, m: s + x["bias"] + masked(0.0, m)),
        "divided": attention(lambda s, x, m: masked(s + x["bias"], m) / 3),
        "two fills": attention(lambda s, x, m: jnp.where(m, masked(s + x["bias"], m), 2 * fill)),
        "capped": attention(lambda s, x, m: masked(3 * jnp.tanh(s) + x["bias"], m)),
        "dropout": attention(
            lambda s, x, m: masked(s + x["bias"], m), lambda p, *_: p * (keep() / 0.8)
        ),
        "masked again": attention(
            lambda s, x, m: masked(s + x["bias"], m), lambda p, _, m: jnp.where(kept(m), p, 0)
        ),
    }[order]


def padding(level, dtype=np.float32):
    return {"bias": np.where(PADDING, 0, level).astype(dtype)}


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fill", "level", "order"),
    [
        (LOWEST, LOWEST, "bias first"),
        (LOWEST, -1e9, "bias first"),
        (-1e9, LOWEST, "bias first"),
        (-1e9, -np.inf, "bias first"),
        (-1e4, -1e4, "bias first"),
        (LOWEST, LOWEST, "bias last"),
        *((-1e9, -1e9, x) for x in ("added", "divided", "two fills", "capped", "dropout")),
        (-1e9, -1e9, "masked again"),
    ],
)
def test_left_padding_as_a_bias_beside_a_finite_fill(fill, level, order):
    function = left_padded(lambda _: causal(), fill, order)
    # Adding -1e4 rounds the scores to three digits.
    tolerance = 5e-3 if level == -1e4 else 2e-4
    check_fused(function, (*QKV, padding(level)), MASK, tolerance=tolerance)


def test_left_padding_on_cudnn_keeps_the_band_beside_a_run_time_mask():
    function = left_padded(lambda mask: causal() & mask, -(2.0**30))
    primals = jax.tree.map(jnp.bfloat16, (*QKV, padding(-(2.0**30))))
    options = {"recognised": ["bias", "causal", "mask"], "implementation": "cudnn"}
    check_fused(function, primals, MASK, exact=function, **options)


def test_left_padding_over_several_blocks_of_rows():
    t = 300
    bias = np.where(np.arange(t) >= 270, 0, np.float32(-1e9))
    function = attention(lambda s, *_: jnp.where(causal(t), s + bias, -1e9))
    check_fused(function, (*draw(b=1, t=t, n=2, d=8, dtype=np.float32), {}))


def test_a_mild_constant_bias_needs_no_branch():
    def has_a_branch(bias):
        function = attention(lambda s, *_: jnp.where(causal(), s + bias, LOWEST))
        fused = fmha.fuse_attention(function, implementation="xla")
        return any(x.primitive.name == "fmha_rare_branch" for x in equations(fused, (*QKV, {})))

    assert [has_a_branch(x) for x in (EXTRAS["bias"], padding(LOWEST)["bias"])] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_left_padding_on_a_mesh(kind):
    mesh, tokens = make_mesh("auto" if kind == "auto" else "explicit"), P("data", None, "model")
    function = left_padded(lambda _: causal(), -1e9)
    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=((*[tokens] * 3, P("data")),), out_specs=tokens)
    with jax.set_mesh(mesh):
        primals = *jax.device_put(QKV, tokens), jax.device_put(padding(-1e9), P("data"))
        check_fused(function, primals, recognised=["causal", "bias"])
        fused = jax.jit(fmha.fuse_attention(function, implementation="xla"))
        assert "all-gather" not in fused.lower(primals).compile().as_text()


@pytest.mark.parametrize("jit", [False, True])
def test_under_a_transfer_guard(jit):
    function = jax.jit(left_padded(lambda mask: causal() & mask, -1e9))
    arguments = jax.device_put(((*QKV, padding(-1e9)), MASK))
    fused = fmha.fuse_attention(function, implementation="xla")
    with jax.transfer_guard("disallow"):
        actual = (jax.jit(fused) if jit else fused)(*arguments)
    np.testing.assert_allclose(actual, function(*arguments), atol=1e-5)
