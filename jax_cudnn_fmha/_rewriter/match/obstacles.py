"""For the report: whether an unmatched softmax is near a matmul, and what stands in between."""

from collections import deque
from collections.abc import Iterable, Iterator

from jax_cudnn_fmha._core.jaxprs import holds
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value, sources_first
from jax_cudnn_fmha._rewriter.ir.operations import operator_of
from jax_cudnn_fmha._rewriter.match.chains import keeps_entries

_SHIFTS = {"add", "sub", "broadcast_in_dim", "convert_element_type", "select_n"}

# The primitive in the way back to a matmul, and that in the way on to one. None without a matmul.
Obstacles = tuple[str | None, str | None]


def _broadcasts(node: Node, operand: Value) -> bool:
    grows = any(x.size > operand.size for x in node.outputs)
    return grows and (node.name == "broadcast_in_dim" or operator_of(node) is not None)


def _edges(value: Value, is_onward: bool) -> Iterator[tuple[Node, Value, Value]]:
    """(node, input, output) for each edge of the graph onward from the value, or back from it."""
    if is_onward:
        yield from ((node, value, x) for node in value.users for x in node.outputs)
    elif value.producer:
        yield from ((value.producer, x, value) for x in value.producer.inputs)


def _obstacle(starts: Iterable[Value], is_onward: bool, outside: str | None) -> str | None:
    """The first obstacle on the shortest path to a matmul. Scores take no path that broadcasts."""
    found = dict.fromkeys(starts, "")
    pending = deque(found)
    while pending:
        value = pending.popleft()
        is_edge = value.is_output if is_onward else value.producer is None and value.known is None
        if is_edge and outside:
            return found[value] or outside
        for node, operand, result in _edges(value, is_onward):
            if holds(node.equation, lambda x: x.primitive.name == "dot_general"):
                return found[value] or node.name
            beyond = result if is_onward else operand
            if beyond not in found and not _broadcasts(node, operand):
                found[beyond] = found[value] or ("" if keeps_entries(node, operand) else node.name)
                pending.append(beyond)
    return None


def around(inputs: Iterable[Value], outputs: Iterable[Value], outside: Obstacles) -> Obstacles:
    """The obstacles before the inputs and after the outputs. `outside` has those of the graph."""
    return _obstacle(inputs, False, outside[0]), _obstacle(outputs, True, outside[1])


def around_body(node: Node, outside: Obstacles) -> Obstacles:
    before, after = around(node.inputs, node.outputs, outside)
    return before and node.name, after and node.name


def may_be_normalised(exponential: Node) -> bool:
    """Whether an `exp` is summed, is divided by a number for each row, or takes a `log_softmax`."""

    def onward(value: Value) -> list[Value]:
        users = (x for x in value.users if x.name != "dot_general" and keeps_entries(x, value))
        return [x.outputs[0] for x in users]

    def back(value: Value) -> list[Value]:
        node = value.producer
        return node.inputs if node and (node.name in _SHIFTS or axes.only_moves(node)) else []

    def normalises(node: Node, value: Value) -> bool:
        is_divided = node.name == "div" and 1 < node.inputs[1].size < value.size
        return is_divided or node.name == "reduce_sum"

    later = sources_first(exponential.outputs[0], onward)
    earlier = sources_first(exponential.inputs[0], back)
    is_normalised = any(normalises(node, value) for value in later for node in value.users)
    return is_normalised or any(value.made_by == "log" for value in earlier)
