"""The nodes that lead from the QK matmul to a softmax, and from there to the PV matmul."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import NearMiss
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value, sources_first
from jax_cudnn_fmha._rewriter.match.softmax import Softmax


class UsedElsewhere(NearMiss):
    """Something outside the site reads one of its intermediates."""


class Link(NamedTuple):
    """A node, and which of its inputs holds the scores."""

    node: Node
    position: int


class Chain(NamedTuple):
    """The path from the QK matmul to the logits."""

    product: Node
    links: list[Link]
    # The matmul's result, and the values on all paths from there to the logits.
    values: set[Value]

    def is_single_path(self, link: Link) -> bool:
        """Whether the scores neither branch off before that link nor join in it."""
        users = link.node.inputs[link.position].users
        ways = sum(x.outputs[0] in self.values for x in users)
        return ways == 1 and sum(x in self.values for x in link.node.inputs) == 1


def keeps_entries(node: Node, value: Value) -> bool:
    return len(node.outputs) == 1 and (
        value.shape == node.outputs[0].shape or axes.only_moves(node)
    )


def _operands(value: Value) -> list[Value]:
    """The inputs of the value's producer that have an entry for each of the value's."""
    node = value.producer
    if node is None or node.name == "dot_general":
        return []
    return [x for x in node.inputs if keeps_entries(node, x)]


def chains_to(logits: Value) -> Iterator[Chain]:
    """A chain for each matmul that the logits may come from."""
    upstream = sources_first(logits, _operands)
    for product in (x for x in upstream if x.made_by == "dot_general" and is_float(x.aval.dtype)):
        reached = {product}
        for value in upstream:
            if not reached.isdisjoint(_operands(value)):
                reached.add(value)
        links, value = list[Link](), logits
        while (node := value.producer) and value is not product:
            # A comparison of the scores leads back to the matmul too, but the chain follows floats.
            ways = (x for x in _operands(value) if x in reached)
            value = max(ways, key=lambda x: is_float(x.aval.dtype))
            links.append(Link(node, node.inputs.index(value)))
        assert node is not None
        yield Chain(node, links[::-1], reached)


def chain_from(softmax: Softmax) -> list[Link] | None:
    """The path from the probabilities to the PV matmul, which is the last link."""
    links, value = list[Link](), softmax.result
    while True:
        users = (x for x in value.users if x not in softmax.nodes)
        node = next((x for x in users if x.name == "dot_general" or keeps_entries(x, value)), None)
        if node is None:
            return None
        links.append(Link(node, node.inputs.index(value)))
        # A `dot_general` that contracts nothing only multiplies, as by a mask of heads.
        if node.name == "dot_general" and node.params["dimension_numbers"][0][0]:
            return links
        value = node.outputs[0]


def _ends_in(nodes: set[Node], start: Node, steps: int = 8) -> bool:
    return steps > 0 and all(
        not value.is_output
        and all(x in nodes or _ends_in(nodes, x, steps - 1) for x in value.users)
        for value in start.outputs
    )


def check_private(
    chain: Chain, softmax: Softmax, after: Sequence[Link], maxima: Sequence[Sequence[Node]]
) -> None:
    """Refuses a site whose intermediates are read elsewhere: fused attention never stores them.

    `maxima` has the paths from the logits to reductions that the fused call replaces.
    """
    own = {*softmax.nodes, *(link.node for link in after), *(x for path in maxima for x in path)}
    copies = [node.outputs[0] for path in maxima for node in path[:-1]]
    own.update(x.producer for x in chain.values if x.producer)
    probabilities = [link.node.inputs[link.position] for link in after]
    undivided = softmax.division.undivided if softmax.division else ()
    private = {
        "probabilities": probabilities,
        "scores": [*chain.values, *softmax.inner, *copies],
        "weighted values before the division": undivided,
    }
    for name, values in private.items():
        if any(value.is_output or not own.issuperset(value.users) for value in values):
            raise UsedElsewhere(f"the {name} are used elsewhere too")
    reductions = (x for x in softmax.nodes if x.name.startswith("reduce_"))
    if not (softmax.unnormalised or all(_ends_in(own, node) for node in reductions)):
        raise UsedElsewhere("the softmax's maximum or sum is used elsewhere too")
    entries = {*chain.values, *softmax.inner, *probabilities}
    if any(sum(x in entries for x in link.node.inputs) > 1 for link in after):
        raise NearMiss("the probabilities are combined with themselves, or with the scores")
