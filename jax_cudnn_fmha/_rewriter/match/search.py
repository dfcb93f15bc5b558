"""Finds the sites of a jaxpr and of the bodies in it. A site is a softmax beside a matmul."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_cudnn_fmha._rewriter.ir.axes import NearMiss
from jax_cudnn_fmha._rewriter.ir.constants import Constants
from jax_cudnn_fmha._rewriter.ir.graph import Graph, Node, Value
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match import chains, cudnn_calls, obstacles
from jax_cudnn_fmha._rewriter.match.matches import Match, Settings
from jax_cudnn_fmha._rewriter.match.obstacles import Obstacles
from jax_cudnn_fmha._rewriter.match.site import match
from jax_cudnn_fmha._rewriter.match.softmax import Softmax, softmax_ending_in, summed_in

# The parameters that hold bodies, by primitive. Custom derivative rules stay as they are.
_BODIES = {
    **dict.fromkeys(("jit", "scan", "remat2", "shard_map"), ("jaxpr",)),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), ("call_jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}
_MOST_PRODUCTS = 4
_UNKNOWN_FORM = "exponentials are normalised in another way than by the plain sums of their rows"
AFTER_GRAD = "it is already differentiated. Apply fuse_attention inside grad, not around it"


def failure(error: Exception) -> str:
    """The reason for a site whose rewriting raised. The model ran before, so it must still run."""
    message = " ".join(str(error).split())[:200]
    return f"rewriting it raised {type(error).__name__}: {message}"


class Finding(NamedTuple):
    """What became of one site. It is fused if there is no reason against that."""

    # A node of the softmax, whose source location the report shows.
    node: Node
    logits: Value
    match: Match | None
    reason: str | None = None


@dataclasses.dataclass
class Plan:
    """A graph, and what to replace in it."""

    graph: Graph
    constants: Constants
    # The sites of the graph and of all bodies in it.
    findings: list[Finding] = dataclasses.field(default_factory=list)
    # The graph's own fused sites, by each node that the fused call replaces.
    matches: dict[Node, Match] = dataclasses.field(default_factory=dict)
    # For nodes with something to fuse inside: a plan for each body, by parameter.
    bodies: dict[Node, dict[str, list["Plan"]]] = dataclasses.field(default_factory=dict)

    @property
    def fuses(self) -> bool:
        return bool(self.matches or self.bodies)

    def attempt(self, node: Node, logits: Value, matcher: Callable[[], Match | None]) -> None:
        """Adds the site that the matcher finds, or the reason that it raises."""
        try:
            found = matcher()
        except NearMiss as miss:
            self.skip(node, logits, str(miss))
        except Exception as error:
            self.skip(node, logits, failure(error))
        else:
            # Each division by the same sums leads to the same site.
            if found and self.matches.keys().isdisjoint(found.nodes):
                self.matches |= dict.fromkeys(found.nodes, found)
                self.findings.append(Finding(node, logits, found))

    def skip(self, node: Node, logits: Value, reason: str) -> None:
        after_grad = "jvp(" in str(node.equation.source_info.name_stack)
        self.findings.append(Finding(node, logits, None, AFTER_GRAD if after_grad else reason))


@dataclasses.dataclass
class Outcomes:
    """What became of the matches when their plan ran."""

    # The keyword arguments of each fused call, with types in the place of JAX's arrays.
    calls: dict[Match, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # The reasons for the sites that were left as they are after all.
    failures: dict[Match, str] = dataclasses.field(default_factory=dict)


def _passed_values(node: Node) -> Sequence[Value | None]:
    """The inputs that reach a body unchanged, in the order of the body's own."""
    if node.name == "scan":
        # Newer releases of JAX describe the inputs by a tree, whose first part is the constants.
        groups = node.params.get("ft_in")
        count = node.params["num_consts"] if groups is None else len(groups.unpack()[0])
        return node.inputs[:count]
    if node.name == "cond":
        return node.inputs[1:]
    return () if node.name in ("while", "shard_map") else node.inputs


def _between_products(reader: Reader, settings: Settings, softmax: Softmax) -> Match | None:
    """The softmax's match, or None unless chains link it to two matmuls."""
    onward, misses = chains.chain_from(softmax), []
    for chain in (
        itertools.islice(chains.chains_to(softmax.logits), _MOST_PRODUCTS) if onward else ()
    ):
        try:
            return match(reader, settings, chain, softmax, onward or ())
        except NearMiss as miss:
            misses.append(miss)
    if misses:
        raise misses[0]
    return None


