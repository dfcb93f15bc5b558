"""The options of `fuse_attention`, what its report says of each call, and sites that fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._rewriter.emit import interpreter
from jax_cudnn_fmha._rewriter.match import site
from tests.support.compare import draw
from tests.support.fusion import check_left_alone, fused_call, in_bfloat16
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh
from tests.support.settings import lenient
from tests.support.sites import mixed, scores

pytestmark = pytest.mark.usefixtures("full_precision")

QKV = draw(b=2, t=8, n=4, d=8, dtype=np.float32)
KEPT = np.arange(8) < np.array([0, 5])[:, None, None, None]


@lenient()
def masked(q, k, v, kept=KEPT):
    return mixed(jax.nn.softmax(jnp.where(kept, scores(q, k), -1e30)), v)


def test_options_reach_the_call():
    options = {"accurate_grad": True, "deterministic_grad": True, "checkpoint_name": "mine"}
    traced = equations(fmha.fuse_attention(**options)(masked), *in_bfloat16(QKV))
    (config,) = (x.params["config"] for x in traced if x.primitive.name == "fmha_attend")
    assert (config.accurate, config.deterministic, config.checkpoint_name) == (True, True, "mine")


def test_queries_and_keys_that_the_model_widens_get_accurate_grad():
    def widening(q, k, v):
        return masked(jnp.float32(q), jnp.float32(k), v)

    narrow = in_bfloat16(QKV)
    assert [fused_call(f, *narrow)["accurate_grad"] for f in (widening, masked)] == [True, False]
    assert not fused_call(widening, *narrow, implementation="cudnn")["accurate_grad"]


@pytest.mark.parametrize(
    ("option", "error", "message"),
    [
        ({"strict": "any"}, ValueError, 'strict must be False, True or "all"'),
        ({"accurate_grad": "yes"}, TypeError, "accurate_grad must be True or False"),
        ({"checkpoint_name": None}, TypeError, "checkpoint_name must be a string"),
    ],
)
def test_bad_options(option, error, message):
    with pytest.raises(error, match=message):
        fmha.fuse_attention(masked, **option)


def one_of_each(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    return masked(q, k, v), mixed(weights, v), weights


def test_strict_all_takes_no_skipped_site():
    jax.eval_shape(fmha.fuse_attention(lenient()(one_of_each), strict=True), *QKV)
    with pytest.raises(fmha.FusionError, match=r"(?s)1 fused, 1 skipped.*used elsewhere"):
        fmha.fuse_attention(lenient()(one_of_each), strict="all")(*QKV)


def test_each_site_explains_its_own_call():
    report = fmha.fusion_report(lenient()(one_of_each), *in_bfloat16(QKV))
    assert report.fused[0].passed == ("mask as an array [2,1,1,8]",)
    assert "mask as an array" in str(report)
    expected = fmha.explain(*in_bfloat16(QKV), mask=KEPT, gpu="sm80")
    assert report.fused[0].explain(gpu="sm80") == expected
    with pytest.raises(ValueError, match="no fused call to explain: the probabilities are used"):
        report.skipped[0].explain()


def test_a_softmax_of_a_projection():
    def function(pair, weights, v):
        return jnp.einsum(
            "nts,bsnd->btnd", jax.nn.softmax(jnp.einsum("tsc,cn->nts", pair, weights)), v
        )

    arrays = np.ones((8, 8, 3), "f"), np.ones((3, 4), "f"), QKV[2]
    check_left_alone(function, *arrays, reason="no product of queries and keys")


@pytest.mark.parametrize(
    ("module", "name"),
    [(site, "plan_options"), (interpreter, "fused"), (interpreter, "results_of")],
)
def test_a_site_whose_rewriting_raises_runs_as_before(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: {}["missing"])
    function = jax.checkpoint(masked)
    check_left_alone(function, *QKV, reason="rewriting it raised KeyError: 'missing'")
    with pytest.warns(fmha.FusionWarning, match="raised KeyError"):
        actual = jax.jit(fmha.fuse_attention(function))(*QKV)
    np.testing.assert_array_equal(actual, jax.jit(function)(*QKV))


def test_under_auto_axes():
    tokens = P("data", None, "model")
    function = jax.sharding.auto_axes(masked, out_sharding=tokens)
    with jax.set_mesh(make_mesh("explicit")):
        arguments = *jax.device_put(QKV, tokens), jax.device_put(KEPT, P("data"))
        actual = jax.jit(fmha.fuse_attention(function, implementation="xla", strict=True))(
            *arguments
        )
    assert actual.sharding.spec == P(*tokens, None)
    np.testing.assert_allclose(actual, jax.jit(masked)(*QKV), atol=1e-5)
