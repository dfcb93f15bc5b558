"""Runs a plan's graph, with the fused call in the place of each matched site."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr
from jax.sharding import NamedSharding

from jax_cudnn_fmha._api.rows import Rows
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.jaxprs import bind
from jax_cudnn_fmha._rewriter.emit.call import fused
from jax_cudnn_fmha._rewriter.emit.results import results_of
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value, live_nodes, sources_first
from jax_cudnn_fmha._rewriter.match.matches import Match
from jax_cudnn_fmha._rewriter.match.search import Outcomes, Plan, failure


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    sharding = jax.typeof(leaf).sharding
    is_split = isinstance(sharding, NamedSharding) and any(sharding.spec)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding if is_split else None)


@dataclasses.dataclass
class _Run:
    plan: Plan
    outcomes: Outcomes
    values: dict[Value, Any]
    rows: dict[Match, Rows] = dataclasses.field(default_factory=dict)
    done: set[Node] = dataclasses.field(default_factory=set)

    def read(self, value: Value) -> Any:
        if value in self.values or value.known is not None:
            return self.values.get(value, value.known)
        # A site in a body may read a constant of the graph around it.
        return self.plan.constants.on_host(value)

    def match_at(self, node: Node) -> Match | None:
        match = self.plan.matches.get(node)
        return None if match in self.outcomes.failures else match

    def inputs_of(self, node: Node) -> Sequence[Value]:
        return match.inputs(node) if (match := self.match_at(node)) else node.inputs

    def missing(self, node: Node) -> list[Node]:
        nodes, producers = self.plan.graph.nodes, (x.producer for x in self.inputs_of(node))
        pending = (x for x in producers if x and x not in self.done)
        return [x for x in pending if x.place < len(nodes) and nodes[x.place] is x]

    def compute(self, wanted: Node) -> None:
        """Runs the node, after any that it needs: a site's later inputs, or a failed site's own."""
        for node in sources_first(wanted, self.missing):
            while node not in self.done:
                source = node.equation.source_info
                names = source_info_util.current_name_stack() + source.name_stack
                context = source_info_util.user_context(source.traceback, name_stack=names)
                with context, node.equation.ctx.manager:
                    match = self.match_at(node)
                    results = self._fused(node, match) if match else self._bound(node)
                if results is None:
                    self.compute(node)
                else:
                    self.values.update(zip(node.outputs, results, strict=True))
                    self.done.add(node)

    def _fused(self, node: Node, match: Match) -> Sequence[Any] | None:
        """The node's results from the fused call, or None if the site has to stay as it is."""
        try:
            if match not in self.rows:
                self.rows[match], arguments = fused(match, self.read)
                self.outcomes.calls[match] = jax.tree.map(_abstract, arguments)
            return results_of(node, match, self.rows[match], self.read)
        except (UnsupportedError, Warning):
            # The user has asked for these, by naming a backend or by a warnings filter.
            raise
        except Exception as error:
            self.outcomes.failures[match] = failure(error)
            return None

    def _bound(self, node: Node) -> Sequence[Any]:
        arguments, bodies = [*map(self.read, node.inputs)], self.plan.bodies.get(node, {})
        if bodies and node.name == "shard_map":
            # The body names the manual axes, so it can be traced only inside a new shard_map.
            options = {x: node.params[x] for x in ("mesh", "in_specs", "out_specs", "check_vma")}
            options["axis_names"] = node.params["newly_manual_axes"]
            (body,), outcomes = bodies["jaxpr"], self.outcomes
            return jax.shard_map(lambda *xs: (*run_plan(body, outcomes, xs),), **options)(
                *arguments
            )
        changes = {}
        for name, plans in bodies.items():
            pairs = zip(plans, node.bodies(name), strict=True)
            traced = tuple(_traced(plan, self.outcomes, original) for plan, original in pairs)
            changes[name] = traced if name == "branches" else traced[0]
        return bind(node.equation, arguments, **changes)


def run_plan(plan: Plan, outcomes: Outcomes, arguments: Sequence[Any]) -> list[Any]:
    """The graph's results. What becomes of each site is added to `outcomes`."""
    run = _Run(plan, outcomes, dict(zip(plan.graph.inputs, arguments, strict=True)))
    wanted = live_nodes(plan.graph.nodes, plan.graph.outputs, run.inputs_of)
    for node in wanted:
        run.compute(node)
    return [*map(run.read, plan.graph.outputs)]


def _traced(plan: Plan, outcomes: Outcomes, original: Any) -> Any:
    """A body's jaxpr, rewritten by its plan."""
    if not plan.fuses:
        return original

    def run(*arguments: Any) -> list[Any]:
        return run_plan(plan, outcomes, arguments)

    # The jit keeps new constants to itself, so that the body's inputs stay the same.
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(jax.jit(run))(*(value.aval for value in plan.graph.inputs))
    return closed if isinstance(original, ClosedJaxpr) else closed.jaxpr
