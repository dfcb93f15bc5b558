"""What the model gives a row without keys, where the fused call gives 0."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.finite_fill import share_of_keys
from jax_cudnn_fmha._api.options import HeadScales
from jax_cudnn_fmha._core.problem import Config, Operands, wide_dtype
from jax_cudnn_fmha._core.visibility import all_visible
from jax_cudnn_fmha._ops.higher_order import Point
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._rewriter.match.masking import Masking


def sees_nothing(mask: Any, band: Config | None, operands: Operands) -> Array:
    """[..., T, N, 1]: whether the mask and the band leave a row no key."""
    ones = (1,) * operands.query.ndim
    keep = jnp.ones(ones, bool) if mask is None else mask
    if band is not None:
        visible = all_visible(band, operands)[0, 0]
        keep = keep & visible.reshape(*ones[2:], *visible.shape)
    return ~keep.any(axis=-1).swapaxes(-1, -2)[..., None]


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


def filler(masking: Masking, arguments: Mapping[str, Any]) -> Any:
    """What rows without keys get, given the fused call's arguments. It broadcasts to the output."""
    query, key, value, sinks = (arguments[name] for name in ("query", "key", "value", "sinks"))
    if sinks is not None:
        sinks = lax.broadcast_to_rank(sinks[:, None], query.ndim)
    if masking.empty_rows == "nan":
        return jnp.nan if sinks is None else jnp.where(sinks == -jnp.inf, jnp.nan, 0)
    mean = _mean(value, query.shape[-2], arguments["dropout_mask"], arguments["dropout_rate"])
    mean = mean.astype(wide_dtype(value.dtype))
    if masking.empty_rows == "mean with score gradients":
        query, scale = with_constant_scale(query, arguments["scale"])
        mean = mean + _deviation(query, key, value, scale)
    if sinks is None:
        return mean
    # A sink takes all the probability, unless it is switched off by a number as low as the fill.
    return mean * share_of_keys(masking.fill, sinks.astype(mean.dtype), math.log(key.shape[-3]))
