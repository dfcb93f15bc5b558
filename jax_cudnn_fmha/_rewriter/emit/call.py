"""Computes a matched site with the fused call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.finite_fill import FiniteFill, attend_with_fill, may_get_weight
from jax_cudnn_fmha._api.options import HeadScales
from jax_cudnn_fmha._core.problem import Config, Operands, wide_dtype
from jax_cudnn_fmha._rewriter.emit import empty_rows, finite_fills, modifiers
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Read, View, all_of, computed, varies
from jax_cudnn_fmha._rewriter.match.formulas import Formula
from jax_cudnn_fmha._rewriter.match.masking import Masking
from jax_cudnn_fmha._rewriter.match.products import Product
from jax_cudnn_fmha._rewriter.match.site import Match
from jax_cudnn_fmha._rewriter.match.terms import Bias, Factor, Term


def _wide(array: Array) -> Array:
    return array.astype(wide_dtype(array.dtype))


def _promoted(*arrays: Array) -> list[Array]:
    """The arrays in one dtype. The cast is explicit, so that it works under strict promotion."""
    dtypes = {x.dtype for x in arrays}
    widest = jnp.float64 if jnp.dtype(jnp.float64) in dtypes else jnp.float32
    return [x.astype(widest) if len(dtypes) > 1 else x for x in arrays]


def _sum(arrays: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, _promoted(*arrays))


def _multiplied(
    array: Array, number: float, factors: Sequence[Factor], read: Read, layout: Layout
) -> Array:
    if number == 1 and not factors:
        return array
    result = _wide(array) if number == 1 else _wide(array) * number
    for expr, divides in factors:
        result, factor = _promoted(result, computed(expr, read, layout))
        result = result / factor if divides else result * factor
    return result.astype(array.dtype)


def _all_hold(conditions: Sequence[Condition], read: Read, layout: Layout) -> Any:
    expr = all_of(conditions)
    return expr and computed(expr, read, layout)


def _bias(bias: Bias, read: Read, layout: Layout) -> Array:
    array = computed(bias.expr, read, layout)
    return (array if abs(bias.factor) == 1 else _wide(array)) * bias.factor


def _masked_logits(terms: Sequence[Term], read: Read, layout: Layout, dtype: Any) -> Array:
    logits = jnp.zeros((1,) * len(layout), dtype)
    for term in terms:
        if isinstance(term, Bias):
            logits += _bias(term, read, layout).astype(dtype)
            continue
        # The fill is rounded as a bias is, since a tie between the two can decide a row.
        fill = jnp.full_like(logits, term.value / term.factor) * term.factor
        if term.conditions:
            logits = jnp.where(_all_hold(term.conditions, read, layout), logits, fill)
        elif term is terms[0]:
            logits = fill
    return logits


def _band_options(band: Config | None) -> dict[str, Any]:
    if band is None:
        return {}
    alignment = "bottom_right" if band.bottom_right else "top_left"
    return {"local_window_size": (band.left, band.right), "causal_alignment": alignment}


def _typed_like(array: Array, aval: Any) -> Array:
    array, own = array.astype(aval.dtype), jax.typeof(array)
    if missing := aval.manual_axis_type.varying - own.manual_axis_type.varying:
        array = lax.pcast(array, tuple(sorted(missing)), to="varying")
    is_placed = own.sharding.spec == aval.sharding.spec
    return array if is_placed else jax.sharding.reshard(array, aval.sharding)


def _side_by_side(arrays: Sequence[Array]) -> Array:
    """Concatenates features, as a sum of padded arrays, which may be sharded differently."""
    if len(arrays) == 1:
        return arrays[0]
    ends = np.cumsum([x.shape[-1] for x in arrays])
    others = [(0, 0)] * (arrays[0].ndim - 1)
    widths = [(end - x.shape[-1], ends[-1] - end) for x, end in zip(arrays, ends, strict=True)]
    return _sum([jnp.pad(x, [*others, width]) for x, width in zip(arrays, widths, strict=True)])


def _temperature(match: Match) -> list[Factor]:
    """The factors that all products share, and that are the same for all queries."""
    first, *others = match.logits.products
    shared = (x for x in first.factors if all(_is_among(x, y.factors) for y in others))
    return [x for x in shared if not varies(x.expr, match.roles.queries)]


def _is_among(factor: Factor, factors: Sequence[Factor]) -> bool:
    return any(factor is x for x in factors)


def _scale(match: Match, read: Read) -> float | HeadScales:
    """The call's `scale`, with any temperature in it. Folded into Q, that would be rounded."""
    if not (factors := _temperature(match)):
        return match.logits.scale
    layout = (*match.roles.batch, match.roles.heads)
    ones = jnp.ones((1,) * len(layout), wide_dtype(match.dtype))
    return HeadScales(_multiplied(ones, match.logits.scale, factors, read, layout))


