"""The nodes that lead from a matrix product to a softmax, and from there to another."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.axes import NearMiss
from jax_cudnn_fmha._rewriter.graph import Node, Value
from jax_cudnn_fmha._rewriter.softmax import Softmax

_LONGEST, _MOST_VISITS = 24, 400
AFTER_GRAD = "it is already differentiated. Apply fuse_attention inside grad, not around it"


class Link(NamedTuple):
    """A node, and which of its inputs holds the scores."""

    node: Node
    position: int


def _keeps_entries(node: Node, value: Value) -> bool:
    return len(node.outputs) == 1 and (
        value.shape == node.outputs[0].shape or axes.only_moves(node)
    )


def chains_to(logits: Value) -> Iterator[tuple[Node, list[Link]]]:
    """Each product that the logits may come from, with the way from it."""
    visits = itertools.count()

    def search(value: Value, links: list[Link]) -> Iterator[tuple[Node, list[Link]]]:
        node = value.producer
        if node is None or len(links) > _LONGEST or next(visits) > _MOST_VISITS:
            return
        if node.name == "dot_general":
            yield node, links
            return
        for position, operand in enumerate(node.inputs):
            if is_float(operand.aval.dtype) and _keeps_entries(node, operand):
                yield from search(operand, [Link(node, position), *links])

    return search(logits, [])


def chain_from(probabilities: Value) -> tuple[list[Link], Link] | None:
    """The way to the next product, if there is just one."""
    links, value = list[Link](), probabilities
    while len(links) < _LONGEST:
        onward = [n for n in value.users if n.name == "dot_general" or _keeps_entries(n, value)]
        if not onward:
            return None
        link = Link(onward[0], onward[0].inputs.index(value))
        # A product that sums over nothing only multiplies, like a mask of heads.
        if link.node.name == "dot_general" and link.node.params["dimension_numbers"][0][0]:
            return links, link
        links.append(link)
        value = link.node.outputs[0]
    return None


def _ends_in(nodes: set[Node], start: Node, steps: int = 8) -> bool:
    return steps > 0 and all(
        not value.is_output
        and all(x in nodes or _ends_in(nodes, x, steps - 1) for x in value.users)
        for value in start.outputs
    )


def check_private(before: list[Link], softmax: Softmax, after: list[Link]) -> None:
    """Fused attention never has the scores, so nothing else may read them."""
    links = *before, *after
    own = {*softmax.nodes, *(link.node for link in links)}
    scores = [*(link.node.inputs[link.position] for link in before), softmax.logits, *softmax.inner]
    probabilities = [link.node.inputs[link.position] for link in after]
    for name, values in ("probabilities", probabilities), ("scores", scores):
        if any(value.is_output or not own.issuperset(value.users) for value in values):
            raise NearMiss(f"the {name} are used elsewhere too")
    if not all(_ends_in(own, node) for node in softmax.nodes if node.name.startswith("reduce_")):
        raise NearMiss("the softmax's maximum or sum is used elsewhere too")
    entries = {*scores, *probabilities}
    if any(sum(x in entries for x in link.node.inputs) > 1 for link in links):
        raise NearMiss("the scores are combined with themselves")


def is_differentiated(softmax: Softmax) -> bool:
    return "jvp(" in str(softmax.nodes[0].equation.source_info.name_stack)
