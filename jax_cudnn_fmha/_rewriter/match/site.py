"""Decides what each axis and operand around a softmax means as attention."""

import math
from collections.abc import Sequence
from typing import Any

from jax_cudnn_fmha._api.layouts import DENSE
from jax_cudnn_fmha._api.options import is_coarse_precision
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Axis, Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import View, varies
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match import caches, chains
from jax_cudnn_fmha._rewriter.match.chains import Chain, Link
from jax_cudnn_fmha._rewriter.match.logits import Logits, read_logits, steps_of
from jax_cudnn_fmha._rewriter.match.masking import NeedsABranch, Use, plan_masking
from jax_cudnn_fmha._rewriter.match.matches import Match, Settings
from jax_cudnn_fmha._rewriter.match.options import plan_options
from jax_cudnn_fmha._rewriter.match.probabilities import read_probabilities
from jax_cudnn_fmha._rewriter.match.products import product_of, source
from jax_cudnn_fmha._rewriter.match.roles import Roles, assign_roles, query_axis
from jax_cudnn_fmha._rewriter.match.softmax import Division, Softmax, reduction
from jax_cudnn_fmha._rewriter.match.statistics import Sinks, check_order, read_statistics
from jax_cudnn_fmha._rewriter.match.terms import Bias, Fill
from jax_cudnn_fmha._rewriter.match.tokens import Found, Tokens, read_tokens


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
    logits: Logits, tokens: Tokens, query: Layout, free: Group, sinks: Sinks | None
) -> Roles:
    """The roles of the site's axes. `free` are the axes of the first product's Q that K lacks."""
    by_key, value, keys = [x.key for x in logits.products], tokens.value, tokens.room.keys
    terms = [x.expr for x in logits.terms if isinstance(x, Bias)]
    terms += [c.expr for x in logits.terms if isinstance(x, Fill) for c in x.conditions]
    candidates = [axis for axis in free if not any(varies(key, (axis,)) for key in by_key)]
    order = tuple(x for group in query for x in group if x not in logits.products[0].features)

    def is_group(axis: Axis) -> bool:
        """Whether it looks like a group of heads, which as queries would have to be transposed."""
        is_last = all(x in free for x in order[order.index(axis) :])
        is_alike = is_last and axis.size <= 16 and not any(varies(x, (axis,)) for x in terms)
        return is_alike or bool(sinks and varies(sinks.expr, (axis,)))

    if tokens.is_cache:
        # With one query, its group of heads may be the largest axis.
        candidates = [axis for axis in candidates if not is_group(axis)]
    queries = query_axis(candidates, keys, terms)
    if varies(value, queries):
        raise NearMiss("each query has values of its own")
    if sinks and varies(sinks.expr, queries):
        raise NearMiss("each query has sinks of its own")
    of_sinks = sinks.expr.axes if sinks else ()
    return assign_roles(order, free, queries, keys, [*by_key, value], of_sinks)


def _key_side(free: Sequence[Group], normalised: Group, summed: Group) -> int:
    """Which operand of QK holds the keys, given each one's own axes and those that PV sums."""
    if {*axes.finest(summed)} != (keys := {*axes.finest(normalised)}):
        raise NearMiss("the softmax does not run over the keys")
    for side in 1, 0:
        if {*axes.finest(free[side])} == keys:
            return side
    raise NearMiss("the scores are no product of queries and keys, but a projection of one array")


def _check_occupancy(roles: Roles, dtype: Any, head_size: int) -> None:
    """Refuses few tiles of queries over many keys, where two plain GEMMs fill the GPU better."""
    *others, queries, keys = map(axes.size_of, roles.scores)
    tiles = math.prod(others) * math.ceil(queries / 128)
    if keys < 1024 or tiles >= 40:
        return
    # For wide heads the scores are small beside the GEMMs, so splitting the keys does not catch up.
    if head_size > 256 and queries > 128:
        raise NearMiss(f"at head size {head_size}, its {tiles} tiles of queries are faster unfused")
    # Above 32 queries, the float32 kernels do not split the keys.
    if dtype.itemsize > 2 and queries > 32 and keys >= 8 * queries:
        raise NearMiss(
            f"in {dtype}, its {tiles} tiles of queries would leave most of the GPU idle. "
            "Pass compute_dtype to narrow it"
        )


