"""What the model gives a row without keys, where the fused call gives 0."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.even_rows import with_even_rows
from jax_cudnn_fmha._api.finite_fill import may_get_weight, share_of_keys
from jax_cudnn_fmha._api.keys_and_values import with_dense_keys
from jax_cudnn_fmha._api.layouts import arranged
from jax_cudnn_fmha._api.options import HeadScales
from jax_cudnn_fmha._api.rows import Rows, attend_rows
from jax_cudnn_fmha._core.kv_cache import dequantised
from jax_cudnn_fmha._core.problem import Config, Operands, wide_dtype
from jax_cudnn_fmha._core.visibility import all_visible
from jax_cudnn_fmha._ops.higher_order import Point
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.match.masking import Masking
from jax_cudnn_fmha._rewriter.match.matches import Match


def true_tokens(arguments: Mapping[str, Any]) -> Operands:
    """The call's Q, K and V in the default order, times their scales. That may copy a cache."""
    return dequantised(arranged(with_dense_keys(arguments, arguments["query"])))


def without_keys(masking: Masking, sinks: Array | None, lse: Array) -> Array:
    """[..., T, N]: the rows without keys, except where a sink outweighs the fill and 0 is right."""
    if sinks is None:
        return lse == -jnp.inf
    by_head = lax.broadcast_to_rank(sinks.astype(lse.dtype), lse.ndim)
    return (lse <= by_head) & may_get_weight(masking.fill, lse)


def _sees_nothing(mask: Any, band: Config | None, operands: Operands) -> Array:
    """[..., T, N]: whether the mask and the band leave a row no key."""
    ones = (1,) * operands.query.ndim
    keep = jnp.ones(ones, bool) if mask is None else mask
    if band is not None:
        visible = all_visible(band, operands)[0, 0]
        keep = keep & visible.reshape(*ones[2:], *visible.shape)
    return ~keep.any(axis=-1).swapaxes(-1, -2)


