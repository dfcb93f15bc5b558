"""Holds a rewritten function against the function itself."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._rewriter.emit import call
from tests.support.compare import normal
from tests.support.jaxprs import equations
from tests.support.settings import lenient


def results_and_gradients(function, arguments):
    """Differentiates the first argument, a pytree of floats."""

    @jax.jit
    def step(first, *rest):
        out, pull_back = jax.vjp(lambda x: function(x, *rest), first)
        # The same numbers in every dtype.
        d_out = jax.tree.map(lambda x: normal(x.shape, seed=5).astype(x.dtype) + 0 * x, out)
        return out, pull_back(d_out)

    return jax.tree.leaves(jax.device_get(step(*arguments)))


def _in_float32(tree):
    return jax.tree.map(lambda x: np.float32(x) if x.dtype == jnp.bfloat16 else x, tree)


def _assert_equal_in_float32(actual, expected, tolerance):
    # A gradient that should vanish, like that of the keys' bias, is rounding noise in both.
    floor = 0.02 * max(np.abs(x).max() for x in expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), floor)
        assert error < tolerance, f"result {index} of shape {ours.shape}: error {error:.2g}"


def _assert_as_accurate(actual, original, exact):
    """At most twice the error that 16 bits cost the original, as for the fused call itself."""
    for index, (ours, theirs, right) in enumerate(zip(actual, original, exact, strict=True)):
        error, usual = (np.linalg.norm(x - right) for x in (ours, theirs))
        assert error <= 2 * usual, f"result {index}: error {error:.2g}, against {usual:.2g}"


def check_fused(
    function, *arguments, sites=1, recognised=None, implementation="xla", tolerance=2e-4, exact=None
):
    """Asserts what is recognised, that no softmax is left, and equal results and gradients.

    A 16-bit function needs `exact`, the same in float32, against which both are judged.
    """
    function = lenient()(function)
    fused = fmha.fuse_attention(function, implementation=implementation, strict=True)
    report = fused.report(*arguments)
    assert (len(report.fused), report.skipped) == (sites, ()), str(report)
    if recognised is not None:
        assert {*report.fused[0].recognised} - {"scale"} == {*recognised}, str(report)
    # Under jit, the three uses below share one trace.
    fused = jax.jit(fused)
    names = [equation.primitive.name for equation in equations(fused, *arguments)]
    assert names.count("fmha_attend") == sites
    # The branch that recomputes rows beside a bias is no new site.
    assert not fmha.fusion_report(fused, *arguments).fused

    actual, original = (results_and_gradients(f, arguments) for f in (fused, function))
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in original]
    actual, original = _in_float32((actual, original))
    assert all(np.isfinite(x).all() for x in original)
    if exact is None:
        _assert_equal_in_float32(actual, original, tolerance)
    else:
        right = results_and_gradients(lenient()(exact), _in_float32(arguments))
        _assert_as_accurate(actual, original, right)
    return report


def fused_call(function, *arguments, gpus=(), implementation=None):
    """The options that the one site passes. On each of `gpus`, flash must run it as it is."""
    calls, arguments_of = [], call._arguments

    def spy(*site):
        options = arguments_of(*site)
        calls.append({name: x for name, x in options.items() if x is not None})
        for gpu in gpus:
            explanation = fmha.explain(**options, gpu=gpu)
            assert explanation.implementation == "flash", str(explanation)
            assert "mask_mod_as_array" not in str(explanation)
        return options

    fused = fmha.fuse_attention(lenient()(function), implementation=implementation, strict=True)
    with mock.patch.object(call, "_arguments", spy):
        jax.eval_shape(fused, *arguments)
    (options,) = calls
    return options


def primitives(function, *arguments):
    """The names of the function's own equations, without those in their bodies."""
    return [x.primitive.name for x in jax.make_jaxpr(function)(*arguments).eqns]


def large_operations(size, function, *arguments):
    """What the rewritten function does to so many entries outside its fused calls."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
            if name in ("fmha_attend", "reshape", "squeeze", "broadcast_in_dim"):
                continue
            bodies = [*jaxprs_in_params(equation.params)]
            yield from (x for body in bodies for x in walk(body))
            if not bodies and any(x.aval.size >= size for x in atoms):
                yield name

    fused = fmha.fuse_attention(lenient()(function), strict="all")
    return [*walk(jax.make_jaxpr(fused)(*arguments).jaxpr)]


def check_left_alone(function, *arguments, reason):
    report = fmha.fusion_report(lenient()(function), *arguments)
    assert not report.fused and [reason in x.reason for x in report.skipped] == [True], str(report)


def in_bfloat16(tree):
    return jax.tree.map(jnp.bfloat16, tree)


def lowest(array):
    return jnp.finfo(array.dtype).min
