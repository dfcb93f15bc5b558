"""Deals the queries out among devices in chunks of whole tiles, and brings the results back.

A dealt query is no longer at its place, so the band and the query lengths become a `mask_mod` that
reads each query's range of keys. No backend needs to know more.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.block_mask import EMPTY, MASK_BLOCK, kinds_of_ranges, regridded
from jax_cudnn_fmha._core.modifiers.grid import inputs_read, kept_by, modifier_inputs
from jax_cudnn_fmha._core.modifiers.tracing import conjunction, trace_mask_mod
from jax_cudnn_fmha._core.problem import ROW, Arrays, Config, MaskBlocks, Operands, map_arrays
from jax_cudnn_fmha._core.visibility import id_ranges, indices, key_range
from jax_cudnn_fmha._ops.batching import flatten
from jax_cudnn_fmha._ops.sharding import balance
from jax_cudnn_fmha._ops.sharding.choice import is_matrix, is_uneven
from jax_cudnn_fmha._ops.sharding.layout import MeshAxes
from jax_cudnn_fmha._ops.sharding.positions import Problem, with_indices

_TILE = 128
# With at least so many chunks a device, the busiest of 8 stays within 5% of the mean.
_CHUNKS = 16
# A window that is so many times shorter than the sequence leaves the shards even enough.
_NARROW = 8


def pays(config: Config, operands: Operands, devices: int) -> bool:
    """Whether to deal the queries, of which `operands` has one device's shard."""
    if operands.selection:
        return False  # Each query chooses as many keys, and gathering kernels take no mask_mod.
    left, right, tokens = config.left, config.right, operands.sizes.t
    if left is not None and right is not None and _NARROW * (left + right) <= devices * tokens:
        config = config.unbanded()
    # Moving the rows of a bias takes longer than waiting for the busiest device.
    is_heavy = is_matrix(operands.bias) or is_matrix(operands.dropout_mask)
    # These run a mask_mod, or a learned look-up by position, much slower or not at all.
    is_slow = config.implementation == "cudnn" or config.fp8 or bool(config.capture_grads)
    fills_tiles = 2 * tokens >= devices * _TILE
    return is_uneven(config, operands) and fills_tiles and not (is_heavy or is_slow)


def _resized(array: Array, axis: int, size: int) -> Array:
    edges = [(0, (size - array.shape[axis]) * (i == axis), 0) for i in range(array.ndim)]
    return lax.pad(array, array.dtype.type(0), edges)


