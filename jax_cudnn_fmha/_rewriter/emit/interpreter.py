"""Runs a plan's graph, with the fused call in the place of each matched site."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr

from jax_cudnn_fmha._core.jaxprs import bind
from jax_cudnn_fmha._rewriter.emit.call import fused
from jax_cudnn_fmha._rewriter.ir.expressions import Read
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value, live_nodes
from jax_cudnn_fmha._rewriter.match.search import Plan


def run_plan(plan: Plan, *arguments: Any) -> list[Any]:
    values = dict(zip(plan.graph.inputs, arguments, strict=True))

    def read(value: Value) -> Any:
        if value in values or value.known is not None:
            return values.get(value, value.known)
        # A site in a body may read a constant of the graph around it.
        return plan.constants.on_host(value)

    def inputs_of(node: Node) -> Sequence[Value]:
        return plan.matches[node].inputs() if node in plan.matches else node.inputs

    for node in live_nodes(plan.graph.nodes, plan.graph.outputs, inputs_of):
        source = node.equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        context = source_info_util.user_context(source.traceback, name_stack=names)
        with context, node.equation.ctx.manager:
            values.update(zip(node.outputs, _results(plan, node, read), strict=True))
    return [read(value) for value in plan.graph.outputs]


def _results(plan: Plan, node: Node, read: Read) -> Sequence[Any]:
    if match := plan.matches.get(node):
        return [fused(match, read)]
    arguments, bodies = [read(value) for value in node.inputs], plan.bodies.get(node, {})
    if bodies and node.name == "shard_map":
        # The body names the manual axes, so it can be traced only inside a new shard_map.
        options = {x: node.params[x] for x in ("mesh", "in_specs", "out_specs", "check_vma")}
        options["axis_names"] = node.params["newly_manual_axes"]
        (body,) = bodies["jaxpr"]
        return jax.shard_map(lambda *xs: tuple(run_plan(body, *xs)), **options)(*arguments)
    changes = {}
    for name, plans in bodies.items():
        traced = tuple(map(_traced, plans, node.bodies(name)))
        changes[name] = traced if name == "branches" else traced[0]
    return bind(node.equation, arguments, **changes)


def _traced(plan: Plan, original: Any) -> Any:
    """A body's jaxpr, rewritten by its plan."""
    if not plan.fuses:
        return original

    def run(*arguments: Any) -> list[Any]:
        return run_plan(plan, *arguments)

    # The jit keeps new constants to itself, so that the body's inputs stay the same.
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(jax.jit(run))(*(value.aval for value in plan.graph.inputs))
    return closed if isinstance(original, ClosedJaxpr) else closed.jaxpr
