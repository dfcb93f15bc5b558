"""What is added to the scores or multiplied with them, taken apart down to its broadcasts.

A mask is often blown up to the shape of the scores before it is combined with others. As an
expression it can be computed at its own size instead, and its meaning can be asked for.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_fmha._core.jaxprs import bind_without_mesh
from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.axes import Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.constants import Constants
from jax_cudnn_fmha._rewriter.graph import Node, Value

# Unlike the bare primitives, these take operands that vary along different axes of a shard_map.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "neg", "max", "min")},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "select_n": lax.select_n,
}
ELEMENTWISE = {*_FUNCTIONS, "convert_element_type"}
_DEEPEST = 12
# Of a constant that is computed at trace time.
_MOST_ELEMENTS = 2**28


class View(NamedTuple):
    """A value, and what its dimensions are."""

    value: Value
    layout: Layout


class Operation(NamedTuple):
    node: Node
    arguments: tuple["Expression", ...]


Expression = View | Operation


def unmoved(view: View, passes: Callable[[Node], bool] = lambda _: False, until: str = "") -> View:
    """Goes back through transposes, reshapes, broadcasts, and the unary nodes that pass."""
    while (node := view.value.producer) is not None and node.name != until:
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


def expression(view: View, depth: int = _DEEPEST) -> Expression:
    view = unmoved(view)
    node = view.value.producer
    if node is None or node.name not in ELEMENTWISE or depth == 0:
        return view
    operands = (View(x, axes.of_operand(x.shape, view.layout)) for x in node.inputs)
    return Operation(node, tuple(expression(operand, depth - 1) for operand in operands))


def views(expr: Expression) -> Iterator[View]:
    if isinstance(expr, View):
        yield expr
    else:
        for argument in expr.arguments:
            yield from views(argument)


def axes_of(expr: Expression) -> Group:
    return tuple({axis: None for view in views(expr) for axis in axes.all_axes(view.layout)})


def dtype_of(expr: Expression) -> Any:
    return (expr.value if isinstance(expr, View) else expr.node.outputs[0]).aval.dtype


def is_constant(expr: Expression) -> bool:
    small = math.prod(axis.size for axis in axes_of(expr)) <= _MOST_ELEMENTS
    return small and all(view.value.is_constant for view in views(expr))


def computed(expr: Expression, read: Callable[[Value], Any], wanted: Layout) -> Any:
    """With one dimension for each wanted group, of size 1 where it does not vary."""
    if isinstance(expr, View):
        return axes.arranged(jnp.asarray(read(expr.value), dtype_of(expr)), expr.layout, wanted)
    arguments = [computed(argument, read, wanted) for argument in expr.arguments]
    if expr.node.name == "convert_element_type":
        return arguments[0].astype(dtype_of(expr))
    return _FUNCTIONS[expr.node.name](*jnp.broadcast_arrays(*arguments))


class Condition(NamedTuple):
    """A boolean expression, and the value of it that keeps a score."""

    expr: Expression
    keeps: bool = True


class Reader:
    """Asks what expressions mean."""

    def __init__(self) -> None:
        self.constants = Constants()

    def key(self, expr: Expression, wanted: Layout) -> Hashable:
        """Equal for expressions that have the same entries when arranged so."""
        if isinstance(expr, Operation):
            arguments = tuple(self.key(argument, wanted) for argument in expr.arguments)
            return self.constants.number((self.constants.of_operation(expr.node), arguments))
        places = {a: (i, j) for i, g in enumerate(wanted) for j, a in enumerate(axes.finest(g))}
        own = tuple((places[axis], axis.size) for axis in axes.all_axes(expr.layout))
        return self.constants.identity(expr.value), own

    def array(self, expr: Expression, wanted: Layout) -> np.ndarray:
        """Of a constant expression."""
        sizes = tuple(tuple(axis.size for axis in axes.finest(group)) for group in wanted)
        return self.constants.once(
            (self.key(expr, wanted), sizes),
            lambda: np.asarray(computed(expr, self.constants.array, wanted)),
        )

    def scalar(self, expr: Expression) -> float | None:
        return float(self.array(expr, ())) if is_constant(expr) and not axes_of(expr) else None

    def two_values(self, expr: Expression) -> tuple[Expression, float, float] | None:
        """A boolean below it that decides it alone, and its value if that is false and true."""
        if isinstance(expr, View):
            return None
        deciding: list[Expression] = []

        def value(part: Expression, flag: bool) -> Any:
            if is_constant(part) and not axes_of(part):
                return self.array(part, ())
            if part is not expr and dtype_of(part) == np.bool_:
                deciding.append(part)
                return np.bool_(flag)
            if isinstance(part, View):
                raise NearMiss
            arguments = [value(argument, flag) for argument in part.arguments]
            given = tuple((x.dtype, x.tobytes()) for x in arguments)
            key = self.constants.of_operation(part.node), given
            return self.constants.once(
                key, lambda: np.asarray(bind_without_mesh(part.node.equation, arguments)[0])
            )

        try:
            values = float(value(expr, False)), float(value(expr, True))
        except NearMiss:
            return None
        return (
            (deciding[0], *values) if deciding and all(x == deciding[0] for x in deciding) else None
        )

    def conditions(self, expr: Expression, keeps: bool = True) -> list[Condition]:
        """Splits a mask into those that it is the AND of."""
        if isinstance(expr, Operation) and expr.node.name == ("and" if keeps else "or"):
            return [part for x in expr.arguments for part in self.conditions(x, keeps)]
        if self.scalar(expr) == keeps:
            return []
        if (decided := self.two_values(expr)) and decided[1] != decided[2]:
            return self.conditions(decided[0], decided[2] == keeps)
        return [Condition(expr, keeps)]
