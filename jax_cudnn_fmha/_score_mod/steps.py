"""Writes pointwise steps in the narrow form that cuDNN compiles, and JAX's operations in them.

cuDNN refuses a step whose first argument is a constant or an input, or even crashes on it. Booleans
are the floats 0 and 1, which also keeps cuDNN from taking a comparison for one of its own masks.
On integers it only adds, subtracts, multiplies and compares exactly. The rest goes through float32,
so it is built from those four here.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax_cudnn_fmha._problem import Step

FLOAT, INT = "float32", "int32"


class Term(NamedTuple):
    """The result of a step, or a constant."""

    dtype: str
    name: str = ""
    constant: float | None = None


class Writer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._known: dict[Any, Term] = {}
        self._magnitudes: dict[Term, Term] = {}

    def _append(self, op: str, args: tuple[str, ...], dtype: str, **more: Any) -> Term:
        self.steps.append(Step(op, args, f"t{len(self.steps)}", dtype, **more))
        return Term(dtype, self.steps[-1].result)

    def _name(self, term: Term) -> str:
        if term.constant is None:
            return term.name
        return self._append("constant", (), term.dtype, value=term.constant).name

    def step(self, op: str, *terms: Term, dtype: str | None = None) -> Term:
        """Computes in the first argument's dtype."""
        if (key := (op, terms, dtype)) not in self._known:
            first = self.computed(terms[0])
            names = first.name, *map(self._name, terms[1:])
            self._known[key] = self._append(op, names, dtype or first.dtype, compute=first.dtype)
        return self._known[key]

    def end(self, term: Term) -> str:
        """Ends a program with a step that no other reads, or cuDNN refuses it beside lengths."""
        return self._append("identity", (self.computed(term).name,), FLOAT).name

    def index(self, op: str) -> Term:
        if op not in self._known:
            self._known[op] = self._append(op, ("score",), INT)
        return self._known[op]

    def _zero(self, dtype: str) -> Term:
        row = self.index("row")
        return self.cast(self.step("sub", row, row), dtype)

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
        elif term in self._magnitudes:
            return self.step("abs", self.cast(self._magnitudes[term], FLOAT))
        return self.step("identity", term, dtype=dtype)

    def compare(self, op: str, left: Term, right: Term, dtype: str = FLOAT) -> Term:
        return self.step(op, left, right, dtype=dtype)

    def select(self, condition: Term, if_true: Term, if_false: Term) -> Term:
        if if_true.dtype == INT:
            flag = self.compare("gt", condition, like(condition, 0.5), INT)
            change = self.step("mul", flag, self.step("sub", if_true, if_false))
            return self.step("add", change, if_false)
        holds = self.step("gt", condition, like(condition, 0.5), dtype="bool")
        return self.step("select", if_true, if_false, holds)

    def magnitude(self, x: Term) -> Term:
        if x.dtype == FLOAT:
            return self.step("abs", x)
        result = self.step("mul", _sign(self, x), x)
        # A distance usually becomes a float next, and there it takes one step.
        self._magnitudes[result] = x
        return result