def _with_remainder(wide: Array, dtype: Any) -> list[Array]:
    """Two arrays of 16 bits whose sum has twice the digits. The first carries the derivatives."""
    # XLA may drop a cast to 16 bits and back.
    rounded = lax.reduce_precision(wide, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return [rounded.astype(dtype), lax.stop_gradient(wide - rounded).astype(dtype)]


def _qkv(match: Match, read: Read) -> dict[str, Array]:
    roles, products, temperature = match.roles, match.logits.products, _temperature(match)

    def operand(view: View, layout: Layout) -> Array:
        array = axes.arranged(jnp.asarray(read(view.value)), view.layout, layout, expand=True)
        return array.astype(match.dtype)

    def query_terms(product: Product) -> list[Array]:
        """A product's Q in one or two terms, times whatever the call's `scale` leaves out."""
        factors = tuple(x for x in product.factors if not _is_among(x, temperature))
        rest = product.ratio_to(products[0]), factors, read, roles.of_queries()
        query = operand(product.query, roles.of_queries(product.features))
        if product._replace(factors=factors).needs_remainder(products[0], match.own_dtype):
            return _with_remainder(_multiplied(_wide(query), *rest), match.dtype)
        return [_multiplied(query, *rest)]

    queries, keys = [], []
    for product in products:
        terms = query_terms(product)
        queries += terms
        keys += [operand(product.key, roles.of_keys(product.features))] * len(terms)
    value = operand(match.value, roles.of_keys(match.value_features))
    return {"query": _side_by_side(queries), "key": _side_by_side(keys), "value": value}


def _sinks(match: Match, read: Read) -> Array | None:
    if match.sinks is None:
        return None
    layout = match.roles.heads, match.sinks.columns
    sinks = _wide(computed(match.sinks.expr, read, layout))
    sinks = jnp.broadcast_to(sinks, [*map(axes.size_of, layout)])
    return sinks[:, 0] if sinks.shape[1] == 1 else jax.nn.logsumexp(sinks, axis=1)


def _mask(match: Match, read: Read) -> Any:
    mask = match.options.mask
    if mask is None or isinstance(mask, Formula):
        return None
    return mask if isinstance(mask, np.ndarray) else computed(mask, read, match.roles.scores)


def _arguments(match: Match, read: Read) -> dict[str, Any]:
    """The keyword arguments of `dot_product_attention` for this site."""
    scores, after = match.roles.scores, match.probs.scale
    biases = [_bias(x, read, scores) for x in match.options.biases]
    dropout_mask = _all_hold(match.masking.dropout, read, scores)
    return {
        **_qkv(match, read),
        **_band_options(match.masking.band),
        "bias": _sum(biases) if biases else None,
        "mask": _mask(match, read),
        "mask_mod": modifiers.mask_mod(match.options, read, scores),
        "score_mod": modifiers.score_mod(match.options, read, scores),
        "sinks": _sinks(match, read),
        "scale": _scale(match, read),
        "logits_soft_cap": match.logits.cap,
        "dropout_mask": dropout_mask,
        "dropout_rate": 1 - 1 / after if dropout_mask is not None and 1 <= after < 1e6 else 0.0,
        "implementation": match.implementation,
        "precision": match.precision,
    }


def _fill_beside_biases(match: Match, read: Read) -> FiniteFill:
    """The `FiniteFill` of a site whose biases may be as low as its fill."""
    masking, terms = match.masking, match.masking.masked_logits
    first_bias = len(terms) - len(masking.biases)
    # A second path to a learned bias would add zeros to its gradient in every call.
    precedes_bias = first_bias > 0 and all(isinstance(x, Bias) for x in terms[first_bias:])
    own = terms[:first_bias] if precedes_bias else terms
    return FiniteFill(
        _masked_logits(own, read, match.roles.scores, wide_dtype(match.dtype)),
        masking.masks_weights,
        precedes_bias=precedes_bias,
        empty_rows=len(terms) > 1 or None,
    )


def _without_keys(masking: Masking, sinks: Array | None, lse: Array) -> Array:
    """[..., T, N]: the rows without keys, except where a sink outweighs the fill and 0 is right."""
    if sinks is None:
        return lse == -jnp.inf
    by_head = lax.broadcast_to_rank(sinks.astype(lse.dtype), lse.ndim)
    return (lse <= by_head) & may_get_weight(masking.fill, lse)


def _attend(match: Match, read: Read, arguments: dict[str, Any]) -> Array:
    masking, empty = match.masking, None
    # Only the logsumexp shows which rows a modifier hides entirely.
    has_modifier = arguments["mask_mod"] or arguments["score_mod"]
    if masking.masked_logits:
        out = attend_with_fill(arguments, _fill_beside_biases(match, read)).out
    elif fill := finite_fills.reachable_fill(masking, arguments, read, match.roles.scores):
        out, is_low, lse = attend_with_fill(arguments, fill)
        empty = (_without_keys(masking, arguments["sinks"], lse) & ~is_low)[..., None]
    elif has_modifier and masking.empty_rows != "zero":
        out, lse = dot_product_attention(**arguments, return_residual=True)
        empty = _without_keys(masking, arguments["sinks"], lax.stop_gradient(lse))[..., None]
    else:
        out = dot_product_attention(**arguments)
    if masking.empty_rows == "zero":
        return out
    if empty is None:
        operands = Operands(arguments["query"], arguments["key"], arguments["value"])
        empty = empty_rows.sees_nothing(arguments["mask"], masking.band, operands)
    return jnp.where(empty, jnp.asarray(empty_rows.filler(masking, arguments), out.dtype), out)


def fused(match: Match, read: Read) -> Array:
    roles, arguments = match.roles, _arguments(match, read)
    out = _attend(match, read, arguments)
    number = 1 if arguments["dropout_rate"] else match.probs.scale
    out = _multiplied(out, number, match.probs.factors, read, roles.of_queries())
    layout = roles.of_queries(match.value_features)
    result = axes.arranged(out, layout, match.result.layout, expand=True)
    return _typed_like(result, match.result.value.aval)
