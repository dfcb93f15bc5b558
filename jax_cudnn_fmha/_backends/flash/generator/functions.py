"""Splits a modifier into terms, which XLA computes ahead, and C++ for the rest.

Only what depends on both the query and the key has to run for each score. All else is a term: an
array that is linear in the length, made with any operation at all, which the code loads from.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_cudnn_fmha._backends.flash.generator import scalars
from jax_cudnn_fmha._backends.flash.generator.scalars import NotCompiled
from jax_cudnn_fmha._backends.flash.generator.values import Value, View, Writer, is_small, is_view
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.cells import CELL, Pair
from jax_cudnn_fmha._core.modifiers.grid import over_grid, varying_axes
from jax_cudnn_fmha._core.problem import KEY, ROW, MaskSource, Modifier
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._runtime.launches import Pointer

_SCALARS = {ROW: "at.query", KEY: "at.key"}


class Term(NamedTuple):
    # Of all the modifier's inputs.
    function: Callable[..., Array]
    reads: frozenset[int]


class Function(NamedTuple):
    """Its code reads `Position at` and `const Term* terms`, and ends in a return."""

    body: str
    terms: tuple[Term, ...]
    # An expression: whether the query `int other` is sure to give the same as `at.query`.
    same_query: str


def _in_the_kernel(jaxpr: Jaxpr) -> list[JaxprEqn]:
    sources = jaxprs.sources(jaxpr)

    def belongs(equation: JaxprEqn) -> bool:
        result = equation.outvars[0]
        reads = sources(result)
        if {ROW, KEY} <= reads:
            return True
        if is_small(result):
            # The compiler folds constants, and then divides by them quickly.
            return not reads and equation.primitive.name in scalars.PRIMITIVES
        if {ROW, KEY} & reads:
            # For each token, it would be a large array.
            return True
        return is_view(equation)

    return jaxprs.needed_for(jaxpr, jaxpr.outvars, belongs)


def _view_of(var: Var, number: int, reads: frozenset[int]) -> View:
    """A term lies in memory as [B, N, tokens, *shape]."""
    aval = jaxprs.type_of(var)
    if not 0 < aval.size < 2**31:
        raise NotCompiled(f"an array of {aval.size} entries")
    tokens = [f"{_SCALARS[side]} * {aval.size}" for side in (ROW, KEY) if side in reads]
    strides = tuple(math.prod(aval.shape[axis + 1 :]) for axis in range(aval.ndim))
    pointer = f"terms[{number}].of<{scalars.type_name(aval.dtype)}>(at)"
    return View(pointer, "".join(tokens) or "0", aval.shape, strides)


@functools.lru_cache(256)
def generate(modifier: Modifier) -> Function:
    """Raises NotCompiled. The code depends on no size of the call and no array's values."""
    jaxpr, sources = modifier.jaxpr, jaxprs.sources(modifier.jaxpr)
    writer, terms = Writer(sources), list[Term]()
    values: dict[Var, Value] = {
        jaxpr.invars[place]: np.array(name, object) for place, name in _SCALARS.items()
    }

    same_query = ["true"]

    def read(atom: Any) -> Value:
        if atom is jaxpr.invars[ROW]:
            same_query.append("false")
        if isinstance(atom, Literal):
            dtype = jaxprs.type_of(atom).dtype
            return np.array(writer.define(dtype, scalars.literal(atom.val, dtype)), object)
        if atom not in values:
            values[atom] = view = _view_of(atom, len(terms), sources(atom))
            if ROW in sources(atom):
                same_query.append(f"same_bits<{atom.aval.size}>({view.pointer}, at.query, other)")
            terms.append(Term(jaxprs.function_for(jaxpr, atom), sources(atom)))
        return values[atom]

    for equation in _in_the_kernel(jaxpr):
        results = writer.apply(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    result = writer.entries(read(jaxpr.outvars[0]), jaxpr.outvars[0].aval.dtype).item()
    body = "\n".join([*writer.lines, f"return {result};"])
    return Function(body, tuple(terms), " & ".join(dict.fromkeys(same_query)))


def obstacle(modifier: Modifier) -> str | None:
    """What keeps it from being compiled."""
    try:
        generate(modifier)
    except NotCompiled as cause:
        return str(cause)
    return None


def term_arrays(function: Function, source: MaskSource, size: Pair) -> dict[str, Array]:
    """[B or 1, N or 1, entries]. The last token is repeated to fill its cell."""
    rows, keys = (jnp.minimum(indices(aligned(x, CELL)), x - 1) for x in size)

    def computed(term: Term) -> Array:
        array = over_grid(term.function, source, None, rows, keys, varying_axes(term.reads, source))
        return array.reshape(*array.shape[:2], -1).astype(scalars.held_as(array.dtype))

    return {f"terms[{i}]": computed(term) for i, term in enumerate(function.terms)}


def term_arguments(arrays: dict[str, Array]) -> dict[str, Any]:
    """For an array of Term, which C++ does not allow to be empty."""

    def members(data: Pointer | None, b: int, n: int, entries: int) -> dict[str, Any]:
        return {
            "data": data,
            "batch_stride": n * entries * (b > 1),
            "head_stride": entries * (n > 1),
        }

    given = {name: members(Pointer(name), *x.shape) for name, x in arrays.items()}
    return given or {"terms[0]": members(None, 0, 0, 0)}
