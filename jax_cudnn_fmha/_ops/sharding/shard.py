"""Runs one device's part of a pass, with the collectives around it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.block_mask import FULL, MASK_BLOCK, Pair, block_counts
from jax_cudnn_fmha._core.partials import Partial, merge_across
from jax_cudnn_fmha._core.problem import (
    Config,
    Gradients,
    MaskBlocks,
    MaskSource,
    Operands,
    Outputs,
    Weights,
    map_arrays,
    wide_dtype,
)
from jax_cudnn_fmha._core.remainder import rounded
from jax_cudnn_fmha._core.seeds import with_derived_seed
from jax_cudnn_fmha._core.sinks import after_sinks
from jax_cudnn_fmha._core.token_lists import selection_of
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._ops import on_device
from jax_cudnn_fmha._ops.sharding import dealing
from jax_cudnn_fmha._ops.sharding.layout import Layout, MeshAxes
from jax_cudnn_fmha._ops.sharding.positions import at_corner

# Runs a pass on one device. It takes the config, and then the groups of arrays.
Run = Callable[..., Any]


def own_groups(sharing: MeshAxes, heads: int, group: int, at_hand: int) -> Array | None:
    """Which of the groups at hand this device's query heads belong to, if not all.

    A group is a key/value head or a selection's, and serves `group` heads. The devices along
    `sharing` have the same groups at hand, and `heads` query heads each.
    """
    if not sharing or at_hand == 1:
        return None
    # Where a group straddles two devices, it is repeated to keep the groups equal.
    firsts = jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)
    return (lax.axis_index(sharing) * heads + firsts) // group


def _own_kv_heads(layout: Layout, whole: Operands, shard: Operands) -> Array | None:
    sharing, group = layout.heads[len(layout.kv_heads) :], whole.sizes.n // max(whole.sizes.k, 1)
    return own_groups(sharing, shard.sizes.n, group, shard.sizes.k)


def _own_choices(layout: Layout, whole: Operands, shard: Operands) -> Array | None:
    """Which of a selection's groups at hand this device's query heads follow, if not all."""
    if not (whole.selection and shard.selection):
        return None
    sharing, group = layout.heads[len(layout.groups) :], whole.sizes.n // whole.selection.groups
    return own_groups(sharing, shard.sizes.n, group, shard.selection.groups)


def with_groups(operands: Operands, own: Array | None) -> Operands:
    """Leaves a selection with the groups that `own_groups` names."""
    if own is None:
        return operands

    def picked(array: Array, axes: str) -> Array:
        return jnp.take(array, own, axis=axes.index("j") - len(axes), mode="clip")

    return operands._replace(selection=map_arrays(picked, selection_of(operands)))


def _as_read(layout: Layout, own_heads: Array | None, array: Array, axes: str) -> Array:
    """Gathers keys or values, and picks the heads that this device reads."""
    if layout.gathered and "sk" in axes:
        array = lax.all_gather(array, layout.gathered, axis=array.ndim - 3, tiled=True)
    if own_heads is None or "k" not in axes.lower():
        return array
    return jnp.take(array, own_heads, axis=axes.lower().index("k") - len(axes), mode="clip")


def _first(axes: MeshAxes, tokens: int) -> Array:
    return lax.axis_index(axes) * tokens if axes else jnp.int32(0)


def _own_blocks(blocks: MaskBlocks, corner: tuple[Array, Array], size: Pair) -> MaskBlocks:
    """Spells out a shard's part of the diagonals, which every device holds whole."""
    rows, columns = (
        first // MASK_BLOCK + indices(count)
        for first, count in zip(corner, block_counts(size), strict=True)
    )
    near = blocks._replace(kinds=jnp.full_like(blocks.kinds[..., :1, :1], FULL))
    return MaskBlocks(near.at(rows[:, None], columns[None])).within(blocks._replace(diagonals=None))