def needed(steps: Sequence[Step], results: Iterable[str]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if step.result in wanted:
            kept.append(step)
            wanted.update(step.args)
    return kept[::-1]


def like(term: Term, value: float) -> Term:
    return Term(term.dtype, constant=value)


def _commuting(op: str, w: Writer, left: Term, right: Term) -> Term:
    return w.step(op, *((right, left) if left.constant is not None else (left, right)))


def _extreme(op: str, w: Writer, left: Term, right: Term) -> Term:
    if left.dtype == FLOAT:
        return _commuting(op, w, left, right)
    return w.select(w.compare("gt" if op == "max" else "lt", left, right), left, right)


def _quotient(w: Writer, left: Term, right: Term) -> Term:
    """Towards zero. cuDNN's own is approximate, so it is refined once and then corrected by 1."""
    is_positive = right.constant is not None and right.constant > 0
    top, bottom = w.magnitude(left), right if is_positive else w.magnitude(right)

    def rest(quotient: Term) -> Term:
        return w.step("sub", top, w.step("mul", quotient, bottom))

    quotient = w.step("div", top, bottom)
    quotient = w.step("add", quotient, w.step("div", rest(quotient), bottom))
    too_small = w.compare("ge", rest(quotient), bottom, INT)
    too_large = w.compare("lt", rest(quotient), like(top, 0), INT)
    quotient = w.step("add", quotient, w.step("sub", too_small, too_large))
    signed = w.step("mul", quotient, _sign(w, left))
    return signed if is_positive else w.step("mul", signed, _sign(w, right))


def _divide(w: Writer, left: Term, right: Term) -> Term:
    if left.dtype == INT:
        return _quotient(w, left, right)
    if right.constant and 1e-30 < abs(right.constant) < 1e30:
        return _commuting("mul", w, left, like(right, 1 / right.constant))
    return w.step("div", left, right)


def _remainder(w: Writer, left: Term, right: Term) -> Term:
    if left.dtype == FLOAT:
        return w.step("rem", left, right)
    return w.step("sub", left, w.step("mul", _quotient(w, left, right), right))


def _integer_power(w: Writer, base: Term, *, y: int) -> Term:
    if y < 0:
        return w.step("div", like(base, 1), _integer_power(w, base, y=-y))
    if y < 2:
        return base if y else like(base, 1)
    half = _integer_power(w, base, y=y // 2)
    return w.step("mul", w.step("mul", half, half), base) if y % 2 else w.step("mul", half, half)


def _power(w: Writer, base: Term, exponent: Term) -> Term:
    if exponent.constant is not None and float(exponent.constant).is_integer():
        return _integer_power(w, base, y=int(exponent.constant))
    return w.step("pow", base, w.cast(exponent, FLOAT))


def _sign(w: Writer, x: Term) -> Term:
    return w.step("sub", *(w.compare(op, x, like(x, 0), x.dtype) for op in ("gt", "lt")))


def _direct(op: str) -> Callable[..., Term]:
    return lambda w, *terms, **_: w.step(op, *terms)


def _comparison(op: str) -> Callable[..., Term]:
    return lambda w, left, right: w.compare(op, left, right)


_AS_THEY_ARE = "neg floor ceil exp log sqrt rsqrt tanh logistic sub"

# By the name of JAX's primitive. Each takes the writer, the arguments and the parameters.
RULES: dict[str, Callable[..., Term]] = {
    **{op: _direct(op) for op in _AS_THEY_ARE.split()},
    **{op: _comparison(op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{op: functools.partial(_extreme, op) for op in ("min", "max")},
    **dict.fromkeys(("add", "add_any"), functools.partial(_commuting, "add")),
    **dict.fromkeys(("copy", "stop_gradient"), lambda _, x: x),
    "abs": Writer.magnitude,
    "rem": _remainder,
    "mul": lambda w, left, right, **_: _commuting("mul", w, left, right),
    "div": _divide,
    "square": functools.partial(_integer_power, y=2),
    "one_minus_square": lambda w, x: w.step("sub", like(x, 1), w.step("mul", x, x)),
    "integer_pow": _integer_power,
    "pow": _power,
    "sign": _sign,
    "exp2": lambda w, x, **_: w.step("exp", w.step("mul", x, like(x, math.log(2)))),
    "expm1": lambda w, x, **_: w.step("sub", w.step("exp", x), like(x, 1)),
    "log1p": lambda w, x, **_: w.step("log", w.step("add", x, like(x, 1))),
    "clamp": lambda w, low, x, high: _extreme("min", w, _extreme("max", w, x, low), high),
    "is_finite": lambda w, x: w.compare("lt", w.step("abs", x), like(x, math.inf)),
}

# On integers these are bitwise, which cuDNN lacks.
BOOLEAN_RULES: dict[str, Callable[..., Term]] = {
    "and": functools.partial(_commuting, "min"),
    "or": functools.partial(_commuting, "max"),
    "xor": _comparison("ne"),
    "not": lambda w, x: w.compare("eq", x, like(x, 0)),
    "select_n": lambda w, condition, if_false, if_true: w.select(condition, if_true, if_false),
}
