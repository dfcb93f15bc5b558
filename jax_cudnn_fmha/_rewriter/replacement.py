"""Computes a matched site with the fused call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.finite_fill import FiniteFill, attend_with_fill
from jax_cudnn_fmha._core.problem import Config, Implementation, Operands, stats_dtype
from jax_cudnn_fmha._core.visibility import all_visible
from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.absorbed import deviation
from jax_cudnn_fmha._rewriter.axes import Layout
from jax_cudnn_fmha._rewriter.expressions import Condition, View, computed
from jax_cudnn_fmha._rewriter.graph import Value
from jax_cudnn_fmha._rewriter.matching import Match
from jax_cudnn_fmha._rewriter.steps import Bias, Factor, Fill

Read = Callable[[Value], Any]


def _wide(array: Array) -> Array:
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def _promoted(*arrays: Array) -> list[Array]:
    """To one dtype, which strict promotion would not do by itself."""
    dtypes = {x.dtype for x in arrays}
    widest = jnp.float64 if jnp.dtype(jnp.float64) in dtypes else jnp.float32
    return [x.astype(widest) if len(dtypes) > 1 else x for x in arrays]


def _sum(arrays: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, _promoted(*arrays))


def _multiplied(tokens: Array, factors: Sequence[Factor], read: Read, layout: Layout) -> Array:
    result = _wide(tokens) if factors else tokens
    for expr, divides in factors:
        result, factor = _promoted(result, computed(expr, read, layout))
        result = result / factor if divides else result * factor
    return result.astype(tokens.dtype)


def _all_hold(conditions: Sequence[Condition], read: Read, layout: Layout) -> Any:
    masks = [computed(expr, read, layout) == keeps for expr, keeps in conditions]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def _bias(bias: Bias, read: Read, layout: Layout) -> Array:
    array = computed(bias.expr, read, layout)
    return (array if abs(bias.factor) == 1 else _wide(array)) * bias.factor


def _masked_logits(terms: Sequence[Bias | Fill], read: Read, layout: Layout, dtype: Any) -> Array:
    logits = jnp.zeros((1,) * len(layout), dtype)
    for term in terms:
        if isinstance(term, Bias):
            logits += _bias(term, read, layout).astype(dtype)
            continue
        # Rounded like a bias, since a tie between the two decides a row.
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


def _sees_nothing(mask: Any, band: Config | None, operands: Operands) -> Array:
    """[..., T, N, 1]."""
    ones = (1,) * operands.query.ndim
    keep = jnp.ones(ones, bool) if mask is None else mask
    if band is not None:
        visible = all_visible(band, operands)[0, 0]
        keep = keep & visible.reshape(*ones[2:], *visible.shape)
    return ~keep.any(axis=-1).swapaxes(-1, -2)[..., None]


def _for_each_head(array: Array, heads: int, axis: int) -> Array:
    """`jnp.repeat`, which under explicit mesh axes would need to be told the sharding."""
    axis, shape = axis % array.ndim, list(array.shape)
    shape.insert(axis + 1, heads // shape[axis])
    return lax.collapse(jnp.broadcast_to(jnp.expand_dims(array, axis + 1), shape), axis, axis + 2)


def _mean(value: Array, heads: int, dropout_mask: Any, rate: float) -> Array:
    """What a row gets whose scores are all equal."""
    keys = value.shape[-3]
    if dropout_mask is None:
        return _for_each_head(_wide(value).mean(axis=-3, keepdims=True), heads, axis=-2)
    keep = jnp.broadcast_to(dropout_mask, (*dropout_mask.shape[:-1], keys)).astype(value.dtype)
    value = _for_each_head(value, heads, axis=-2)
    return jnp.einsum("...nts,...snd->...tnd", keep, value, precision="highest") / (
        keys * (1 - rate)
    )


def _typed_like(array: Array, aval: Any) -> Array:
    array, own = array.astype(aval.dtype), jax.typeof(array)
    if missing := aval.manual_axis_type.varying - own.manual_axis_type.varying:
        array = lax.pcast(array, tuple(sorted(missing)), to="varying")
    return (
        array
        if own.sharding.spec == aval.sharding.spec
        else jax.sharding.reshard(array, aval.sharding)
    )


def fused(match: Match, read: Read, dtype: Any, implementation: Implementation) -> Array:
    roles, logits, masking = match.roles, match.logits, match.masking

    def tokens(view: View, layout: Layout) -> Array:
        return axes.arranged(
            jnp.asarray(read(view.value)), view.layout, layout, expand=True
        ).astype(dtype)

    out_layout = roles.of_queries(roles.value_features)
    query = tokens(match.query, roles.of_queries(roles.features))
    query = _multiplied(query, logits.factors, read, roles.of_queries(()))
    key = tokens(match.key, roles.of_keys(roles.features))
    value = tokens(match.value, roles.of_keys(roles.value_features))

    biases = [_bias(x, read, roles.scores) for x in masking.biases]
    mask = _all_hold(masking.conditions, read, roles.scores)
    if masking.known is not None:
        mask = masking.known if mask is None else mask & masking.known
    dropout_mask, after = _all_hold(masking.dropout, read, roles.scores), match.weights.scale
    rate = 1 - 1 / after if dropout_mask is not None and 1 <= after < 1e6 else 0.0
    scale = logits.scale * (logits.cap or 1)
    arguments: dict[str, Any] = {
        "query": query,
        "key": key,
        "value": value,
        "bias": _sum(biases) if biases else None,
        "mask": mask,
        "scale": scale,
        "logits_soft_cap": logits.cap,
        "dropout_mask": dropout_mask,
        "dropout_rate": rate,
        "implementation": implementation,
        "precision": match.precision,
        **_band_options(masking.band),
    }
    if terms := masking.masked_logits:
        fill = _masked_logits(terms, read, roles.scores, stats_dtype(Operands(query, key, value)))
        out = attend_with_fill(arguments, FiniteFill(fill, masking.masks_weights, len(terms) > 1))
    else:
        out = dot_product_attention(**arguments)

    if masking.empty_rows != "zero":
        filler: Any = jnp.nan
        if masking.empty_rows != "nan":
            filler = _mean(value, query.shape[-2], dropout_mask, rate)
        if masking.empty_rows == "mean with score gradients":
            filler = _sum([filler, deviation(query, key, value, scale)])
        empty = _sees_nothing(mask, masking.band, Operands(query, key, value))
        out = jnp.where(empty, jnp.asarray(filler, out.dtype), out)
    if not rate and after != 1:
        out = (_wide(out) * after).astype(out.dtype)
    out = _multiplied(out, match.weights.factors, read, roles.of_queries(()))
    result = axes.arranged(out, out_layout, match.result.layout, expand=True)
    return _typed_like(result, match.result.value.aval)
