"""Runs one case on one route, and measures how far it is from the blockwise backend in float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.flash.heuristics import sm80
from jax_cudnn_fmha._core.problem import Implementation
from jax_cudnn_fmha._runtime import gpus
from jax_cudnn_fmha._verify.cases import Case, normal

# Tolerances by the bytes of the query's dtype. Each is about four times a right kernel's error.
_TOLERANCES = {2: 0.03, 4: 2e-5}


class Way(NamedTuple):
    """One column of the table."""

    name: str
    implementation: Implementation
    stand_in: gpus.Gpu | None = None


def ways() -> list[Way]:
    """The columns for this machine. Hopper also runs the portable kernels, in one more."""
    found = [Way("default", None), Way("flash", "flash"), Way("cudnn", "cudnn")]
    if gpus.nvidia_gpus() and not sm80.serves(gpu := gpus.find("cuda", "--verify")):
        found.insert(2, Way("portable", "flash", gpu._replace(imitates=sm80.OLDEST_SM)))
    return found


def tolerance(case: Case) -> float:
    assert case.primals[0] is not None
    return _TOLERANCES[case.primals[0].dtype.itemsize]


def what_runs(case: Case, way: Way) -> list[str]:
    """The implementation of each pass, without repeats."""
    options = {**case.options, "implementation": way.implementation}
    with gpus.standing_in(way.stand_in):
        explanation = fmha.explain(*case.primals, of=case.function, **options)
    passes = ["training_forward", "backward"] if case.last_pass == "backward" else [case.last_pass]
    return list(dict.fromkeys(getattr(explanation, name).implementation for name in passes))


def results_of(function: Callable[..., Any], primals: Sequence[Any], last_pass: str) -> list[Any]:
    """The outputs, and their tangents or the gradients."""

    def like(arrays: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(normal(x.shape, seed=9).astype(x.dtype)), arrays)

    def step(*primals: Any) -> Any:
        if last_pass == "forward":
            return function(*primals)
        if last_pass == "tangent":
            return jax.jvp(function, primals, like(primals))
        outputs, pull_back = jax.vjp(function, *primals)
        return outputs, pull_back(like(outputs))

    return [np.asarray(x, np.float64) for x in jax.tree.leaves(jax.jit(step)(*primals))]


def reference(case: Case) -> list[Any]:
    function = functools.partial(case.function, **case.options, implementation="xla")
    # `fp8_attention` takes only 16 bits, and pages of 8 stay as they are.
    widens = case.function is not fmha.fp8_attention
    wide = jax.tree.map(
        lambda x: x.astype(np.float32) if widens and x.dtype.itemsize == 2 else x, case.primals
    )
    with jax.default_matmul_precision("highest"):
        return results_of(function, wide, case.last_pass)


def distance(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The worst relative error, by norm or of one entry against the largest. NaN stays NaN."""

    def errors(x: np.ndarray, y: np.ndarray) -> list[Any]:
        return [np.linalg.norm(x - y) / np.linalg.norm(y), abs(x - y).max() / abs(y).max()]

    return float(np.max([errors(x, y) for x, y in zip(actual, expected, strict=True)]))


def _mismatch_of_masks(function: Callable[..., Any], primals: Sequence[Any]) -> float:
    """Checks cuDNN's dropout, which nothing can repeat: under one mask, O . O equals V . dV."""

    def step(*primals: Any) -> Any:
        out, pull_back = jax.vjp(function, *primals)
        return out, primals[2], pull_back(out)[2]

    out, value, d_value = (np.asarray(x, np.float64) for x in jax.jit(step)(*primals))
    return float(abs(np.vdot(value, d_value) / np.vdot(out, out) - 1))


def error_of(case: Case, way: Way, expected: Sequence[Any]) -> float:
    function = functools.partial(case.function, **case.options, implementation=way.implementation)
    draws_its_own = "dropout_rng" in case.options and "cudnn" in what_runs(case, way)
    with gpus.standing_in(way.stand_in):
        if draws_its_own:
            return _mismatch_of_masks(function, case.primals)
        return distance(results_of(function, case.primals, case.last_pass), expected)
