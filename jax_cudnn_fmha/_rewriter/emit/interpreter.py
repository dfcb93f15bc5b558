"""Runs a jaxpr with its sites replaced, and those of the bodies in it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr

from jax_cudnn_fmha._core.jaxprs import bind
from jax_cudnn_fmha._rewriter.emit.call import fused
from jax_cudnn_fmha._rewriter.ir.constants import Constants
from jax_cudnn_fmha._rewriter.ir.expressions import Read
from jax_cudnn_fmha._rewriter.ir.graph import Graph, Node, Value, live_nodes
from jax_cudnn_fmha._rewriter.match.site import Match
from jax_cudnn_fmha._rewriter.report import Site


@dataclasses.dataclass
class Plan:
    graph: Graph
    constants: Constants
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
            if value in values or value.known is not None:
                return values.get(value, value.known)
            # A site in a body may read a constant of the graph around it.
            return self.constants.on_host(value)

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

    def _results(self, node: Node, read: Read) -> Sequence[Any]:
        if site := self.matches.get(node):
            return [fused(site, read)]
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
            traced = tuple(map(_traced, plans, each_body(node, name)))
            changes[name] = traced if name == "branches" else traced[0]
        return bind(node.equation, arguments, **changes)


def each_body(node: Node, parameter: str) -> Sequence[Any]:
    held = node.params[parameter]
    return held if isinstance(held, tuple) else (held,)


def _traced(plan: Plan, original: Any) -> Any:
    if not plan.fuses:
        return original
    # The jit keeps new constants to itself, so that the body's inputs stay the same.
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(jax.jit(plan.run))(*(value.aval for value in plan.graph.inputs))
    return closed if isinstance(original, ClosedJaxpr) else closed.jaxpr
