"""Writes pointwise steps in the narrow form that cuDNN compiles.

cuDNN refuses a step whose first argument is a constant or an input, or even crashes on it. Booleans
are the floats 0 and 1, which also keeps cuDNN from taking a comparison for one of its own masks.
On integers it only adds, subtracts, multiplies and compares exactly. The rest goes through float32,
so each integer carries its range, which says whether that is harmless.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax_cudnn_fmha._backends.cudnn.problem import Step
from jax_cudnn_fmha._core.liveness import needed_parts

FLOAT, INT = "float32", "int32"
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"

Range = tuple[float, float]
_ANY = -(2**31), 2**31


class Term(NamedTuple):
    """The result of a step, an input or a constant."""

    dtype: str
    name: str = ""
    constant: float | None = None
    # The range of an integer. A rule may know a narrower one than the step's arguments give.
    limits: Range = _ANY

    @property
    def range(self) -> Range:
        return self.limits if self.constant is None else (self.constant, self.constant)

    @property
    def fits_float(self) -> bool:
        """Whether float32 holds the value exactly, with room for a half and a product's error."""
        return self.dtype != INT or max(map(abs, self.range)) < 2**21


def like(term: Term, value: float) -> Term:
    return Term(term.dtype, constant=value)


def _range(op: str, terms: Sequence[Term]) -> Range:
    (a, b), (c, d) = terms[0].range, terms[1 % len(terms)].range
    corners = {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "neg": (-a, -b),
        "mul": (a * c, a * d, b * c, b * d),
        "min": (min(a, c), min(b, d)),
        "max": (max(a, c), max(b, d)),
        "abs": (0, abs(a), abs(b)),
        "select": (a, b, c, d),
        **dict.fromkeys(COMPARISONS, (0, 1)),
    }.get(op, _ANY)
    return (min(corners), max(corners)) if max(map(abs, corners)) < 2**31 else _ANY


class Writer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._known: dict[Any, Term] = {}

    def _append(self, op: str, args: tuple[str, ...], dtype: str, **more: Any) -> Term:
        self.steps.append(Step(op, args, f"t{len(self.steps)}", dtype, **more))
        return Term(dtype, self.steps[-1].result)

    def _name(self, term: Term) -> str:
        if term.constant is None:
            return term.name
        if (key := (term.dtype, term.constant, math.copysign(1, term.constant))) not in self._known:
            self._known[key] = self._append("constant", (), term.dtype, value=term.constant)
        return self._known[key].name

    def step(self, op: str, *terms: Term, dtype: str | None = None) -> Term:
        """Appends a step, or reuses an equal one. It computes in the first argument's dtype."""
        if (key := (op, terms, dtype)) not in self._known:
            first = self.computed(terms[0])
            names = first.name, *map(self._name, terms[1:])
            result = self._append(op, names, dtype or first.dtype, compute=first.dtype)
            is_int = result.dtype == INT
            self._known[key] = result._replace(limits=_range(op, terms)) if is_int else result
        return self._known[key]

    def end(self, term: Term) -> str:
        """Ends a program with a step that no other reads, or cuDNN refuses it beside lengths."""
        return self._append("identity", (self.computed(term).name,), FLOAT).name

    def index(self, op: str, size: int = 2**31) -> Term:
        if op not in self._known:
            self._known[op] = self._append(op, ("score",), INT)
        return self._known[op]._replace(limits=(0, size))

    def _zero(self, dtype: str) -> Term:
        zero = self.step("sub", self.index("row"), self.index("row"))._replace(limits=(0, 0))
        return self.cast(zero, dtype)

    def load(self, name: str, dtype: str) -> Term:
        return self.step("add", self._zero(dtype), Term(dtype, name))

    def computed(self, term: Term) -> Term:
        return term if term.constant is None else self.step("add", self._zero(term.dtype), term)

    def cast(self, term: Term, dtype: str) -> Term:
        if term.dtype == dtype:
            return term
        if dtype == INT:
            # JAX rounds towards zero, and cuDNN to the nearest.
            below, above = self.step("floor", term), self.step("ceil", term)
            term = self.select(self.compare("lt", term, like(term, 0)), above, below)
        return self.step("identity", term, dtype=dtype)

    def compare(self, op: str, left: Term, right: Term, dtype: str = FLOAT) -> Term:
        # `%` and `//` ask whether a remainder is negative, which for an index it is not.
        if op == "lt" and left.dtype == INT and left.range[0] >= right.range[1]:
            return Term(dtype, constant=0)
        if op == "ne" and left.constant is not None and right.constant is not None:
            return Term(dtype, constant=int(left.constant != right.constant))
        return self.step(op, left, right, dtype=dtype)

    def select(self, condition: Term, if_true: Term, if_false: Term) -> Term:
        if condition.constant is not None:
            return if_true if condition.constant else if_false
        if if_true.fits_float and if_false.fits_float:
            holds = self.step("gt", condition, like(condition, 0.5), dtype="bool")
            return self.step("select", if_true, if_false, holds)
        flag = self.compare("gt", condition, like(condition, 0.5), INT)
        change = self.step("mul", flag, self.step("sub", if_true, if_false))
        return self.step("add", change, if_false)


def needed(steps: Sequence[Step], results: Iterable[str]) -> list[Step]:
    return needed_parts(steps, results, lambda step: step.args, lambda step: [step.result])