def _in_place(
    platform: str, layout: Layout, whole: Operands, run: Run, config: Config, *groups: Any
) -> Any:
    """Runs a part of the queries against a part of the keys, each at its place in the sequence."""
    (operands, *rest), (_, t, s, *_) = groups, groups[0].sizes
    deals = layout.queries and dealing.pays(config, operands, whole.sizes.t // t)
    corner = _first(layout.queries, t), _first(layout.keys, s)
    config, operands = at_corner(config, operands, whole.sizes, *corner)
    if operands.block_mask and not layout.splits_blocks:
        operands = on_device.examined_again(platform, config, operands)
    elif operands.block_mask and operands.block_mask.diagonals is not None:
        operands = operands._replace(block_mask=_own_blocks(operands.block_mask, corner, (t, s)))
    if layout.keys and rest:
        config = config.replace(part_of_softmax=True)
    if not deals:
        return run(config, operands, *rest)
    deal, problem = dealing.deal_out(config, operands, layout.queries, whole.lengths is not None)
    return deal.returned(run(*problem, *map(deal.dealt, rest)))


def _merged(config: Config, part: Outputs, axes: MeshAxes) -> Outputs:
    outputs = merge_across(Partial.of(part), axes).outputs
    if config.keeps_remainder:
        return rounded(config, outputs, part.out.dtype)
    return outputs._replace(out=outputs.out.astype(part.out.dtype))


def _summed(
    layout: Layout, whole: Operands, shard: Operands, own_heads: Array | None, parts: Gradients
) -> Gradients:
    """Sums each gradient over the devices that share its primal. The transpose of `_as_read`."""

    def total(part: Array, axes: str, whole: Any, primal: Array) -> Array:
        wide, is_of_keys = part.astype(wide_dtype(part.dtype)), "sk" in axes
        if is_of_keys and own_heads is not None:
            shape = *part.shape[:-2], *primal.shape[-2:]
            wide = jnp.zeros(shape, wide.dtype).at[..., own_heads, :].add(wide)
        if is_of_keys and layout.gathered:
            wide = lax.psum_scatter(
                wide, layout.gathered, scatter_dimension=wide.ndim - 3, tiled=True
            )
        return lax.psum(wide, layout.shared_along(whole, axes)).astype(part.dtype)

    def of_capture(part: Array) -> Array:
        return lax.psum(part.astype(wide_dtype(part.dtype)), layout.mesh_axes).astype(part.dtype)

    sums = map_arrays(total, parts, whole, shard)
    return sums._replace(captures=jax.tree.map(of_capture, parts.captures))


def _over_heads(layout: Layout, shard: Operands, own: Array | None, part: Weights) -> Weights:
    """Sums the weights over the devices that have heads of the same group."""
    sums = part.sums
    if own is not None:
        sums = jnp.zeros(selection_of(shard).indices.shape, sums.dtype).at[..., own, :].add(sums)
    return Weights(lax.psum(sums, layout.heads[len(layout.groups) :]))


def on_shard(
    platform: str,
    layout: Layout,
    whole: Operands | MaskSource,
    run: Run,
    config: Config,
    shard: Any,
    *rest: Any,
) -> Any:
    """Runs one device's part of a pass. Of `whole`, only the shapes are read."""
    if isinstance(whole, MaskSource):
        return run(config, shard)
    own_heads, own_choices = _own_kv_heads(layout, whole, shard), _own_choices(layout, whole, shard)
    part = with_groups(shard, own_choices)
    if shard.dropout_seed is not None and (axes := layout.shared_along(whole.dropout_seed, "g.")):
        part = with_derived_seed(part, lax.axis_index(axes))
    if layout.keys:
        part = part._replace(sinks=None)  # They count once, after the merge.
    as_read = functools.partial(_as_read, layout, own_heads)
    if layout.queries or layout.keys:
        run = functools.partial(_in_place, platform, layout, whole, run)
    result = run(config, *(map_arrays(as_read, group) for group in (part, *rest)))
    if isinstance(result, Gradients):
        return _summed(layout, whole, shard, own_heads, result)
    if isinstance(result, Weights):
        return _over_heads(layout, shard, own_choices, result)
    return after_sinks(_merged(config, result, layout.keys), shard.sinks) if layout.keys else result
