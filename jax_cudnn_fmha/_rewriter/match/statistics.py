"""The row maxima and row sums that a model reads, which the fused call can supply.

One rule serves QK-clipping, parts that are merged, and sinks or an epsilon in the denominator.
With m the row max and l the logsumexp minus m, the sum of `exp(logits - shift)` is
`exp(m - shift + l)`, and their product with V is that sum times the attention.
"""

import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, View
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value, sources_first
from jax_cudnn_fmha._rewriter.ir.operations import is_float_cast
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.invariance import cancels
from jax_cudnn_fmha._rewriter.match.logits import Step
from jax_cudnn_fmha._rewriter.match.softmax import Softmax
from jax_cudnn_fmha._rewriter.match.terms import is_neutral


class Sinks(NamedTuple):
    expr: Expression
    # The axis along which the sinks are concatenated to the scores.
    columns: Group


class Maximum(NamedTuple):
    """A `reduce_max` of the logits over all keys."""

    # The nodes from the logits on, which end in the reduction, and the layout of its result.
    path: tuple[Node, ...]
    layout: Layout
    # The axes besides the keys that it reduces.
    further: Group
    has_sinks: bool

    @property
    def is_stopped(self) -> bool:
        return any(node.name == "stop_gradient" for node in self.path)


@dataclasses.dataclass
class Statistics:
    maxima: dict[Node, Maximum]
    # Whether a gradient may flow through the maxima, and not cancel.
    has_derivative: bool = False
    # The rest is for an unnormalised softmax. The fused call then gets no sinks.
    total: View | None = None
    shift: Expression | None = None
    sinks: Sinks | None = None

    @property
    def nodes(self) -> list[Node]:
        return [*self.maxima, *filter(None, [self.total and self.total.value.producer])]

    @property
    def dtype(self) -> Any:
        """The coarsest dtype in which the model holds a maximum."""
        return min((x.outputs[0].aval.dtype for x in self.maxima), key=lambda x: x.itemsize)


def _without(layout: Layout, dimensions: Container[int]) -> Layout:
    return tuple(group for d, group in enumerate(layout) if d not in dimensions)


def _maxima(
    view: View, keys: Group, own: Container[Node], has_sinks: bool, path: tuple[Node, ...] = ()
) -> Iterator[Maximum]:
    for node in (x for x in view.value.users if x not in own):
        if node.name == "reduce_max":
            reduced = axes.finest(axes.at(view.layout, node.params["axes"]))
            if {*axes.finest(keys)} <= {*reduced}:
                further = tuple(x for x in reduced if x not in axes.finest(keys))
                layout = _without(view.layout, node.params["axes"])
                yield Maximum((*path, node), layout, further, has_sinks)
        elif is_float_cast(node) or node.name == "stop_gradient":
            yield from _maxima(
                View(node.outputs[0], view.layout), keys, own, has_sinks, (*path, node)
            )
        # Beside sinks, the layout is short of their columns, so no reshape can be followed.
        elif axes.only_moves(node) and not has_sinks:
            moved = View(node.outputs[0], axes.after(node, view.layout))
            yield from _maxima(moved, keys, own, has_sinks, (*path, node))


def read_statistics(
    reader: Reader, softmax: Softmax, product: View, steps: Sequence[Step], sinks: Sinks | None
) -> Statistics | None:
    """What the model reads of this softmax. The steps lead from the product to its logits."""
    logits = [steps[-1].after if steps else product]
    for step in reversed(steps):
        if not is_neutral(step.link):
            break
        logits.append(step.before)
    layout = tuple(logits[0].layout[d] for d in softmax.order)
    keys, own = axes.at(layout, softmax.dimensions), {*softmax.nodes, *(x.link.node for x in steps)}
    maxima = [x for view in logits for x in _maxima(view, keys, own, False)]
    found = Statistics({})
    if softmax.unnormalised:
        total, unshifted, shift = softmax.unnormalised
        maxima += _maxima(View(unshifted, layout), keys, own, True) if softmax.sinks else []
        found.total, found.sinks = (
            View(total.outputs[0], _without(layout, softmax.dimensions)),
            sinks,
        )
        if shift:
            found.shift = reader.expression(View(shift, axes.of_operand(shift.shape, layout)))
    elif maxima and not softmax.subtracts_maximum:
        raise NearMiss("the scores are used elsewhere too")
    found.maxima = {x.path[-1]: x for x in maxima}
    found.has_derivative = not all(x.is_stopped or cancels(x.path[-1].outputs[0]) for x in maxima)
    return found if found.nodes else None


def check_order(statistics: Statistics, inputs: Sequence[Value]) -> None:
    """The fused call runs where the first statistic is read, so its inputs are computed early."""
    first = min(node.place for node in statistics.nodes)

    def later(value: Value | None) -> Sequence[Value]:
        given = inputs if value is None else value.producer.inputs if value.producer else ()
        return [x for x in given if x.producer and x.producer.place >= first]

    for node in (x.producer for x in sources_first(None, later) if x and x.producer):
        if node.equation.effects or node.name in ("reduce_max", "exp") or node in statistics.nodes:
            raise NearMiss(f"a maximum or sum is read before a {node.name} that the site needs")
