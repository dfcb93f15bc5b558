"""A row whose scores are all absorbed by a huge fill that is added to them.

It averages the values, but its derivatives still flow through the equal scores.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._core.problem import Operands, wide_dtype
from jax_cudnn_fmha._ops.higher_order import Point
from jax_cudnn_fmha._ops.manual_axes import vary_together


def _to_first_order(scale: float, query: Array, key: Array, value: Array) -> Array:
    """In linear time."""
    centred = lax.stop_gradient(value - value.mean(axis=-3, keepdims=True))
    moments = jnp.einsum("...skd,...ske->...kde", key, centred) * (scale / key.shape[-3])
    moments = jnp.repeat(moments, query.shape[-2] // key.shape[-2], axis=-3)
    return jnp.einsum("...tnd,...nde->...tne", query, moments)


def _to_any_order(scale: float, query: Array, key: Array, value: Array) -> Array:
    """Attention over scores of zero that move as the products of query and key do."""
    fixed_query, fixed_key = lax.stop_gradient((query, key))
    query = jnp.concatenate([query - fixed_query, fixed_query], axis=-1)
    key = jnp.concatenate([key, key - fixed_key], axis=-1)
    centred = value - value.mean(axis=-3, keepdims=True)
    return dot_product_attention(query, key, centred, scale=scale, implementation="xla")


@dataclasses.dataclass(frozen=True)
class _Deviation:
    scale: float

    def __call__(self, _: str, order: int, *tokens: Array) -> list[Array]:
        return [(_to_first_order if order == 1 else _to_any_order)(self.scale, *tokens)]


def deviation(query: Array, key: Array, value: Array, scale: float) -> Array:
    """Zero, with the derivatives of what such a row gets beyond the mean."""

    @jax.custom_jvp
    def zeros(query: Array, _: Array, value: Array) -> Array:
        rows = jnp.zeros_like(query[..., :1])
        return jnp.broadcast_to(rows, (*query.shape[:-1], value.shape[-1]))

    @zeros.defjvp
    def jvp(tokens: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result = zeros(*tokens)
        return result, Point(_Deviation(scale), tokens, [result]).pushed(tangents)[0]

    (operands,) = vary_together(Operands(query, key, value))
    return zeros(*(x.astype(wide_dtype(x.dtype)) for x in operands.qkv))
