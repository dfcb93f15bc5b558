"""Splits a modifier into terms and C++ for the rest, which has to run for each score."""

import math
from collections.abc import Container
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_cudnn_fmha._backends.flash.generator import scalars
from jax_cudnn_fmha._backends.flash.generator.scalars import NotCompiled
from jax_cudnn_fmha._backends.flash.generator.terms import Side, Term
from jax_cudnn_fmha._backends.flash.generator.values import Value, View, Writer, is_small, is_view
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.modifiers.derivatives import guarded
from jax_cudnn_fmha._core.problem import KEY, ROW, SCORE


class Split:
    """Its code reads `Position at` and `const Term* terms`, and no size of the call.

    The values in `by_distance` become terms too. `indices` names a struct with each side's index.
    """

    def __init__(self, jaxpr: Jaxpr, by_distance: Container[Var] = (), indices: str = "at") -> None:
        self.jaxpr, self.writer = jaxpr, Writer()
        self._indices = indices
        self._sources, self._by_distance = jaxprs.sources(jaxpr), by_distance
        self.equations = jaxprs.needed_for(jaxpr, jaxpr.outvars, self._is_for_each_score)
        self.terms: dict[Var, Term] = {}
        self.values: dict[Var, Value] = {
            jaxpr.invars[ROW]: np.array("at.query", object),
            jaxpr.invars[KEY]: np.array("at.key", object),
        }

    def _is_for_each_score(self, equation: JaxprEqn) -> bool:
        result = equation.outvars[0]
        reads = self._sources(result)
        if SCORE in reads or ({ROW, KEY} <= reads and result not in self._by_distance):
            return True
        if is_small(result):
            # The compiler folds constants, and then divides by them quickly.
            return not reads and equation.primitive.name in scalars.PRIMITIVES
        # For each token, it would be a large array.
        return bool({ROW, KEY} & reads) or is_view(equation)

    def _side_of(self, var: Var) -> Side:
        by_row, by_key = (place in self._sources(var) for place in (ROW, KEY))
        return "distance" if by_row and by_key else "query" if by_row else "key" if by_key else None

    def _add_term(self, var: Var) -> View:
        aval, side, number = jaxprs.type_of(var), self._side_of(var), len(self.terms)
        if not 0 < aval.size < 2**31:
            raise NotCompiled(f"an array of {aval.size} entries")
        self.terms[var] = Term(guarded(self.jaxpr, var), self._sources(var), side, aval.size)
        offset = f"{self._indices}.{side} * {aval.size}" if side else "0"
        strides = tuple(math.prod(aval.shape[axis + 1 :]) for axis in range(aval.ndim))
        return View(number, scalars.type_name(aval.dtype), offset, aval.shape, strides)

    def read(self, atom: Any) -> Value:
        if isinstance(atom, Literal):
            return self.writer.constant(atom.val, jaxprs.type_of(atom).dtype)
        if atom not in self.values:
            self.values[atom] = self._add_term(atom)
        return self.values[atom]

    def write(self, equation: JaxprEqn) -> None:
        results = self.writer.apply(equation, [*map(self.read, equation.invars)])
        self.values.update(zip(equation.outvars, results, strict=True))

    def result(self) -> str:
        (atom,) = self.jaxpr.outvars
        return self.writer.entries(self.read(atom), jaxprs.type_of(atom).dtype).item()
