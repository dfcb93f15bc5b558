"""Trades each device's shard of the sequence for a share of the heads, and back."""

from typing import Any

import jax
from jax import Array, lax

from jax_cudnn_fmha._context.layout import Layout
from jax_cudnn_fmha._context.tokens import TOKENS
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._ops.sharding.layout import mesh_axes_of
from jax_cudnn_fmha._ops.sharding.shard import own_groups, with_groups


def _traded(array: Array, axis_name: Any, split: int, joined: int) -> Array:
    return lax.all_to_all(array, axis_name, array.ndim + split, array.ndim + joined, tiled=True)


def by_heads(operands: Operands, layout: Layout) -> Operands:
    """Turns a shard of the sequence with all heads into the whole of it with some heads."""
    (_, _, _, n, k, *_), axis_name, devices = operands.sizes, layout.axis_name, layout.devices
    if n % devices or k % devices:
        raise ValueError(
            f'strategy="all_to_all" gives each of the {devices} devices along {axis_name!r} an '
            f"equal share of the heads, so {devices} must divide both the {n} query heads and the "
            f'{k} key/value heads. Use strategy="ring", or repeat the key/value heads.'
        )
    tokens, _ = vary_together(Operands(operands.query, operands.key, operands.value), layout.rank)
    query, key, value = jax.tree.map(
        lambda x: layout.in_sequence(_traded(x, axis_name, TOKENS + 1, TOKENS)),
        (tokens.query, tokens.key, tokens.value),
    )
    segment_ids = jax.tree.map(lambda x: layout.gathered(x, -1), operands.segment_ids)
    operands = operands._replace(query=query, key=key, value=value, segment_ids=segment_ids)
    if (selection := operands.selection) is None:
        return operands
    own = own_groups(mesh_axes_of(axis_name), n // devices, n // selection.groups, selection.groups)
    return with_groups(operands._replace(selection=jax.tree.map(layout.gathered, selection)), own)


def by_tokens(array: Array, layout: Layout) -> Array:
    """The inverse of `by_heads`, for one array [..., T, N, size]."""
    return _traded(layout.by_device(array), layout.axis_name, TOKENS, TOKENS + 1)