def _match(
    reader: Reader, settings: Settings, softmax: Softmax, outside: Obstacles
) -> Match | None:
    """The softmax's match, or None if no matmul is near. Other failures raise `NearMiss`."""
    try:
        if found := _between_products(reader, settings, softmax):
            return found
    except NearMiss as miss:
        # If the model also reads the maxima or sums, the division is just one of their uses.
        # Such a use is no obstacle then, so the true reason is the second attempt's.
        ignored = () if isinstance(miss, chains.UsedElsewhere) else (NearMiss,)
        for unnormalised in filter(None, map(summed_in, softmax.nodes)):
            with contextlib.suppress(*ignored):
                if found := _between_products(reader, settings, unnormalised):
                    return found
        raise
    candidates, onward = any(chains.chains_to(softmax.logits)), chains.chain_from(softmax)
    before, after = obstacles.around([softmax.logits], [softmax.result], outside)
    if before and not candidates:
        raise NearMiss(f"{before} stands between the first product and the softmax")
    if after and not onward:
        raise NearMiss(f"{after} stands between the softmax and the second product")
    if candidates or onward:
        missing = "probabilities reach" if candidates else "scores come from"
        raise NearMiss(f"the {missing} no matrix product")
    return None


def _is_unknown_softmax(node: Node, outside: Obstacles) -> bool:
    """Whether the node is a normalised `exp` between two matmuls. One alone is usually a loss."""
    if node.name != "exp" or node.outputs[0].size == 0 or not obstacles.may_be_normalised(node):
        return False
    return all(obstacles.around(node.inputs, node.outputs, outside))


def _may_be_attention(unnormalised: Softmax, outside: Obstacles) -> bool:
    """Whether it lies between two matmuls. Beside one alone, it is usually a loss."""
    if chains.chain_from(unnormalised) and any(chains.chains_to(unnormalised.logits)):
        return True
    return all(obstacles.around([unnormalised.logits], [unnormalised.result], outside))


def _in_closed_bodies(reader: Reader, node: Node, outside: Obstacles) -> Iterator[Finding]:
    """The sites in bodies that the rewriter cannot replace. A Pallas kernel is fused already."""
    if node.name == "pallas_call":
        return
    for body in (x for x in node.params.values() if hasattr(x, "eqns")):
        if len(getattr(body, "jaxpr", body).constvars) == len(getattr(body, "consts", ())):
            plan = make_plan(body, Settings(), reader, (), obstacles.around_body(node, outside))
            yield from (x._replace(reason=f"it is inside {node.name}") for x in plan.findings)


def _add_bodies(
    plan: Plan, reader: Reader, settings: Settings, node: Node, outside: Obstacles
) -> None:
    around = _passed_values(node), obstacles.around_body(node, outside)
    bodies = {
        name: [make_plan(x, settings, reader, *around) for x in node.bodies(name)]
        for name in _BODIES[node.name]
    }
    inner = [body for plans in bodies.values() for body in plans]
    plan.findings += [x for body in inner for x in body.findings]
    if any(body.fuses for body in inner):
        plan.bodies[node] = bodies


def make_plan(
    closed: Any,
    settings: Settings,
    reader: Reader,
    outer: Sequence[Value | None] = (),
    outside: Obstacles = (None, None),
) -> Plan:
    """Plans a jaxpr. For a body, `outer` has the values passed in, and `outside` its obstacles."""
    plan = Plan(Graph(closed, outer), reader.constants)
    softmaxes = {node: softmax_ending_in(node) for node in plan.graph.nodes}
    in_a_softmax = {node for x in softmaxes.values() if x for node in x.nodes}
    for node in (x for x in plan.graph.nodes if x not in in_a_softmax):
        if (found := summed_in(node)) and _may_be_attention(found, outside):
            softmaxes[node] = found
            in_a_softmax.update(found.nodes)
    for node, softmax in softmaxes.items():
        if softmax:
            matcher = functools.partial(_match, reader, settings, softmax, outside)
            plan.attempt(softmax.nodes[0], softmax.logits, matcher)
        elif cudnn_calls.is_cudnn_call(node):
            of_the_call = functools.partial(cudnn_calls.match_cudnn_call, reader, settings, node)
            plan.attempt(node, node.inputs[0], of_the_call)
        elif node.name == cudnn_calls.KERNEL:
            plan.skip(node, node.inputs[0], AFTER_GRAD)
        elif node.name in _BODIES:
            _add_bodies(plan, reader, settings, node, outside)
        elif node not in in_a_softmax and _is_unknown_softmax(node, outside):
            plan.skip(node, node.inputs[0], _UNKNOWN_FORM)
        else:
            plan.findings += _in_closed_bodies(reader, node, outside)
    return plan
