"""Finds softmaxes, whether JAX's own or written out."""

from collections.abc import Callable
from typing import NamedTuple

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import View, operand, unmoved, varies
from jax_cudnn_fmha._rewriter.ir.graph import Graph, Node, Value
from jax_cudnn_fmha._rewriter.ir.operations import CAST, is_float_cast, jax_function


class Division(NamedTuple):
    """A late division: the row sums divide the result of PV, and not the exponentials."""

    # The result of PV, and what it becomes on its way to the division.
    undivided: tuple[Value, ...]
    sums: Value
    result: Value


class Unnormalised(NamedTuple):
    """Exponentials whose row sums the model puts to a use of its own, such as merging parts."""

    total: Node
    # The logits and any sinks, and the number for each row that is subtracted from them, if any.
    unshifted: Value
    shift: Value | None


class Softmax(NamedTuple):
    logits: Value
    # The probabilities, or the exponentials if they are divided late or are unnormalised.
    result: Value
    # For each dimension of the result, the dimension of the logits that it comes from.
    order: tuple[int, ...]
    # The dimensions of the result that are normalised.
    dimensions: tuple[int, ...]
    # The values between logits and result with an entry for each logit, and the softmax's nodes.
    inner: tuple[Value, ...]
    nodes: tuple[Node, ...]
    subtracts_maximum: bool = False
    division: Division | None = None
    # Logits that are concatenated to the others, and whose probabilities are cut off again.
    sinks: Value | None = None
    unnormalised: Unnormalised | None = None

    def including(self, *values: Value) -> "Softmax":
        producers = (value.producer for value in values if value.producer)
        return self._replace(inner=(*self.inner, *values), nodes=(*self.nodes, *producers))


def _back_through(value: Value, passes: Callable[[Node], bool]) -> list[Value]:
    """The value, then its sources back through the unary nodes that pass."""
    values = [value]
    while (node := values[-1].producer) and passes(node):
        values.append(node.inputs[0])
    return values


def is_number(value: Value, number: float) -> bool:
    value = _back_through(value, lambda x: x.name in ("broadcast_in_dim", CAST, "pvary"))[-1]
    if value.outer:
        return is_number(value.outer, number)
    is_known_scalar = value.is_constant and not value.shape and value.known is not None
    return is_known_scalar and value.known == number


def reduction(value: Value, layout: Layout, name: str) -> tuple[Node, Layout] | None:
    """The `name` node behind a value that broadcasts to `layout`, and its result's layout."""
    view = View(value, axes.of_operand(value.shape, layout))
    passed = "stop_gradient" if name == "reduce_max" else None
    while True:
        # A sum over one key only moves entries, so it must be told from the nodes around it.
        view = unmoved(
            view, lambda x: is_float_cast(x) or x.name == passed, lambda x: x.made_by == name
        )
        node = view.value.producer
        if not (node and passed and node.name == "max"):
            break
        # `jnp.max(..., initial=-inf)` traces to a `max` with -inf after the reduction.
        others = [x for x in node.inputs if not is_number(x, -float("inf"))]
        if len(others) != 1:
            return None
        view = View(others[0], axes.of_operand(others[0].shape, view.layout))
    return (node, view.layout) if node and node.name == name else None


def _with_maxima(softmax: Softmax, maxima: Value) -> Softmax | None:
    """The softmax with `maxima` taken in, if they are its row maxima. `vmap` may transpose them."""
    logits, layout = softmax.logits, axes.fresh(softmax.logits.shape)
    if (found := reduction(maxima, layout, "reduce_max")) is None:
        return None
    (node, rows), source = found, layout
    casts = _back_through(node.inputs[0], is_float_cast)
    while logits not in casts:
        if (move := logits.producer) is None or not (axes.only_moves(move) or is_float_cast(move)):
            return None
        logits, source = move.inputs[0], axes.before(move, source)
    own = axes.other_axes(source, node.params["axes"])
    others = axes.other_axes(layout, [softmax.order[d] for d in softmax.dimensions])
    if {*own} != {*others} or own != axes.all_axes(rows):
        return None
    softmax = softmax.including(*casts[: casts.index(logits)])
    return softmax._replace(nodes=(*softmax.nodes, node), subtracts_maximum=True)


def _before_shifts(softmax: Softmax) -> Softmax:
    """Extends the softmax back over each subtraction of the row max. Some models do it twice."""
    while True:
        values = _back_through(softmax.logits, is_float_cast)
        node = values[-1].producer
        if node is None or node.name != "sub" or node.inputs[0].shape != softmax.logits.shape:
            return softmax
        logits, maxima = node.inputs
        if not (found := _with_maxima(softmax.including(*values)._replace(logits=logits), maxima)):
            return softmax
        softmax = found


def _before_transposes(softmax: Softmax) -> Softmax:
    """Extends the softmax back over the transposes and casts of its logits."""
    *values, logits = _back_through(
        softmax.logits, lambda x: is_float_cast(x) or x.name == "transpose"
    )
    order = softmax.order
    for node in (x.producer for x in values if x.producer and x.made_by == "transpose"):
        order = tuple(node.params["permutation"][d] for d in order)
    return softmax.including(*values)._replace(logits=logits, order=order)


def _quotients(node: Node) -> list[tuple[Value, Value]]:
    if node.name == "div":
        return [(node.inputs[0], node.inputs[1])]
    found = []
    for top, factor in (node.inputs, node.inputs[::-1]) if node.name == "mul" else ():
        inverse = _back_through(factor, is_float_cast)[-1].producer
        if inverse and inverse.name == "div" and is_number(inverse.inputs[0], 1):
            found.append((top, inverse.inputs[1]))
        elif inverse and inverse.name == "integer_pow" and inverse.params["y"] == -1:
            found.append((top, inverse.inputs[0]))
    return found


