"""Traces a `score_mod` on scalars, and checks that it is elementwise."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import ScoreMod
from jax_cudnn_fmha._core.symbolic import require_static

_ADVICE = (
    "score_mod(score, batch, head, q_index, kv_index) must be elementwise jax.numpy code: it gets "
    "one score and four integers, all scalars, and returns one score"
)


def _types(arrays: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(np.shape(array), jnp.result_type(array)) for array in arrays]


def _check_elementwise(jaxpr: Jaxpr) -> None:
    """On a scalar, `score.max()` or a softmax over all axes runs, and means something else."""
    sources = jaxprs.sources(jaxpr)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        reduces = name.startswith("reduce_") and "axes" in equation.params
        if reduces and not equation.params["axes"] and 0 in sources(equation.invars[0]):
            raise ValueError(f"{_ADVICE}. This one takes {name} over the scores.")
    if jaxpr.effects:
        raise ValueError(f"{_ADVICE}. This one has side effects: {set(jaxpr.effects)}.")


def _check_static(jaxpr: Jaxpr) -> None:
    for var in (*jaxpr.invars, *(var for equation in jaxpr.eqns for var in equation.outvars)):
        require_static("an array that score_mod reads", jaxprs.type_of(var).shape)
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dim_as_value":
            require_static("a number that score_mod reads", (equation.params["dim"],))


def _hidden_constants(value: Any) -> Iterator[Any]:
    """The values that a jaxpr's text may leave out."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _hidden_constants(item)
    elif hasattr(value, "eqns"):
        yield from getattr(value, "consts", ())
        for equation in value.eqns:
            yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
            yield from _hidden_constants([*equation.params.values()])


def _digest(jaxpr: Jaxpr, types: list[jax.ShapeDtypeStruct]) -> str:
    """The same for functions with the same meaning, so that a new closure does not recompile."""
    parts: list[Any] = [jaxpr]
    if any(equation.primitive.name in jaxprs.ALL_CALLS for equation in jaxpr.eqns):
        # A custom derivative shows only once it is used.
        floats = [i for i, x in enumerate(types) if jaxprs.is_float(x.dtype)]
        gradient = jax.grad(jaxprs.function_for(jaxpr, jaxpr.outvars[0]), floats)
        parts.append(jax.make_jaxpr(gradient)(*types))
    digest = hashlib.sha256(str([str(part) for part in parts]).encode())
    for constant in _hidden_constants(parts):
        digest.update(np.asarray(jax.device_get(constant)).tobytes())
    return digest.hexdigest()


def trace_score_mod(function: Any, dtype: Any) -> tuple[ScoreMod, tuple[Array, ...]]:
    """Also returns the arrays that it closes over."""
    if not callable(function):
        raise TypeError(f"score_mod must be a function or None; got {function!r}.")
    scalars = [jax.ShapeDtypeStruct((), kind) for kind in (dtype, *[jnp.int32] * 4)]

    def checked(*inputs: Array) -> Array:
        try:
            result = function(*inputs)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{_ADVICE}. Calling it so raised: {error}") from error
        is_number = isinstance(result, jax.Array | np.ndarray | np.number | float)
        if not (is_number and np.shape(result) == () and jaxprs.is_float(jnp.result_type(result))):
            got = jax.typeof(result).str_short() if is_number else repr(result)
            raise ValueError(f"{_ADVICE}, as a float. This one returns {got}.")
        return result

    written, captures = jaxprs.trace_without_constants(checked, *scalars)
    _check_elementwise(written)

    def plain(*inputs: Array) -> Array:
        return jnp.asarray(jaxprs.simplified(written, inputs, jaxprs.PLAIN_CALLS, dtype)[0], dtype)

    with jaxprs.without_mesh():
        jaxpr, nested = jaxprs.trace_without_constants(plain, *scalars, *_types(captures))
        _check_elementwise(jaxpr)
        _check_static(jaxpr)
        captures = [*captures, *nested]
        digest = _digest(jaxpr, [*scalars, *_types(captures)])
    traced = tuple(i for i, x in enumerate(captures) if isinstance(x, jax.core.Tracer))
    return ScoreMod(jaxpr, digest, traced), tuple(map(jnp.asarray, captures))
