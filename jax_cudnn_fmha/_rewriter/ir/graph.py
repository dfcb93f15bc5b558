"""A jaxpr as a graph that can be walked both ways, with its plain `jit` calls inlined."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn_fmha._core.liveness import needed_parts

# The most entries of an array that is computed at trace time.
MOST_ENTRIES = 2**24

Item = TypeVar("Item", bound=Hashable)


def sources_first(root: Item, sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """A topological order that ends in the root. It is iterative, since graphs can be deep."""
    order, seen, pending = list[Item](), {root}, [(root, iter(sources(root)))]
    while pending:
        item, rest = pending[-1]
        if (source := next((x for x in rest if x not in seen), None)) is None:
            order.append(item)
            pending.pop()
        else:
            seen.add(source)
            pending.append((source, iter(sources(source))))
    return order


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    producer: "Node | None" = None
    # Set for a literal, or an array that is known at trace time.
    known: Any = None
    # For an input of a nested body: the value that is always passed for it.
    outer: "Value | None" = None
    # Whether the value depends on no argument of the function.
    is_constant: bool = False
    # Whether it is a constant that takes no array of over MOST_ENTRIES to compute.
    is_computable: bool = False
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_output: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def made_by(self) -> str:
        return self.producer.name if self.producer else ""


@dataclasses.dataclass(eq=False)
class Node:
    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    # The node's index in its graph, whose nodes are in the program's order.
    place: int = 0

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def bodies(self, parameter: str) -> Sequence[Any]:
        """The jaxprs in that parameter: the branches of a `cond`, or else one."""
        held = self.params[parameter]
        return held if isinstance(held, tuple) else (held,)


def given(aval: Any, array: Any) -> Value:
    is_constant = not isinstance(array, jax.core.Tracer)
    return Value(aval, known=array, is_constant=is_constant, is_computable=is_constant)


def _result(aval: Any, node: Node) -> Value:
    value = Value(aval, node)
    is_pure = not (node.equation.effects or node.params.keys() & {"axis_name", "callback"})
    value.is_constant = is_pure and all(x.is_constant for x in node.inputs)
    is_small = value.size <= MOST_ENTRIES and all(x.is_computable for x in node.inputs)
    value.is_computable = value.is_constant and is_small
    return value


def _is_plain_jit(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not (placed or any((*params["in_layouts"], *params["out_layouts"])))


def live_nodes(
    nodes: Sequence[Node], outputs: Iterable[Value], inputs_of: Any = None
) -> list[Node]:
    """The nodes that the outputs or an effect need. `inputs_of` may give a node other inputs."""
    reads = inputs_of or (lambda node: node.inputs)
    return needed_parts(
        nodes, outputs, reads, lambda x: x.outputs, lambda x: bool(x.equation.effects)
    )


class Graph:
    def __init__(self, closed: Any, outer: Sequence[Value | None] = ()) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        self.inputs = [Value(var.aval) for var in jaxpr.invars]
        for value, passed in zip(self.inputs, outer, strict=False):
            if passed is not None and passed.is_constant:
                value.outer, value.is_constant = passed, True
                value.is_computable = passed.is_computable
        self.nodes: list[Node] = []
        self.outputs = self._open(closed, self.inputs)
        self.nodes = live_nodes(self.nodes, self.outputs)
        for value in self.outputs:
            value.is_output = True
        for place, node in enumerate(self.nodes):
            node.place = place
            for value in dict.fromkeys(node.inputs):
                value.users.append(node)

    def _open(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        def read(atom: Any) -> Value:
            return given(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = given(var.aval, array)
        for equation in jaxpr.eqns:
            node = Node(equation, [read(atom) for atom in equation.invars])
            if _is_plain_jit(equation):
                node.outputs = self._open(equation.params["jaxpr"], node.inputs)
            else:
                node.outputs = [_result(x.aval, node) for x in equation.outvars]
                self.nodes.append(node)
            values.update(zip(equation.outvars, node.outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]
