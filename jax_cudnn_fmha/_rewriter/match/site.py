"""Decides what each axis and operand around a softmax means as attention."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_cudnn_fmha._api.options import is_coarse_precision
from jax_cudnn_fmha._backends.flash.heuristics.sm80 import WIDEST
from jax_cudnn_fmha._core.problem import LARGEST_HEAD, Implementation
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Axis, Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, View, varies, views
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match import chains
from jax_cudnn_fmha._rewriter.match.chains import Chain, Link
from jax_cudnn_fmha._rewriter.match.logits import Logits, read_logits, steps_of
from jax_cudnn_fmha._rewriter.match.masking import Masking, plan_masking
from jax_cudnn_fmha._rewriter.match.options import Options, plan_options
from jax_cudnn_fmha._rewriter.match.probabilities import Probabilities, read_probabilities
from jax_cudnn_fmha._rewriter.match.products import FLOATS, Room, product_of, source
from jax_cudnn_fmha._rewriter.match.roles import Roles, assign_roles, query_axis
from jax_cudnn_fmha._rewriter.match.softmax import Division, Softmax, reduction
from jax_cudnn_fmha._rewriter.match.terms import Bias, Fill


class Settings(NamedTuple):
    compute_dtype: Any = None
    implementation: Implementation = None


class Sinks(NamedTuple):
    expr: Expression
    # The axis along which the sinks are concatenated to the scores.
    columns: Group


@dataclasses.dataclass
class Match:
    """All that `emit` needs to replace one site by the fused call."""

    roles: Roles
    logits: Logits
    probs: Probabilities
    masking: Masking
    options: Options
    sinks: Sinks | None
    value: View
    value_features: Group
    # The result of PV, or that of a late division.
    result: View
    divides_late: bool
    # The dtype of Q, K and V in the model, and that in the fused call.
    own_dtype: Any
    dtype: Any
    # The highest precision that any of the site's matmuls asks for.
    precision: str
    implementation: Implementation

    def _expressions(self) -> Iterator[Expression]:
        for product in self.logits.products:
            yield from (product.query, product.key, *(x.expr for x in product.factors))
        yield from (self.value, *(x.expr for x in self.probs.factors))
        yield from self.masking.expressions()
        if self.options.modifier:
            yield from self.options.modifier[0].tables
        if self.sinks:
            yield self.sinks.expr

    def inputs(self) -> list[Value]:
        return [view.value for expr in self._expressions() for view in views(expr)]


def _dtype(qkv: Sequence[View], path: Sequence[Node]) -> Any:
    """The site's dtype. It has 16 bits only if the site rounds its scores, P or result to those."""
    dtypes = {x.dtype for x in qkv}
    if any(dtype not in FLOATS for dtype in dtypes):
        raise NearMiss("query, key and value are not all floats of 16 bits or more")
    results = (node.outputs[0].aval.dtype for node in path)
    if len(dtypes) == 1 and any(dtype in (jnp.bfloat16, jnp.float16) for dtype in results):
        return dtypes.pop()
    return jnp.dtype(jnp.float64 if jnp.dtype(jnp.float64) in dtypes else jnp.float32)


def _widest(head_size: int, dtype: Any, implementation: Implementation) -> int:
    """The next head size past which some GPU loses a kernel."""
    has_low_limit = dtype.itemsize > 2 or implementation == "cudnn"
    limits = WIDEST // 2 if has_low_limit else WIDEST, WIDEST, LARGEST_HEAD
    return next((limit for limit in limits if head_size <= limit), head_size)


def _sinks(reader: Reader, softmax: Softmax, logits: Layout) -> Sinks | None:
    if softmax.sinks is None or softmax.sinks.size == 0:
        return None
    dimension = softmax.order[softmax.dimensions[0]]
    columns = (Axis(softmax.sinks.shape[dimension]),)
    layout = *logits[:dimension], columns, *logits[dimension + 1 :]
    return Sinks(reader.expression(View(softmax.sinks, layout)), columns)


def _divided(division: Division, product: View, rows: Group) -> View:
    """The result of a late division, checked to use this softmax's sums, whose axes are `rows`."""
    layout = product.layout
    if division.undivided[0] is not product.value:
        raise NearMiss("the softmax's sum divides another product than its own")
    for node in (value.producer for value in division.undivided[1:]):
        layout = axes.after(node, layout) if node else layout
    found = reduction(division.sums, layout, "reduce_sum")
    if found is None or axes.all_axes(found[1]) != axes.finest(rows):
        raise NearMiss("the weighted values are divided by the sums of other rows")
    return View(division.result, layout)


