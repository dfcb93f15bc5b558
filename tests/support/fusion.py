"""Holds a rewritten function against the function itself."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from tests.support.compare import normal
from tests.support.jaxprs import equations


def results_and_gradients(function, arguments):
    """Differentiates the first argument, a pytree of floats."""

    @jax.jit
    def step(first, *rest):
        out, pull_back = jax.vjp(lambda x: function(x, *rest), first)
        return out, pull_back(jax.tree.map(lambda x: normal(x.shape, x.dtype, 5) + 0 * x, out))

    return jax.tree.leaves(jax.device_get(step(*arguments)))


def check_fused(
    function, *arguments, sites=1, recognised=None, implementation="xla", tolerance=2e-4
):
    """Asserts what is recognised, that no softmax is left, and equal results and gradients."""
    report = fmha.fusion_report(function, *arguments)
    assert (len(report.fused), report.skipped) == (sites, ()), str(report)
    if recognised is not None:
        assert {*report.fused[0].recognised} - {"scale"} == {*recognised}, str(report)
    fused = fmha.fuse_attention(function, implementation=implementation, strict=True)
    names = [equation.primitive.name for equation in equations(fused, *arguments)]
    assert names.count("fmha_forward") == sites
    assert not fmha.fusion_report(fused, *arguments).fused

    actual, expected = (
        [np.float32(x) for x in results_and_gradients(f, arguments)] for f in (fused, function)
    )
    # A gradient that should vanish, like that of the keys' bias, is rounding noise in both.
    floor = max(0.02, 2 * tolerance) * max(np.abs(x).max() for x in expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert np.isfinite(theirs).all() and ours.shape == theirs.shape
        error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), floor)
        assert error < tolerance, f"result {index} of shape {ours.shape}: error {error:.2g}"
    return report


def lowest(array):
    return jnp.finfo(array.dtype).min
