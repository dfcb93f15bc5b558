"""Masks, biases and factors as DAGs of elementwise operations, down to their broadcast inputs.

A mask is often blown up to the shape of the scores before it is combined with others. As an
expression it can be computed at its own size instead, or for one score, or for a few rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value, sources_first
from jax_cudnn_fmha._rewriter.ir.operations import CAST, Operator

Result = TypeVar("Result")
# Gives the array that a value of the graph has while the rewritten function is traced.
Read = Callable[[Value], Any]
_BOOL = np.dtype(bool)


class View(NamedTuple):
    """A leaf of an expression: a value of the graph, and the axes of its dimensions."""

    value: Value
    layout: Layout

    @property
    def dtype(self) -> Any:
        return self.value.aval.dtype

    @property
    def axes(self) -> Group:
        """The axes along which the value may vary."""
        return axes.all_axes(self.layout)

    @property
    def is_constant(self) -> bool:
        """Whether the value can be computed at trace time."""
        return self.value.is_computable


class Operation:
    """An inner node of an expression. Arguments may be shared, so walk with `parts` or `fold`."""

    def __init__(self, operator: Operator, *arguments: "Expression") -> None:
        self.operator, self.arguments = operator, arguments
        self.name, self.dtype = operator.name, operator.dtype
        self.is_constant: bool = all(x.is_constant for x in arguments)
        self._axes: Group = (*{axis: None for x in arguments for axis in x.axes},)

    @property
    def axes(self) -> Group:
        return axes.finest(self._axes)


Expression = View | Operation


def _never(_: Any) -> bool:
    return False


def unmoved(
    view: View, passes: Callable[[Node], bool] = _never, stops: Callable[[Value], bool] = _never
) -> View:
    """The view's source before any transposes, reshapes, broadcasts and unary nodes that pass."""
    while (node := view.value.producer) is not None and not stops(view.value):
        if passes(node):
            view = View(node.inputs[0], view.layout)
        elif node.name == "broadcast_in_dim" or axes.only_moves(node):
            try:
                view = View(node.inputs[0], axes.before(node, view.layout))
            except NearMiss:
                break
        else:
            break
    return view


def operand(node: Node, position: int, layout: Layout) -> View:
    """An input of an elementwise node, given the layout of the node's result."""
    value = node.inputs[position]
    return View(value, axes.of_operand(value.shape, layout))


def parts(expr: Expression, is_leaf: Callable[[Expression], bool] = _never) -> list[Expression]:
    """The subexpressions, each once and after its arguments."""
    return sources_first(expr, lambda x: () if isinstance(x, View) or is_leaf(x) else x.arguments)


def views(expr: Expression) -> list[View]:
    return [x for x in parts(expr) if isinstance(x, View)]


def fold(
    expr: Expression,
    of_leaf: Callable[[Any], Result],
    of_operation: Callable[[Operation, list[Result]], Result] = lambda x, ys: x.operator(ys),  # type: ignore[assignment,return-value]
    is_leaf: Callable[[Expression], bool] = _never,
) -> Result:
    """Reduces an expression from its leaves up. By default, each operation is applied."""
    results: dict[Expression, Result] = {}
    for part in parts(expr, is_leaf):
        if isinstance(part, View) or is_leaf(part):
            results[part] = of_leaf(part)
        else:
            results[part] = of_operation(part, [results[x] for x in part.arguments])
    return results[expr]


def applied(expr: Expression, arrays: Sequence[Any]) -> Any:
    """The expression's result, given an array for each of its `views`."""
    return fold(expr, dict(zip(views(expr), arrays, strict=True)).__getitem__)


def computed(expr: Expression, read: Read, wanted: Layout) -> Any:
    """The expression's array in the wanted layout, with size 1 wherever it does not vary."""
    return fold(
        expr, lambda x: axes.arranged(jnp.asarray(read(x.value), x.dtype), x.layout, wanted)
    )


def varies(expr: Expression, *groups: Group) -> bool:
    """Whether the expression may vary along every one of the groups."""
    own = {*expr.axes}
    return all(not own.isdisjoint(axes.finest(group)) for group in groups)


class Condition(NamedTuple):
    """An expression, and the truth value of it that keeps a score."""

    expr: Expression
    keeps: bool = True


def all_of(conditions: Sequence[Condition]) -> Expression | None:
    """The AND of the conditions, true where a score is kept. None if there are no conditions."""
    result = None
    for expr, keeps in conditions:
        expr = expr if expr.dtype == _BOOL else Operation(Operator(CAST, _BOOL), expr)
        expr = expr if keeps else Operation(Operator("not", _BOOL), expr)
        result = expr if result is None else Operation(Operator("and", _BOOL), result, expr)
    return result
