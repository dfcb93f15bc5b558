"""Finds the sites of a jaxpr and of the bodies in it, and runs it with those replaced."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr

from jax_cudnn_fmha._core.jaxprs import bind
from jax_cudnn_fmha._core.problem import Implementation
from jax_cudnn_fmha._rewriter import chains
from jax_cudnn_fmha._rewriter.axes import NearMiss
from jax_cudnn_fmha._rewriter.expressions import Reader
from jax_cudnn_fmha._rewriter.graph import Graph, Node, Value, live_nodes
from jax_cudnn_fmha._rewriter.matching import Match, match
from jax_cudnn_fmha._rewriter.replacement import fused
from jax_cudnn_fmha._rewriter.report import Site, fused_site, skipped_site
from jax_cudnn_fmha._rewriter.softmax import Softmax, softmax_ending_in

# The parameters that hold bodies, by primitive. Derivative rules are others, and stay as they are.
_BODIES = {
    **dict.fromkeys(("jit", "scan", "remat2", "shard_map"), ("jaxpr",)),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), ("call_jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}
_MOST_PRODUCTS = 4


class Settings(NamedTuple):
    compute_dtype: Any
    implementation: Implementation

    def dtype(self, site: Match) -> Any:
        return self.compute_dtype if self.compute_dtype and site.dtype.itemsize > 2 else site.dtype


def _match(reader: Reader, softmax: Softmax) -> Match | None:
    """None if it is nothing like attention."""
    products = list(itertools.islice(chains.chains_to(softmax.logits), _MOST_PRODUCTS))
    onward = chains.chain_from(softmax.result)
    if not (products and onward):
        if products or onward:
            missing = "probabilities reach" if products else "scores come from"
            raise NearMiss(f"the {missing} no matrix product")
        return None
    misses = []
    for first, before in products:
        try:
            return match(reader, first, before, softmax, *onward)
        except NearMiss as miss:
            misses.append(miss)
    raise misses[0]


def _passed_values(node: Node) -> Sequence[Value | None]:
    """The inputs that reach a body unchanged, in the order of the body's own."""
    if node.name == "scan":
        # Newer releases of JAX describe the inputs by a tree, whose first part is the constants.
        groups = node.params.get("ft_in")
        return node.inputs[
            : node.params["num_consts"] if groups is None else len(groups.unpack()[0])
        ]
    if node.name == "cond":
        return node.inputs[1:]
    return () if node.name in ("while", "shard_map") else node.inputs


@dataclasses.dataclass
class Plan:
    graph: Graph
    settings: Settings
    sites: list[Site] = dataclasses.field(default_factory=list)
    # By the node that gives the site's result.
    matches: dict[Node, Match] = dataclasses.field(default_factory=dict)
    # For nodes with something to fuse inside: a plan for each body, by parameter.
    bodies: dict[Node, dict[str, list["Plan"]]] = dataclasses.field(default_factory=dict)

    @property
    def fuses(self) -> bool:
        return bool(self.matches or self.bodies)

    def run(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self.graph.inputs, arguments, strict=True))

        def read(value: Value) -> Any:
            return values.get(value, value.known)

        def inputs_of(node: Node) -> Sequence[Value]:
            return self.matches[node].inputs() if node in self.matches else node.inputs

        for node in live_nodes(self.graph.nodes, self.graph.outputs, inputs_of):
            source = node.equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with (
                source_info_util.user_context(source.traceback, name_stack=names),
                node.equation.ctx.manager,
            ):
                values.update(zip(node.outputs, self._results(node, read), strict=True))
        return [read(value) for value in self.graph.outputs]

    def _results(self, node: Node, read: Callable[[Value], Any]) -> Sequence[Any]:
        if site := self.matches.get(node):
            return [fused(site, read, self.settings.dtype(site), self.settings.implementation)]
        arguments, bodies = [read(value) for value in node.inputs], self.bodies.get(node, {})
        if bodies and node.name == "shard_map":
            # Its body can be traced only inside one.
            options = {
                name: node.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")
            }
            body = bodies["jaxpr"][0].run
            axis_names = node.params["newly_manual_axes"]
            return jax.shard_map(lambda *xs: tuple(body(*xs)), axis_names=axis_names, **options)(
                *arguments
            )
        changes = {}
        for name, plans in bodies.items():
            traced = tuple(map(_traced, plans, _each_body(node, name)))
            changes[name] = traced if name == "branches" else traced[0]
        return bind(node.equation, arguments, **changes)


def _each_body(node: Node, parameter: str) -> Sequence[Any]:
    held = node.params[parameter]
    return held if isinstance(held, tuple) else (held,)


def _traced(plan: Plan, original: Any) -> Any:
    if not plan.fuses:
        return original
    # The jit keeps new constants to itself, so that the body's inputs stay the same.
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(jax.jit(plan.run))(*(value.aval for value in plan.graph.inputs))
    return closed if isinstance(original, ClosedJaxpr) else closed.jaxpr


def make_plan(closed: Any, settings: Settings, reader: Reader, outer: Sequence[Any] = ()) -> Plan:
    plan = Plan(Graph(closed, outer), settings)
    for node in plan.graph.nodes:
        if softmax := softmax_ending_in(node):
            plan.sites += _add_site(plan, reader, softmax)
            continue
        bodies = {
            name: [
                make_plan(x, settings, reader, _passed_values(node)) for x in _each_body(node, name)
            ]
            for name in _BODIES.get(node.name, ())
        }
        inner = [body for plans in bodies.values() for body in plans]
        plan.sites += [site for body in inner for site in body.sites]
        if any(body.fuses for body in inner):
            plan.bodies[node] = bodies
    return plan


def _add_site(plan: Plan, reader: Reader, softmax: Softmax) -> Iterator[Site]:
    try:
        if found := _match(reader, softmax):
            assert found.result.value.producer is not None
            plan.matches[found.result.value.producer] = found
            yield fused_site(softmax, found, jnp.dtype(plan.settings.dtype(found)))
    except NearMiss as miss:
        yield skipped_site(
            softmax, chains.AFTER_GRAD if chains.is_differentiated(softmax) else str(miss)
        )