class Deal(NamedTuple):
    mesh_axes: MeshAxes
    # A device's queries before they were padded to whole rounds, and those in a chunk.
    tokens: int
    chunk: int
    # This device's chunks in the order in which it sends them, an equal number to each device.
    order: Array

    def _exchanged(self, array: Array, axis: int) -> Array:
        return lax.all_to_all(array, self.mesh_axes, axis, axis, tiled=True)

    def _permuted(self, array: Array, axis: int, order: Array) -> Array:
        chunks = array.reshape(*array.shape[:axis], len(order), -1, *array.shape[axis + 1 :])
        return jnp.take(chunks, order, axis, mode="clip").reshape(array.shape)

    def sent(self, array: Array, axis: int, unit: int = 1) -> Array:
        """Deals an array that has an entry along `axis` for each `unit` queries."""
        padded = _resized(array, axis, len(self.order) * self.chunk // unit)
        return self._exchanged(self._permuted(padded, axis, self.order), axis)

    def dealt(self, group: Arrays) -> Arrays:
        def send(array: Array, axes: str) -> Array:
            for letter, unit in ("t", 1), ("r", MASK_BLOCK):
                if (axis := _axis(letter, array, axes)) is not None:
                    return self.sent(array, axis, unit)
            return array

        return map_arrays(send, group)

    def returned(self, group: Arrays) -> Arrays:
        def bring(array: Array, axes: str) -> Array:
            if (axis := _axis("t", array, axes)) is None:
                return array
            home = self._permuted(self._exchanged(array, axis), axis, jnp.argsort(self.order))
            return _resized(home, axis, self.tokens)

        return map_arrays(bring, group)


def _axis(letter: str, array: Array, axes: str) -> int | None:
    """The dimension with that letter, unless the array lacks it or broadcasts along it."""
    if letter not in axes.lower():
        return None
    axis = array.ndim - len(axes) + axes.lower().index(letter)
    return axis if array.shape[axis] > 1 else None


def _deal_for(kinds: Array, mesh_axes: MeshAxes, tokens: int, keys: int) -> Deal:
    """A chunk costs as much as it has tiles that are not empty, in all examples and heads."""
    devices, chunk = lax.axis_size(mesh_axes), _TILE * max(tokens // (_TILE * _CHUNKS), 1)
    rounds = math.ceil(tokens / (devices * chunk))
    kinds = regridded(kinds, (MASK_BLOCK, MASK_BLOCK), (_TILE, _TILE), (tokens, keys))
    by_row = (kinds != EMPTY).sum(axis=(*range(kinds.ndim - 2), -1), dtype=jnp.float32)
    by_row = _resized(by_row, 0, rounds * devices * chunk // _TILE)
    costs = by_row.reshape(rounds, devices, -1).sum(axis=-1)
    picks = balance.deal(lax.all_gather(costs, mesh_axes, tiled=True))
    own = lax.dynamic_slice_in_dim(picks, lax.axis_index(mesh_axes) * rounds, rounds)
    order = own.astype(jnp.int32) + devices * indices(rounds)[:, None]
    return Deal(mesh_axes, tokens, chunk, order.T.ravel())


def _block_mask(operands: Operands, start: Array, stop: Array) -> MaskBlocks:
    """The block mask of the rows' ranges and all other masks."""
    batch, s = operands.query.shape[:-3], operands.sizes.s
    kinds = kinds_of_ranges(start, stop, s).reshape(*batch, 1, -1, math.ceil(s / MASK_BLOCK))
    if operands.segment_ids:
        (low, high), (key_low, key_high) = (id_ranges(x, MASK_BLOCK) for x in operands.segment_ids)
        meet = (low[..., None] <= key_high[..., None, :]) & (
            key_low[..., None, :] <= high[..., None]
        )
        kinds = jnp.where(meet[..., None, :, :], kinds, EMPTY)
    return MaskBlocks(kinds).within(operands.block_mask)


def _with_ranges(config: Config, operands: Operands, ranges: Array) -> Problem:
    """Adds to the `mask_mod` that each row keeps one range of keys. `ranges` is [B, T, 2]."""
    first, batch = ranges[0], operands.query.shape[:-3]
    mask_mod, _ = trace_mask_mod(lambda _, __, q, kv: (first[q, 0] <= kv) & (kv < first[q, 1]))
    inputs = operands.mask_mod or modifier_inputs(operands.scores_shape, ())
    captures: tuple[Array, ...] = (ranges,)
    if config.mask_mod:
        copies = inputs.capture_index.ravel()
        given = tuple(x[copies] if len(x) > 1 else x for x in inputs.captures)
        mask_mod, captures = conjunction((config.mask_mod, given), (mask_mod, captures))
    inputs = inputs._replace(captures=captures, capture_index=indices(len(ranges)).reshape(batch))
    return config.replace(mask_mod=mask_mod), operands._replace(mask_mod=inputs)


def _without_hidden_keys(config: Config, operands: Operands) -> Operands:
    """A `mask_mod` that ignores the query marks padding, but only while it stands alone."""
    if not (config.mask_mod and operands.mask_mod) or ROW in inputs_read(config.mask_mod):
        return operands
    batch, s = operands.query.shape[:-3], operands.sizes.s
    kept = kept_by(config.mask_mod, flatten(operands.mask_mod, batch), indices(1), indices(s))
    is_real = jnp.broadcast_to(kept.any(axis=(1, 2)), (math.prod(batch), s))
    key, value = jax.tree.map(
        lambda x: jnp.where(is_real.reshape(*batch, s, 1, 1), x, 0), (operands.key, operands.value)
    )
    return operands._replace(key=key, value=value)


def deal_out(
    config: Config, operands: Operands, mesh_axes: MeshAxes, has_lengths: bool
) -> tuple[Deal, Problem]:
    """Deals a shard that `at_corner` has placed. Without `has_lengths`, no key is padding."""
    batch, tokens = operands.query.shape[:-3], operands.sizes.t
    edges = key_range(config, flatten(operands, batch), indices(tokens))
    start, stop = (jnp.broadcast_to(x, (math.prod(batch), tokens)) for x in edges)
    blocks = _block_mask(operands, start, stop)
    deal = _deal_for(blocks.kinds, mesh_axes, tokens, operands.sizes.s)
    operands = deal.dealt(_without_hidden_keys(config, operands)._replace(block_mask=blocks))
    lengths = operands.lengths if has_lengths else None
    lengths = lengths and lengths._replace(query=jnp.full_like(lengths.query, operands.sizes.t))
    operands = operands._replace(lengths=lengths, window=None)
    # The modifiers add this device's first row to what they are given.
    first_row = lax.axis_index(mesh_axes) * tokens
    rows = deal.sent(first_row + indices(tokens), 0) - first_row
    problem = with_indices(config, operands, {ROW: rows})
    return deal, _with_ranges(*problem, deal.sent(jnp.stack([start, stop], axis=-1), 1))
