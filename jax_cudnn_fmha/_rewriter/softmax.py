"""Finds softmaxes, whether JAX's own or written out."""

from pathlib import Path
from typing import NamedTuple

import jax

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.axes import Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.expressions import View, unmoved
from jax_cudnn_fmha._rewriter.graph import Graph, Node, Value


class Softmax(NamedTuple):
    logits: Value
    result: Value
    dimensions: tuple[int, ...]
    # The values between the two that have an entry for each logit, and the nodes that read them.
    inner: tuple[Value, ...]
    nodes: tuple[Node, ...]


def _is_cast(node: Node) -> bool:
    return node.name == "convert_element_type" and is_float(node.params["new_dtype"])


def _uncast(value: Value) -> list[Value]:
    """The value, and those that it is a cast of."""
    node = value.producer
    return [value, *_uncast(node.inputs[0])] if node and _is_cast(node) else [value]


def _is_number(value: Value, number: float) -> bool:
    while value.producer and value.made_by in ("broadcast_in_dim", "convert_element_type", "pvary"):
        value = value.producer.inputs[0]
    return (
        value.is_constant and not value.shape and value.known is not None and value.known == number
    )


def _reduction(value: Value, layout: Layout, name: str) -> tuple[Node, Layout] | None:
    """The reduction that gave the value, and its result's layout once it is broadcast to this."""
    view = View(value, axes.of_operand(value.shape, layout))
    passed = "stop_gradient" if name == "reduce_max" else None
    while True:
        # A sum over one key only moves entries, so it must be told from the nodes around it.
        view = unmoved(view, lambda n: _is_cast(n) or n.name == passed, until=name)
        node = view.value.producer
        if not (node and passed and node.name == "max"):
            break
        # `initial=-inf` leaves this.
        others = [x for x in node.inputs if not _is_number(x, -float("inf"))]
        if len(others) != 1:
            return None
        view = View(others[0], view.layout)
    return (node, view.layout) if node and node.name == name else None


def _other_axes(layout: Layout, dimensions: tuple[int, ...]) -> Group:
    return axes.all_axes(group for d, group in enumerate(layout) if d not in dimensions)


def _row_sums(value: Value, shape: tuple[int, ...]) -> Node | None:
    """The sum over an array of that shape which gave the value, if it is broadcast back."""
    layout = axes.fresh(shape)
    if (found := _reduction(value, layout, "reduce_sum")) is None:
        return None
    node, rows = found
    fits = node.inputs[0].shape == shape
    return (
        node if fits and _other_axes(layout, node.params["axes"]) == axes.all_axes(rows) else None
    )


def _row_maxima(value: Value, logits: Value, dimensions: tuple[int, ...]) -> Node | None:
    """Likewise for the maximum of the logits, which `vmap` may transpose after taking it."""
    layout = axes.fresh(logits.shape)
    if (found := _reduction(value, layout, "reduce_max")) is None:
        return None
    (node, rows), source = found, layout
    while logits is not node.inputs[0]:
        if (move := logits.producer) is None or not axes.only_moves(move):
            return None
        logits, source = move.inputs[0], axes.before(move, source)
    own = _other_axes(source, node.params["axes"])
    same_rows = {*own} == {*_other_axes(layout, dimensions)}
    return node if same_rows and own == axes.all_axes(rows) else None


def _quotients(node: Node) -> list[tuple[Value, Value]]:
    if node.name == "div":
        return [(node.inputs[0], node.inputs[1])]
    found = []
    for top, factor in (node.inputs, node.inputs[::-1]) if node.name == "mul" else ():
        inverse = factor.producer
        if inverse and inverse.name == "div" and _is_number(inverse.inputs[0], 1):
            found.append((top, inverse.inputs[1]))
        elif inverse and inverse.name == "integer_pow" and inverse.params["y"] == -1:
            found.append((top, inverse.inputs[0]))
    return found


def _written_out(node: Node, top: Value, bottom: Value) -> Softmax | None:
    exponential = _uncast(top)[-1].producer
    if exponential is None or exponential.name != "exp":
        return None
    total = _row_sums(bottom, top.shape)
    if total is None or _uncast(total.inputs[0])[-1].producer is not exponential:
        return None
    logits, dimensions = exponential.inputs[0], tuple(total.params["axes"])
    inner, nodes = [*_uncast(top), *_uncast(total.inputs[0])], [node, total]
    if logits.producer and logits.made_by == "sub":
        shifted, peak = logits.producer.inputs
        if shifted.shape == top.shape and (highest := _row_maxima(peak, shifted, dimensions)):
            inner, nodes, logits = [*inner, logits], [*nodes, highest], shifted
    producers = [value.producer for value in inner if value.producer]
    return Softmax(logits, node.outputs[0], dimensions, tuple(inner), (*nodes, *producers))


def _is_jax_softmax(node: Node) -> bool:
    """Another function with this body could have another derivative."""
    if node.name != "custom_jvp_call":
        return False
    body = node.params["call_jaxpr"]
    source = getattr(body, "jaxpr", body).debug_info.func_src_info
    return source.startswith(f"_softmax at {Path(jax.__file__).parent}")


def softmax_ending_in(node: Node) -> Softmax | None:
    if any(0 in getattr(value.aval, "shape", ()) for value in node.outputs):
        return None
    if _is_jax_softmax(node):
        body = Graph(node.params["call_jaxpr"])
        last = body.outputs[0].producer
        found = last and softmax_ending_in(last)
        if not found or found.logits not in body.inputs:
            return None
        logits = node.inputs[body.inputs.index(found.logits)]
        return Softmax(logits, node.outputs[0], found.dimensions, (), (node,))
    try:
        return next(filter(None, (_written_out(node, *pair) for pair in _quotients(node))), None)
    except NearMiss:
        return None