def _written_out(node: Node, top: Value, bottom: Value) -> Softmax | None:
    layout, (result,) = axes.fresh(top.shape), node.outputs
    if top.shape != result.shape or (found := reduction(bottom, layout, "reduce_sum")) is None:
        return None
    total, rows = found
    summed = _back_through(total.inputs[0], is_float_cast)
    if (exponential := summed[-1].producer) is None or exponential.name != "exp":
        return None
    (logits,), dimensions = exponential.inputs, tuple(total.params["axes"])
    softmax = Softmax(logits, result, (*range(len(logits.shape)),), dimensions, (), (node, total))
    softmax = softmax.including(*summed)
    divided = _back_through(top, is_float_cast)
    # The same exponentials may be computed twice.
    if (other := divided[-1].producer) and other.name == "exp" and other.inputs == [logits]:
        same_rows = axes.other_axes(layout, dimensions) == axes.all_axes(rows)
        return softmax.including(*divided) if same_rows else None

    undivided = _back_through(top, lambda x: is_float_cast(x) or axes.only_moves(x))[::-1]
    exponentials = next((x for x in summed if not {*x.users} <= {*softmax.nodes}), None)
    if undivided[0].made_by != "dot_general" or exponentials is None:
        return None
    nodes = *softmax.nodes, *(x.producer for x in undivided[1:] if x.producer)
    division = Division((*undivided,), bottom, result)
    return softmax._replace(result=exponentials, nodes=nodes, division=division)


def _with_a_rule(node: Node) -> Softmax | None:
    """`jax.nn.softmax` under `jax_softmax_custom_jvp`. Under `vmap`, its body may transpose."""
    body = Graph(node.params["call_jaxpr"], node.inputs)
    last = body.outputs[0].producer
    if not (found := last and softmax_ending_in(last)):
        return None
    found = _before_transposes(found)
    if found.logits not in body.inputs:
        return None
    logits = node.inputs[body.inputs.index(found.logits)]
    return found._replace(logits=logits, result=node.outputs[0], inner=(), nodes=(node,))


def _before_sinks(softmax: Softmax) -> Softmax | None:
    softmax = _before_transposes(softmax)
    joined = softmax.logits.producer
    if joined is None or joined.name != "concatenate" or len(joined.inputs) != 2:
        return None
    if [softmax.order[d] for d in softmax.dimensions] != [joined.params["dimension"]]:
        return None
    softmax = softmax.including(softmax.logits)
    while True:
        users = [x for x in softmax.result.users if x not in softmax.nodes]
        if len(users) != 1 or not (is_float_cast(users[0]) or users[0].name == "slice"):
            return None
        (cut,), inner = users, (*softmax.inner, softmax.result)
        softmax = softmax._replace(result=cut.outputs[0], inner=inner, nodes=(*softmax.nodes, cut))
        if cut.name == "slice":
            break
    (keys,), starts = softmax.dimensions, (0, joined.inputs[0].shape[joined.params["dimension"]])
    for logits, sinks, start in zip(joined.inputs, joined.inputs[::-1], starts, strict=True):
        fits = softmax.result.shape == tuple(logits.shape[d] for d in softmax.order)
        if fits and cut.params["start_indices"][keys] == start and not cut.params["strides"]:
            return softmax._replace(logits=logits, sinks=sinks)
    return None


def softmax_ending_in(node: Node) -> Softmax | None:
    if any(value.size == 0 for value in node.outputs):
        return None
    try:
        if jax_function(node) == "_softmax":
            found = _with_a_rule(node)
        else:
            found = next(filter(None, (_written_out(node, *x) for x in _quotients(node))), None)
        found = found and _before_shifts(found)
    except NearMiss:
        return None
    return found and (_before_sinks(found) or found)


def _shift(logits: Value, dimensions: tuple[int, ...]) -> tuple[Value, Value] | None:
    """The operands of the subtraction that gives the logits, if it takes one number a row."""
    node, layout = logits.producer, axes.fresh(logits.shape)
    if node is None or node.name != "sub" or node.inputs[0].shape != logits.shape:
        return None
    shift = unmoved(operand(node, 1, layout), is_float_cast)
    return None if varies(shift, axes.at(layout, dimensions)) else (node.inputs[0], node.inputs[1])


def summed_in(total: Node) -> Softmax | None:
    """The unnormalised softmax whose exponentials this node sums, if they have another use too."""
    if total.name != "reduce_sum" or not 0 < total.outputs[0].size < total.inputs[0].size:
        return None
    summed = _back_through(total.inputs[0], is_float_cast)
    if (exponential := summed[-1].producer) is None or exponential.name != "exp":
        return None
    (logits,), dimensions = exponential.inputs, tuple(total.params["axes"])
    order = (*range(len(logits.shape)),)
    softmax = Softmax(logits, logits, order, dimensions, (), (total,)).including(*summed)
    if (result := next((x for x in summed if not {*x.users} <= {*softmax.nodes}), None)) is None:
        return None
    casts, shift = _back_through(logits, is_float_cast), None
    if found := _shift(casts[-1], dimensions):
        softmax, (logits, shift) = softmax.including(*casts), found
    softmax = softmax._replace(
        logits=logits, result=result, unnormalised=Unnormalised(total, logits, shift)
    )
    return _before_sinks(softmax) or softmax