def for_each_head(array: Array, heads: int, axis: int) -> Array:
    """Repeats KV heads up to `heads`. On explicit mesh axes, `jnp.repeat` would need a sharding."""
    axis, shape = axis % array.ndim, list(array.shape)
    shape.insert(axis + 1, heads // shape[axis])
    return lax.collapse(jnp.broadcast_to(jnp.expand_dims(array, axis + 1), shape), axis, axis + 2)


def _mean(value: Array, heads: int, dropout_mask: Any, rate: float) -> Array:
    """The output of a row whose logits are all equal: the mean of the values, after dropout."""
    keys = value.shape[-3]
    if dropout_mask is None:
        mean = value.mean(axis=-3, keepdims=True, dtype=wide_dtype(value.dtype))
        return for_each_head(mean, heads, axis=-2)
    keep = jnp.broadcast_to(dropout_mask, (*dropout_mask.shape[:-1], keys)).astype(value.dtype)
    value = for_each_head(value, heads, axis=-2)
    total = jnp.einsum("...nts,...snd->...tnd", keep, value, precision="highest")
    return total / (keys * (1 - rate))


def _to_first_order(scale: float, query: Array, key: Array, value: Array) -> Array:
    """A function with the first derivatives of `_to_any_order`, which takes only linear time."""
    centred = lax.stop_gradient(value - value.mean(axis=-3, keepdims=True))
    moments = jnp.einsum("...skd,...ske->...kde", key, centred) * (scale / key.shape[-3])
    moments = jnp.repeat(moments, query.shape[-2] // key.shape[-2], axis=-3)
    return jnp.einsum("...tnd,...nde->...tne", query, moments)


def _to_any_order(scale: float, query: Array, key: Array, value: Array) -> Array:
    """Attention to the centred values, with scores that are 0 but have the derivatives of QK."""
    fixed_query, fixed_key = lax.stop_gradient((query, key))
    query = jnp.concatenate([query - fixed_query, fixed_query], axis=-1)
    key = jnp.concatenate([key, key - fixed_key], axis=-1)
    centred = value - value.mean(axis=-3, keepdims=True)
    return dot_product_attention(query, key, centred, scale=scale, implementation="xla")


@dataclasses.dataclass(frozen=True)
class _Deviation:
    scale: float

    def __call__(self, _: str, order: int, *qkv: Array) -> list[Array]:
        return [(_to_first_order if order == 1 else _to_any_order)(self.scale, *qkv)]


def with_constant_scale(query: Array, scale: float | HeadScales) -> tuple[Array, float]:
    """Q and a scalar scale. A scale for each head is folded into Q, which is widened for it."""
    if not isinstance(scale, HeadScales):
        return query, scale
    return query.astype(scale.values.dtype) * scale.values[..., None, :, None], 1.0


def _deviation(query: Array, key: Array, value: Array, scale: float) -> Array:
    """Zero, with the derivatives that flow through scores which a huge added fill absorbs."""

    @jax.custom_jvp
    def zeros(query: Array, _: Array, value: Array) -> Array:
        rows = jnp.zeros_like(query[..., :1])
        return jnp.broadcast_to(rows, (*query.shape[:-1], value.shape[-1]))

    @zeros.defjvp
    def jvp(qkv: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result = zeros(*qkv)
        return result, Point(_Deviation(scale), qkv, [result]).pushed(tangents)[0]

    (operands,) = vary_together(Operands(query, key, value))
    return zeros(*(x.astype(wide_dtype(x.dtype)) for x in operands.qkv))


def _filler(masking: Masking, arguments: Mapping[str, Any]) -> Any:
    """What rows without keys get, given the fused call's arguments. It broadcasts to the output."""
    query, sinks = arguments["query"], arguments["sinks"]
    if sinks is not None:
        sinks = lax.broadcast_to_rank(sinks[:, None], query.ndim)
    if masking.empty_rows == "nan":
        return jnp.nan if sinks is None else jnp.where(sinks == -jnp.inf, jnp.nan, 0)
    _, key, value = true_tokens(arguments).qkv
    mean = _mean(value, query.shape[-2], arguments["dropout_mask"], arguments["dropout_rate"])
    mean = mean.astype(wide_dtype(value.dtype))
    if masking.empty_rows == "mean with score gradients":
        query, scale = with_constant_scale(query, arguments["scale"])
        mean = mean + _deviation(query, key, value, scale)
    if sinks is None:
        return mean
    # A sink takes all the probability, unless it is switched off by a number as low as the fill.
    return mean * share_of_keys(masking.fill, sinks.astype(mean.dtype), math.log(key.shape[-3]))


def _with_statistics(rows: Rows, fill: float, keys: int, is_empty: Array | None = None) -> Rows:
    """In a row without keys, every logit is the fill."""
    if rows.largest is None or rows.log_sum is None or fill == -math.inf:
        return rows
    is_empty = rows.largest == -jnp.inf if is_empty is None else is_empty
    log_sum = jnp.where(is_empty, math.log(keys), rows.log_sum)
    return rows._replace(largest=jnp.where(is_empty, fill, rows.largest), log_sum=log_sum)


def attend_evened(match: Match, arguments: Mapping[str, Any]) -> Rows:
    """A call whose kernels average the values in rows without keys, so that no branch is needed."""
    sinks, fill, keys = arguments["sinks"], match.masking.fill, axes.size_of(match.roles.keys)
    evened, is_empty = with_even_rows({**arguments, "mask": jnp.asarray(arguments["mask"])})
    if sinks is None and not (match.statistics or match.dtypes.keeps_8_bits):
        return Rows(dot_product_attention(**evened))
    # The kernels would weigh a sink against logits of 0, where the model has the fill.
    rows, _ = attend_rows(
        evened if sinks is None else evened | {"sinks": None, "return_residual": True}
    )
    if sinks is not None and rows.largest is not None and rows.log_sum is not None:
        sinks = lax.broadcast_to_rank(sinks[:, None], rows.out.ndim).astype(rows.largest.dtype)
        share = jax.nn.sigmoid((rows.largest - sinks) + rows.log_sum)
        share = jnp.where(is_empty[..., None], share_of_keys(fill, sinks, math.log(keys)), share)
        rows = rows._replace(out=(rows.out.astype(share.dtype) * share).astype(rows.out.dtype))
    return _with_statistics(rows, fill, keys, is_empty[..., None])


def filled(match: Match, arguments: Mapping[str, Any], rows: Rows, empty: Array | None) -> Rows:
    """The rows as the model has them. `empty` is [..., T, N], or None to read it from the mask."""
    masking, operands = match.masking, with_dense_keys(arguments, arguments["query"])
    rows = _with_statistics(rows, masking.fill, operands.sizes.s)
    if masking.empty_rows in ("zero", "evened"):
        return rows
    flags = _sees_nothing(arguments["mask"], masking.band, operands) if empty is None else empty
    filler = jnp.asarray(_filler(masking, arguments), rows.out.dtype)
    return rows._replace(out=jnp.where(flags[..., None], filler, rows.out))
