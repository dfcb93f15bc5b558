"""The terms that a `score_mod` adds last, which can be computed ahead into a bias."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.modifiers.derivatives import guarded_all
from jax_cudnn_fmha._core.modifiers.grid import over_grid, varying_axes
from jax_cudnn_fmha._core.problem import KEY, SCORE, Config, Operands
from jax_cudnn_fmha._core.visibility import indices


def added_terms(config: Config) -> tuple[Any, list[tuple[int, Any]]]:
    """Splits a score_mod's result into a rest, and signed terms that read the key but no score."""
    assert config.score_mod is not None
    jaxpr, terms = config.score_mod.jaxpr, list[tuple[int, Any]]()
    sources, rest = jaxprs.sources(jaxpr), jaxpr.outvars[0]
    for equation in reversed(jaxpr.eqns):
        if equation.outvars[0] is not rest or equation.primitive.name not in ("add", "sub"):
            continue
        sign, (kept, term) = 1 if equation.primitive.name == "add" else -1, equation.invars
        if sign > 0 and SCORE in sources(term):
            kept, term = term, kept
        if SCORE in sources(term) or KEY not in sources(term):
            break
        rest, terms = kept, [*terms, (sign, term)]
    return rest, terms


def their_sum(config: Config) -> tuple[Callable[..., Array], frozenset[int]]:
    """The sum of the added terms as a function of the modifier's inputs, and the inputs read."""
    assert config.score_mod is not None
    jaxpr, terms = config.score_mod.jaxpr, added_terms(config)[1]
    values, sources = guarded_all(jaxpr, [x for _, x in terms]), jaxprs.sources(jaxpr)

    def total(*arguments: Array) -> Any:
        return sum(sign * x for (sign, _), x in zip(terms, values(*arguments), strict=True))

    return total, frozenset[int]().union(*(sources(x) for _, x in terms))


def dense_size(reads: frozenset[int], operands: Operands) -> int:
    assert operands.score_mod
    b, t, s, n, *_ = operands.sizes
    sizes = zip((b, n, t, s), varying_axes(reads, operands.score_mod), strict=True)
    return math.prod(size for size, moves in sizes if moves)


def dense(function: Callable[..., Array], reads: frozenset[int], operands: Operands) -> Array:
    assert operands.score_mod
    inputs, rows, keys = operands.score_mod, indices(operands.sizes.t), indices(operands.sizes.s)
    return over_grid(function, inputs, None, rows, keys, varying_axes(reads, inputs))
