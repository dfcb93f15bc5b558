"""Proves that a row max cancels out of a function's results, so that it needs no derivative.

It follows how each value's tangent depends on that of the max, as long as that is simple:
`x - max` moves by -1 times it, and `exp(x - max)` by -1 times it, relative to its own value.
"""

import heapq
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Axis, Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value
from jax_cudnn_fmha._rewriter.ir.operations import is_float_cast
from jax_cudnn_fmha._rewriter.match.softmax import is_number


class _Change(NamedTuple):
    # The tangent, as a weighted sum of those of the row max and of other numbers for each row.
    weights: dict[Hashable, int]
    # Whether that sum is multiplied by the value itself.
    is_relative: bool
    layout: Layout


def _require(condition: Any) -> None:
    if not condition:
        raise NearMiss


def _places(layout: Layout, rows: Group) -> set[tuple[Axis, int, int]]:
    """The dimension and the stride of each axis of the rows."""
    groups = enumerate(map(axes.finest, layout))
    found = (
        (x, d, axes.size_of(group[i + 1 :])) for d, group in groups for i, x in enumerate(group)
    )
    return {place for place in found if place[0] in axes.finest(rows)}


def _layout(node: Node, position: int, layout: Layout) -> Layout:
    """The layout of the node's result, from that of one input. A resized dimension is new."""
    shape, groups = node.outputs[0].shape, dict(enumerate(layout))
    if axes.only_moves(node):
        return axes.after(node, layout)
    if node.name == "dot_general":
        return axes.through_product(node, position, layout)[1]
    if node.name == "reduce_sum":
        return tuple(group for d, group in groups.items() if d not in node.params["axes"])
    if node.name == "broadcast_in_dim":
        groups = dict(zip(node.params["broadcast_dimensions"], layout, strict=True))
    own = (groups.get(d, ()) for d in range(len(shape)))
    return tuple(x if axes.size_of(x) == n else (Axis(n),) for x, n in zip(own, shape, strict=True))


def _combined(changes: Sequence[_Change | None], sign: int) -> dict[Hashable, int]:
    first, second = (x.weights if x else {} for x in changes)
    total = {x: first.get(x, 0) + sign * second.get(x, 0) for x in first | second}
    return {x: weight for x, weight in total.items() if weight}


def _weights(node: Node, changes: Sequence[_Change | None], rows: Group) -> tuple[Any, bool]:
    """The `weights` and `is_relative` of the node's result."""
    (weights, is_relative, _), *others = filter(None, changes)
    _require(all(x.is_relative == is_relative for x in others))
    name = node.name
    if (
        axes.only_moves(node)
        or is_float_cast(node)
        or name in ("broadcast_in_dim", "slice", "name")
    ):
        return weights, is_relative
    if name == ("log" if is_relative else "exp"):
        return weights, not is_relative
    if name in (("mul", "div") if is_relative else ("add", "sub")):
        return _combined(changes, 1 if name in ("mul", "add") else -1), is_relative
    if name == "max" and not is_relative and node.outputs[0].size == axes.size_of(rows):
        # A model may compute the same maximum twice.
        return {frozenset(node.inputs): 1}, False
    _require(is_relative)
    if name in ("add", "sub"):
        pairs = zip(changes, node.inputs, strict=True)
        _require(all(x.weights == weights if x else is_number(value, 0) for x, value in pairs))
    else:
        _require(name in ("reduce_sum", "dot_general") and not others)
    return weights, True


def _change(node: Node, changes: Sequence[_Change | None], rows: Group) -> _Change:
    weights, is_relative = _weights(node, changes, rows)
    layout, *others = (_layout(node, i, x.layout) for i, x in enumerate(changes) if x)
    places = _places(layout, rows)
    # No row may be summed with another, cut off, or paired with another.
    _require(len(places) == len(axes.finest(rows)))
    _require(all(_places(x, rows) == places for x in others))
    return _Change(weights, is_relative, layout)


def cancels(maximum: Value) -> bool:
    """Whether no result of the graph has a derivative with respect to this value."""
    layout = axes.fresh(maximum.shape)
    rows, changes = axes.at(layout, range(len(layout))), dict[Value, _Change]()
    pending, seen = list[tuple[int, Node]](), set[Node]()

    def add(value: Value, change: _Change) -> None:
        _require(not value.is_output)
        changes[value] = change
        for node in {*value.users} - seen:
            seen.add(node)
            heapq.heappush(pending, (node.place, node))

    try:
        add(maximum, _Change({maximum: 1}, False, layout))
        while pending:
            _, node = heapq.heappop(pending)
            _require(len(node.outputs) == 1 and not node.equation.effects)
            if node.name == "stop_gradient" or not is_float(node.outputs[0].aval.dtype):
                continue
            change = _change(node, [changes.get(x) for x in node.inputs], rows)
            if change.weights:
                add(node.outputs[0], change)
    except NearMiss:
        return False
    return True
