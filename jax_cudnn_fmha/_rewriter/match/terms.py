"""Reads one node beside the softmax as a factor, a bias or a fill."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, Layout
from jax_cudnn_fmha._rewriter.ir.expressions import (
    Condition,
    Expression,
    Operation,
    operand,
    varies,
)
from jax_cudnn_fmha._rewriter.ir.operations import CAST
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.chains import Link

# A fill this low counts as a mask: beside ordinary scores, its probability is 0. This is -1e4 as
# bfloat16 rounds it.
HIDING = -9984.0
# The most additions that are searched for the terms of a bias.
_DEEPEST = 4


class Factor(NamedTuple):
    expr: Expression
    divides: bool

    def number(self, reader: Reader) -> float | None:
        """The number that the factor multiplies by, if it is a constant scalar."""
        if (value := reader.scalar(self.expr)) is None or not self.divides:
            return value
        return 1 / value if value else math.inf

    def varies_only_along(self, group: Group | None) -> bool:
        return group is not None and {*self.expr.axes} <= {*axes.finest(group)}


class Bias(NamedTuple):
    expr: Expression
    factor: float

    def times(self, factor: float) -> "Bias":
        return Bias(self.expr, self.factor * factor)


class Fill(NamedTuple):
    """A model's mask: where a condition fails, `value` replaces the score or is added to it."""

    conditions: list[Condition]
    value: float
    # Whether the value is the lowest number of the scores' dtype, which no score reaches.
    is_lowest: bool
    # Set if the fill is added: the same term as a bias.
    bias: Bias | None = None
    # The part of the value that comes from later multiplications.
    factor: float = 1.0

    def times(self, factor: float) -> "Fill":
        bias = self.bias and self.bias.times(factor)
        return self._replace(value=self.value * factor, bias=bias, factor=self.factor * factor)


Term = Bias | Fill


def is_lowest(value: float, dtype: Any) -> bool:
    return value <= float(jnp.finfo(dtype).min)


def other_operand(reader: Reader, link: Link, layout: Layout) -> Expression:
    return reader.expression(operand(link.node, 1 - link.position, layout))


def is_neutral(link: Link) -> bool:
    node, dtype = link.node, link.node.outputs[0].aval.dtype
    is_cast = node.name == CAST and is_float(dtype) and dtype.itemsize >= 2
    return is_cast or node.name == "name" or axes.only_moves(node)


def multiplier(reader: Reader, link: Link, layout: Layout) -> Factor | None:
    if link.node.name == "mul" or (link.node.name == "div" and link.position == 0):
        return Factor(other_operand(reader, link, layout), link.node.name == "div")
    return None


def selection(reader: Reader, link: Link, layout: Layout) -> Fill | None:
    """The link as a fill, if it is a `where` between the scores and a constant scalar."""
    node = link.node
    if node.name != "select_n" or len(node.inputs) != 3 or node.inputs[0].aval.dtype != np.bool_:
        return None
    condition, other = (reader.expression(operand(node, i, layout)) for i in (0, 3 - link.position))
    if (value := reader.scalar(other)) is None:
        return None
    conditions = reader.conditions(condition, keeps=link.position == 2)
    return Fill(conditions, value, is_lowest(value, other.dtype))


def _as_term(reader: Reader, bias: Bias) -> Term:
    """The bias as a fill, if one boolean decides whether it is 0 or hides the score."""
    if decided := reader.two_values(bias.expr):
        condition, *values = decided
        low, high = sorted(value * bias.factor for value in values)
        if high == 0 and low <= HIDING:
            conditions = reader.conditions(condition, keeps=values[1] == 0)
            return Fill(conditions, low, is_lowest(low, bias.expr.dtype), bias)
    return bias


def _halves(bias: Bias) -> list[Bias]:
    """The two sides of a sum, each with any casts of the sum, or nothing."""
    expr, casts = bias.expr, []
    while isinstance(expr, Operation) and expr.name == CAST and is_float(expr.dtype):
        casts.append(expr.operator)
        (expr,) = expr.arguments
    if not (isinstance(expr, Operation) and expr.name in ("add", "sub") and is_float(expr.dtype)):
        return []
    left, right = expr.arguments
    for cast in reversed(casts):
        left, right = Operation(cast, left), Operation(cast, right)
    return [Bias(left, bias.factor), Bias(right, bias.factor * (1 if expr.name == "add" else -1))]


def added(reader: Reader, bias: Bias, sequences: Layout, depth: int = _DEEPEST) -> list[Term]:
    """The terms of an added array. `sequences` has the axes of the queries and of the keys.

    A sum is split if that shows a fill, or if a T x S term is smaller than the sum.
    """
    if reader.scalar(bias.expr) == 0:
        return []
    whole = _as_term(reader, bias)
    halves = _halves(bias) if depth and isinstance(whole, Bias) else []
    found = [x for half in halves for x in added(reader, half, sequences, depth - 1)]
    sizes = [axes.size_of(x.expr.axes) for x in halves if varies(x.expr, *sequences)]
    is_smaller = sizes and max(sizes) < axes.size_of(bias.expr.axes)
    return found if is_smaller or any(isinstance(x, Fill) for x in found) else [whole]
