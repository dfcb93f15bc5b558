"""Finds the values of a modifier that depend on the query and the key only by their distance."""

from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import KEY, ROW, SCORE

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Each of these is about one instruction, so a few of them cost less than a load.
_CHEAP = {"add", "sub", "mul", "neg", "abs", "max", "min", "select_n", "convert_element_type"}
_CHEAP |= {"and", "or", "not", "copy", *_COMPARISONS}


def _factors(equation: JaxprEqn, given: list[Any]) -> Any:
    """The coefficients of the query and the key, if the result is linear in them in int32."""
    name = equation.primitive.name
    types = [*map(jaxprs.type_of, equation.invars + equation.outvars)]
    if any(x is None for x in given) or any(x.shape or x.dtype != np.int32 for x in types):
        return None
    if name in ("add", "sub"):
        return given[0] + given[1] * (1 if name == "add" else -1)
    if name in ("neg", "copy", "convert_element_type"):
        return given[0] * (-1 if name == "neg" else 1)
    constants = [int(x.val) for x in equation.invars if isinstance(x, Literal)]
    return sum(given) * constants[0] if name == "mul" and constants else None


def worth_a_vector(jaxpr: Jaxpr) -> set[Var]:
    """The values that depend only on the distance, and take a look-up or a slow operation."""
    sources, query, key = jaxprs.sources(jaxpr), jaxpr.invars[ROW], jaxpr.invars[KEY]
    factors: dict[Any, Any] = {query: np.array([1, 0]), key: np.array([0, 1])}
    by_distance, costly = set[Var](), set[Var]()

    def moves(atom: Any) -> bool:
        return bool(sources(atom) & {SCORE, ROW, KEY})

    for equation in jaxpr.eqns:
        name, moving = equation.primitive.name, [*filter(moves, equation.invars)]
        if not moving:
            continue
        given = [factors.get(x) if moves(x) else np.zeros(2, int) for x in equation.invars]
        factors[equation.outvars[0]] = own = _factors(equation, given)
        is_difference = own is not None and own.sum() == 0
        is_order = name in _COMPARISONS and {*moving} == {query, key}
        if is_difference or is_order or by_distance.issuperset(moving):
            by_distance.update(equation.outvars)
            if name not in _CHEAP or costly.intersection(moving):
                costly.update(equation.outvars)
    return costly