def match(
    reader: Reader, settings: Settings, chain: Chain, softmax: Softmax, after: Sequence[Link]
) -> Match:
    qk, (pv, position) = chain.product, after[-1]
    if any(x.size == 0 for x in (*qk.inputs, *pv.inputs)):
        raise NearMiss("the head size is 0")
    left = axes.fresh(qk.inputs[0].shape)
    right, layout = axes.through_product(qk, 0, left)
    scores, steps = View(qk.outputs[0], layout), [*steps_of(chain.links, layout)]
    layout = steps[-1].after.layout if steps else layout
    sinks, layout = _sinks(reader, softmax, layout), tuple(layout[d] for d in softmax.order)
    statistics = read_statistics(reader, softmax, scores, steps, sinks)
    maxima = [x.path for x in statistics.maxima.values()] if statistics else []
    chains.check_private(chain, softmax, after, maxima)
    if maxima and settings.implementation == "cudnn":
        raise NearMiss("the largest logits are used elsewhere too, and cuDNN does not give them")
    sinks = None if softmax.unnormalised else sinks

    normalised = axes.at(layout, softmax.dimensions)
    rows = axes.other_axes(layout, softmax.dimensions)
    probs, layout = read_probabilities(reader, after[:-1], layout)
    value_layout, result_layout = axes.through_product(pv, position, layout)
    result = View(pv.outputs[0], result_layout)
    result = _divided(softmax.division, result, rows) if softmax.division else result
    sides = left, right
    free = [axes.at(sides[side], axes.free_dimensions(qk, side)) for side in (0, 1)]
    summed = axes.at(layout, pv.params["dimension_numbers"][0][position])
    key_side = _key_side(free, normalised, summed)
    keys, by_query = free[key_side], free[1 - key_side]

    values = View(pv.inputs[1 - position], value_layout)
    value_features = axes.at(value_layout, axes.free_dimensions(pv, 1 - position))
    path = [qk, *(link.node for link in (*chain.links, *after)), *softmax.nodes]
    found = Found(product_of(reader, qk, sides, key_side), source(values), value_features, path)
    sequences = query_axis(by_query, keys), keys
    tokens = read_tokens(reader, settings, found, sequences, probs, result.value)
    logits = read_logits(reader, tokens.product, steps, chain, tokens.room)
    roles, kv_layout = _roles(logits, tokens, sides[1 - key_side], by_query, sinks), DENSE
    if tokens.is_cache and len(logits.products) == 1:
        arrays = (tokens.product.key, tokens.product.features), (tokens.value, value_features)
        is_plain = not (logits.terms or logits.modifier or sinks or probs.conditions)
        roles, kv_layout = caches.as_it_lies(roles, arrays, is_plain)
        caches.check_whole(tokens.value, values.value)
    _check_occupancy(roles, tokens.dtypes.fused, axes.size_of(value_features))
    if tokens.dtypes.pairs_heads:
        roles = roles._replace(group=(*roles.group, Axis(2)))

    use = Use(
        subtracts_maximum=softmax.subtracts_maximum or bool(softmax.unnormalised),
        has_statistics=bool(statistics),
        is_unnormalised=bool(softmax.unnormalised),
        is_step=caches.is_step(roles.scores, tokens.is_cache),
        skips_tiles=settings.implementation != "cudnn",
    )
    try:
        masking = plan_masking(reader, logits, probs, roles.scores, use)
    except NeedsABranch:
        if settings.implementation == "cudnn":
            raise
        # In a score_mod, fills skip no tiles, but are exact in every row.
        logits = read_logits(reader, tokens.product, steps, chain, tokens.room, hides=False)
        masking = plan_masking(reader, logits, probs, roles.scores, use)
    if use.is_step and use.is_unnormalised and (masking.biases or logits.modifier):
        raise NeedsABranch
    options = plan_options(reader, logits.modifier, masking, roles.scores, settings.implementation)
    products = pv, *(x.node for x in logits.products)
    is_coarse = all(is_coarse_precision(x.params["precision"]) for x in products)
    site = Match(
        roles=roles,
        logits=logits,
        probs=probs,
        masking=masking,
        options=options,
        value=tokens.value,
        value_features=value_features,
        result=result,
        dtypes=tokens.dtypes,
        settings=settings._replace(accurate_grad=settings.accurate_grad or tokens.is_widened),
        precision="tensorfloat32" if is_coarse else "highest",
        sinks=sinks,
        statistics=statistics,
        divides_late=softmax.division is not None,
        value_scales=tokens.value_scales,
        kv_layout=kv_layout,
    )
    if statistics:
        check_order(statistics, site.inputs())
    return site
