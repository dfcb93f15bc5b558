"""The fused call's Q, K and V, with their scales."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._api.layouts import DENSE
from jax_cudnn_fmha._api.options import HeadScales
from jax_cudnn_fmha._core.problem import wide_dtype
from jax_cudnn_fmha._rewriter.emit.arrays import multiplied, rounded, total, wide
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Read, View, computed, varies
from jax_cudnn_fmha._rewriter.match.caches import in_order
from jax_cudnn_fmha._rewriter.match.matches import Match
from jax_cudnn_fmha._rewriter.match.products import Product
from jax_cudnn_fmha._rewriter.match.terms import Factor

# A float32 query meets a 16-bit cache as two heads: the rounded query, and one that lies this many
# rounding errors further. Interpolating their results gains three bits, which makes TF32's eleven.
_STRETCH = 8


def _side_by_side(arrays: Sequence[Array]) -> Array:
    """Concatenates features, as a sum of padded arrays, which may be sharded differently."""
    if len(arrays) == 1:
        return arrays[0]
    ends = np.cumsum([x.shape[-1] for x in arrays])
    others = [(0, 0)] * (arrays[0].ndim - 1)
    widths = [(end - x.shape[-1], ends[-1] - end) for x, end in zip(arrays, ends, strict=True)]
    return total([jnp.pad(x, [*others, width]) for x, width in zip(arrays, widths, strict=True)])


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
    ones = jnp.ones((1,) * len(layout), wide_dtype(match.dtypes.fused))
    return HeadScales(multiplied(ones, match.logits.scale, factors, read, layout))


def _with_remainder(query: Array, dtype: Any) -> list[Array]:
    """Two arrays of 16 bits whose sum has twice the digits. The first carries the derivatives."""
    first = rounded(query, dtype)
    return [first.astype(dtype), lax.stop_gradient(query - first).astype(dtype)]


def _paired(query: Array, dtype: Any) -> Array:
    """Narrows a query that has each head twice. See `_STRETCH`."""
    is_second = np.arange(query.shape[-2]).reshape(*[1] * (query.ndim - 2), -1, 1) % 2 == 1
    error = lax.stop_gradient(query - rounded(query, dtype))
    return (query + jnp.where(is_second, error * (_STRETCH - 1), 0)).astype(dtype)


def interpolated(rows: Array) -> Array:
    """Joins the results, [..., T, N, size], of the heads that `_paired` made."""
    pairs = wide(rows).reshape(*rows.shape[:-2], -1, 2, rows.shape[-1])
    first, second = pairs[..., 0, :], pairs[..., 1, :]
    return first + jnp.where(jnp.isinf(first), 0, second - first) / _STRETCH


def _arranged(view: View, read: Read, layout: Layout) -> Array:
    return axes.arranged(jnp.asarray(read(view.value)), view.layout, layout, expand=True)


def _query_terms(match: Match, product: Product, read: Read) -> list[Array]:
    """A product's Q in one or two terms, times whatever the call's `scale` leaves out."""
    roles, first, dtypes = match.roles, match.logits.products[0], match.dtypes
    temperature = _temperature(match)
    factors = tuple(x for x in product.factors if not _is_among(x, temperature))
    rest = product.ratio_to(first), factors, read, roles.of_queries()
    query = _arranged(product.query, read, roles.of_queries(product.features))
    if dtypes.pairs_heads:
        return [_paired(multiplied(wide(query), *rest), dtypes.fused)]
    if product._replace(factors=factors).needs_remainder(first, dtypes.own):
        return _with_remainder(multiplied(wide(query), *rest), dtypes.fused)
    return [multiplied(query.astype(dtypes.fused), *rest)]


def _cache_scale(scales: Sequence[Factor], read: Read, layout: Layout) -> Array:
    if len(scales) == 1 and not scales[0].divides:
        return computed(scales[0].expr, read, layout)
    return multiplied(jnp.ones((1,) * len(layout), jnp.float32), 1, scales, read, layout)


def token_arguments(match: Match, read: Read) -> dict[str, Any]:
    products, order = match.logits.products, in_order(match.roles, match.kv_layout)

    def cached(view: View, features: Group, scales: Sequence[Factor]) -> Array:
        array = _arranged(view, read, (*order, features))
        if match.dtypes.keeps_8_bits:
            return array
        return multiplied(array.astype(match.dtypes.fused), 1, scales, read, (*order, ()))

    queries, keys = [], []
    for product in products:
        terms = _query_terms(match, product, read)
        queries += terms
        keys += [cached(product.key, product.features, product.key_scales)] * len(terms)
    arguments: dict[str, Any] = {
        "query": _side_by_side(queries),
        "key": _side_by_side(keys),
        "value": cached(match.value, match.value_features, match.value_scales),
        "scale": _scale(match, read),
    }
    if match.kv_layout != DENSE:
        arguments["kv_layout"] = match.kv_layout
    if match.dtypes.keeps_8_bits:
        arguments["key_scale"] = _cache_scale(products[0].key_scales, read, order)
        arguments["value_scale"] = _cache_scale(match.value_scales, read, order)
    return arguments
