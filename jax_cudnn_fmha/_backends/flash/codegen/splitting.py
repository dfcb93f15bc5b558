"""Splits a modifier into terms and C++ for the rest, which has to run for each score."""

import math
from collections.abc import Container
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_cudnn_fmha._backends.flash.codegen import packing, scalars
from jax_cudnn_fmha._backends.flash.codegen.terms import Term
from jax_cudnn_fmha._backends.flash.codegen.values import Value, View, Writer, is_small, is_view
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import KEY, ROW, SCORE


class Split:
    """A modifier's terms, and code that reads only those and `Position at`, not the call's sizes.

    The values in `by_distance` become terms too. `indices` names a struct with each side's index.
    """

    def __init__(self, jaxpr: Jaxpr, by_distance: Container[Var] = (), indices: str = "at") -> None:
        self.jaxpr, self.writer = jaxpr, Writer()
        self._indices = indices
        self.sources, self._by_distance = jaxprs.sources(jaxpr), by_distance
        self.equations = jaxprs.needed_for(jaxpr, jaxpr.outvars, self._is_for_each_score)
        self.terms: list[Term] = []
        # For each value that is computed ahead, its place among a token's entries in its term.
        self.first_entries: dict[Var, int] = {}
        self.values: dict[Var, Value] = {
            jaxpr.invars[ROW]: np.array("at.query", object),
            jaxpr.invars[KEY]: np.array("at.key", object),
        }
        for group in packing.groups(self._computed_ahead(), self.sources):
            self._add_term(group)

    def _is_for_each_score(self, equation: JaxprEqn) -> bool:
        result = equation.outvars[0]
        reads = self.sources(result)
        if SCORE in reads or ({ROW, KEY} <= reads and result not in self._by_distance):
            return True
        if is_small(result):
            # The compiler folds constants, and then divides by them quickly.
            return not reads and equation.primitive.name in scalars.PRIMITIVES
        # As a term, a large value that varies by token would take too much memory.
        return bool({ROW, KEY} & reads) or is_view(equation)

    def _computed_ahead(self) -> list[Var]:
        """The values that XLA computes ahead, in the order in which the code first reads them."""
        own = {var for equation in self.equations for var in equation.outvars}
        own.update(self.jaxpr.invars[place] for place in (SCORE, ROW, KEY))
        read = [*(x for equation in self.equations for x in equation.invars), *self.jaxpr.outvars]
        return [*dict.fromkeys(x for x in read if isinstance(x, Var) and x not in own)]

    def _add_term(self, group: list[Var]) -> None:
        term, first = packing.term_of(self.jaxpr, group, self.sources), 0
        token = f"{self._indices}.{term.side} * {term.entries}" if term.side else "0"
        for var in group:
            aval, offset = jaxprs.type_of(var), f"{token} + {first}" if first else token
            strides = tuple(math.prod(aval.shape[axis + 1 :]) for axis in range(aval.ndim))
            type_name = scalars.type_name(aval.dtype)
            self.values[var] = View(len(self.terms), type_name, offset, aval.shape, strides)
            self.first_entries[var] = first
            first += aval.size
        self.terms.append(term)

    def read(self, atom: Any) -> Value:
        if isinstance(atom, Literal):
            return self.writer.constant(atom.val, jaxprs.type_of(atom).dtype)
        return self.values[atom]

    def write(self, equation: JaxprEqn) -> None:
        results = self.writer.apply(equation, [*map(self.read, equation.invars)])
        self.values.update(zip(equation.outvars, results, strict=True))

    def result(self) -> str:
        (atom,) = self.jaxpr.outvars
        return self.writer.entries(self.read(atom), jaxprs.type_of(atom).dtype).item()