def _roles(
    logits: Logits, value: View, query: Layout, free: Group, keys: Group, sinks: Sinks | None
) -> Roles:
    """The roles of the site's axes. `free` are the axes of the first product's Q that K lacks."""
    by_key = [product.key for product in logits.products]
    terms = [x.expr for x in logits.terms if isinstance(x, Bias)]
    terms += [c.expr for x in logits.terms if isinstance(x, Fill) for c in x.conditions]
    candidates = [axis for axis in free if not any(varies(key, (axis,)) for key in by_key)]
    queries = query_axis(candidates, keys, terms)
    if varies(value, queries):
        raise NearMiss("each query has values of its own")
    if sinks and varies(sinks.expr, queries):
        raise NearMiss("each query has sinks of its own")
    order = tuple(x for group in query for x in group if x not in logits.products[0].features)
    of_sinks = sinks.expr.axes if sinks else ()
    return assign_roles(order, free, queries, keys, [*by_key, value], of_sinks)


def match(
    reader: Reader, settings: Settings, chain: Chain, softmax: Softmax, after: Sequence[Link]
) -> Match:
    chains.check_private(chain, softmax, after)
    qk, (pv, position) = chain.product, after[-1]
    if any(x.size == 0 for x in (*qk.inputs, *pv.inputs)):
        raise NearMiss("the head size is 0")

    left = axes.fresh(qk.inputs[0].shape)
    right, layout = axes.through_product(qk, 0, left)
    steps = [*steps_of(chain.links, layout)]
    layout = steps[-1].after.layout if steps else layout
    sinks, layout = _sinks(reader, softmax, layout), tuple(layout[d] for d in softmax.order)
    normalised = axes.at(layout, softmax.dimensions)
    rows = axes.other_axes(layout, softmax.dimensions)
    probs, layout = read_probabilities(reader, after[:-1], layout)
    value_layout, result_layout = axes.through_product(pv, position, layout)
    result = View(pv.outputs[0], result_layout)
    result = _divided(softmax.division, result, rows) if softmax.division else result

    def is_normalised(group: Group) -> bool:
        return {*axes.finest(group)} == {*axes.finest(normalised)}

    sides = left, right
    free = [axes.at(sides[side], axes.free_dimensions(qk, side)) for side in (0, 1)]
    key_side = next((side for side in (1, 0) if is_normalised(free[side])), None)
    summed = axes.at(layout, pv.params["dimension_numbers"][0][position])
    if key_side is None or not is_normalised(summed):
        raise NearMiss("the softmax does not run over the keys")
    keys, by_query = free[key_side], free[1 - key_side]
    if any(varies(factor.expr, keys) for factor in probs.factors):
        raise NearMiss("a factor of the probabilities differs from key to key")

    product = product_of(reader, qk, sides, key_side)
    value = source(View(pv.inputs[1 - position], value_layout))
    value_features = axes.at(value_layout, axes.free_dimensions(pv, 1 - position))
    path = [qk, *(link.node for link in (*chain.links, *after)), *softmax.nodes]
    own_dtype = _dtype((product.query, product.key, value), path)
    dtype = jnp.dtype(settings.compute_dtype or own_dtype) if own_dtype.itemsize > 2 else own_dtype
    head_size = max(map(axes.size_of, (product.features, value_features)))
    widest = _widest(head_size, dtype, settings.implementation)
    room = Room(query_axis(by_query, keys), keys, own_dtype, widest)
    logits = read_logits(reader, product, steps, chain, room)

    roles = _roles(logits, value, sides[1 - key_side], by_query, keys, sinks)
    masking = plan_masking(reader, logits, probs, roles.scores, softmax.subtracts_maximum)
    options = plan_options(reader, logits.modifier, masking, roles.scores, settings.implementation)
    products = pv, *(x.node for x in logits.products)
    is_coarse = all(is_coarse_precision(x.params["precision"]) for x in products)
    return Match(
        roles=roles,
        logits=logits,
        probs=probs,
        masking=masking,
        options=options,
        sinks=sinks,
        value=value,
        value_features=value_features,
        result=result,
        divides_late=softmax.division is not None,
        own_dtype=own_dtype,
        dtype=dtype,
        precision="tensorfloat32" if is_coarse else "highest",
        implementation=settings.implementation,
    )
