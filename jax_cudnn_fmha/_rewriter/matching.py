"""Decides what each axis and operand around a softmax means as attention."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_cudnn_fmha._api.options import is_coarse_precision
from jax_cudnn_fmha._rewriter import axes, chains
from jax_cudnn_fmha._rewriter.axes import Axis, Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.chains import Link
from jax_cudnn_fmha._rewriter.expressions import Expression, Reader, View, axes_of, unmoved, views
from jax_cudnn_fmha._rewriter.graph import Node, Value
from jax_cudnn_fmha._rewriter.masking import Masking, plan_masking
from jax_cudnn_fmha._rewriter.softmax import Softmax
from jax_cudnn_fmha._rewriter.steps import Bias, Logits, Weights, read_logits, read_weights


class Roles(NamedTuple):
    """The axes of a site, sorted into those of the fused call."""

    batch: Layout
    kv_heads: Group
    # The query heads that share a key/value head.
    group: Group
    queries: Group
    keys: Group
    features: Group
    value_features: Group

    @property
    def scores(self) -> Layout:
        return (*self.batch, self.kv_heads + self.group, self.queries, self.keys)

    def of_queries(self, features: Group) -> Layout:
        return (*self.batch, self.queries, self.kv_heads + self.group, features)

    def of_keys(self, features: Group) -> Layout:
        return (*self.batch, self.keys, self.kv_heads, features)


@dataclasses.dataclass
class Match:
    roles: Roles
    query: View
    key: View
    value: View
    logits: Logits
    weights: Weights
    masking: Masking
    # The second product's result.
    result: View
    # Of query, key and value in the fused call.
    dtype: Any
    # The finer of the two products'.
    precision: str

    def inputs(self) -> list[Value]:
        factors = (factor.expr for factor in (*self.logits.factors, *self.weights.factors))
        expressions = self.query, self.key, self.value, *factors, *self.masking.expressions()
        return [view.value for expr in expressions for view in views(expr)]


def _widens(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    narrow, wide = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return narrow in (jnp.bfloat16, jnp.float16) and wide == jnp.float32


def _source(view: View) -> View:
    """Before any repetition of heads, and any cast from 16 bits."""
    return unmoved(view, _widens)


def _scaled_source(reader: Reader, view: View) -> tuple[View, float]:
    """Also sees through a scale that follows such a cast."""
    view = _source(view)
    node = view.value.producer
    if node and node.name in ("mul", "div") and node.inputs[0].shape == view.value.shape:
        inner, other = _source(View(node.inputs[0], view.layout)), node.inputs[1]
        factor = None if other.shape else reader.scalar(View(other, ()))
        if factor and inner.value.aval.dtype != view.value.aval.dtype:
            return inner, factor if node.name == "mul" else 1 / factor
    return view, 1.0


def _dtype(tokens: Sequence[View], path: Sequence[Node]) -> Any:
    """16 bits only for a site that itself rounds its scores, weights or result to so few."""
    dtypes = {x.value.aval.dtype for x in tokens}
    if len(dtypes) == 1 and any(node.outputs[0].aval.dtype.itemsize == 2 for node in path):
        return dtypes.pop()
    return jnp.dtype(jnp.float64 if jnp.dtype(jnp.float64) in dtypes else jnp.float32)


def _at(layout: Layout, dimensions: Iterable[int]) -> Group:
    return tuple(axis for d in dimensions for axis in layout[d])


def _query_axis(free: Group, keys: Group, expressions: Sequence[Expression]) -> Group:
    """Any choice is right, since the rest become heads. The best one is the one masks follow."""
    varying = {axis for expr in expressions for axis in axes_of(expr)}

    def likelihood(axis: Axis) -> tuple[bool, bool, int]:
        return (
            axis.size == axes.size_of(keys),
            not varying.isdisjoint(axes.finest([axis])),
            axis.size,
        )

    return (max(free, key=likelihood),) if free else ()


def _roles(
    query: Layout,
    free: Group,
    sides: tuple[View, View],
    keys: Group,
    features: tuple[Group, Group],
    queries: Group,
) -> Roles:
    order = [axis for group in query for axis in group if axis not in features[0]]
    shared = [axis for axis in order if axis not in free]
    # Heads come after the batch, and a lone shared axis is one only if it follows the queries.
    is_late = bool(shared and queries) and order.index(shared[-1]) > order.index(queries[0])
    heads: list[Axis] = []
    if shared and (len(shared) > 1 or is_late):
        heads = [shared.pop()]
    elif shared and shared[0].parts:
        *shared, last = shared[0].parts
        heads = [last]
    present = axes.all_axes(group for view in sides for group in view.layout)
    rest = axes.finest([*heads, *(axis for axis in free if axis not in queries)])
    return Roles(
        batch=tuple((axis,) for axis in axes.finest(shared)),
        kv_heads=tuple(axis for axis in rest if axis in present),
        group=tuple(axis for axis in rest if axis not in present),
        queries=queries,
        keys=keys,
        features=features[0],
        value_features=features[1],
    )


def match(
    reader: Reader,
    first: Node,
    before: list[Link],
    softmax: Softmax,
    after: list[Link],
    second: Link,
) -> Match:
    chains.check_private(before, softmax, [*after, second])
    if any(0 in x.shape for x in (*first.inputs, *second.node.inputs)):
        raise NearMiss("the head size is 0")
    left = axes.fresh(first.inputs[0].shape)
    right, layout = axes.through_product(first, 0, left)
    logits, layout = read_logits(reader, before, layout)
    normalised = set(axes.finest(_at(layout, softmax.dimensions)))
    weights, layout = read_weights(reader, after, layout)
    value_layout, result_layout = axes.through_product(second.node, second.position, layout)

    sides = left, right
    free = [_at(sides[side], axes.free_dimensions(first, side)) for side in (0, 1)]
    key_side = next((s for s in (1, 0) if set(axes.finest(free[s])) == normalised), None)
    summed = _at(layout, second.node.params["dimension_numbers"][0][second.position])
    if key_side is None or set(axes.finest(summed)) != normalised:
        raise NearMiss("the softmax does not run over the keys")
    (query, q_scale), (key, k_scale) = (
        _scaled_source(reader, View(first.inputs[s], sides[s])) for s in (1 - key_side, key_side)
    )
    logits.scale *= q_scale * k_scale
    value = _source(View(second.node.inputs[1 - second.position], value_layout))
    if any(
        x.value.aval.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
        for x in (query, key, value)
    ):
        raise NearMiss("query, key and value are not all floats of 16 bits or more")

    keys, factors = free[key_side], [*logits.factors, *weights.factors]
    if any(not normalised.isdisjoint(axes_of(factor.expr)) for factor in factors):
        raise NearMiss("a factor differs from key to key")
    terms = [
        [x.expr] if isinstance(x, Bias) else [c.expr for c in x.conditions] for x in logits.terms
    ]
    queries = _query_axis(free[1 - key_side], keys, [expr for term in terms for expr in term])
    if not set(axes.finest(queries)).isdisjoint(axes.all_axes(value_layout)):
        raise NearMiss("each query has values of its own")
    features = (
        _at(left, first.params["dimension_numbers"][0][0]),
        _at(value_layout, axes.free_dimensions(second.node, 1 - second.position)),
    )
    roles = _roles(sides[1 - key_side], free[1 - key_side], (key, value), keys, features, queries)
    masking = plan_masking(reader, logits, weights, roles.scores)
    result = View(second.node.outputs[0], result_layout)
    dtype = _dtype((query, key, value), [first, *(x.node for x in (*before, *after, second))])
    is_coarse = all(is_coarse_precision(x.params["precision"]) for x in (first, second.node))
    precision = "tensorfloat32" if is_coarse else "highest"
    return Match(roles, query, key, value, logits, weights, masking, result, dtype, precision)
