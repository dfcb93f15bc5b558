"""Sorts the axes of a site into those of the fused call."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Axis, Group, Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, View


class Roles(NamedTuple):
    batch: Layout
    kv_heads: Group
    # The query heads that share a key/value head.
    group: Group
    queries: Group
    keys: Group

    @property
    def heads(self) -> Group:
        return self.kv_heads + self.group

    @property
    def scores(self) -> Layout:
        """[..., N, T, S]. A parameter `scores: Layout` anywhere in the rewriter is this layout."""
        return (*self.batch, self.heads, self.queries, self.keys)

    def of_queries(self, features: Group = ()) -> Layout:
        return (*self.batch, self.queries, self.heads, features)


def query_axis(free: Sequence[Axis], keys: Group, terms: Sequence[Expression] = ()) -> Group:
    """Picks the query axis, best one that masks follow. Any is right: the rest become heads."""
    varying = {axis for expr in terms for axis in expr.axes}

    def likelihood(axis: Axis) -> tuple[bool, bool, int]:
        is_masked = not varying.isdisjoint(axes.finest([axis]))
        return axis.size == axes.size_of(keys), is_masked, axis.size

    return (max(free, key=likelihood),) if free else ()


def assign_roles(
    order: Group, free: Group, queries: Group, keys: Group, by_key: Sequence[View], sinks: Group
) -> Roles:
    """Sorts Q's axes into batch and heads. The axes of the sinks always become heads.

    `order` has Q's axes without its features, `free` those that K lacks, and `by_key` K and V.
    """
    shared = [axis for axis in order if axis not in free]
    # Heads come after the batch, and a lone shared axis is one only if it follows the queries.
    is_late = bool(shared and queries) and order.index(shared[-1]) > order.index(queries[0])
    last: list[Axis] = []
    if shared and (len(shared) > 1 or is_late):
        last = [shared.pop()]
    elif shared and shared[0].parts:
        shared, last = [*shared[0].parts[:-1]], [shared[0].parts[-1]]
    heads = [axis for axis in axes.finest(shared) if axis in sinks]
    heads += axes.finest([*last, *(axis for axis in free if axis not in queries)])
    present = {axis for view in by_key for axis in view.axes}
    return Roles(
        batch=tuple((axis,) for axis in axes.finest(shared) if axis not in sinks),
        kv_heads=tuple(axis for axis in heads if axis in present),
        group=tuple(axis for axis in heads if axis not in present),
        queries=queries,
        keys=keys,
    )
