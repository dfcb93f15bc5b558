"""Brings a `BlockMask` and a `mask_mod` into a call, and has its mask array examined."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._api.arrays import broadcasts
from jax_cudnn_fmha._api.block_masks import BlockMask
from jax_cudnn_fmha._core import jaxprs, problem
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.modifiers.grid import inputs_read, modifier_inputs
from jax_cudnn_fmha._core.modifiers.tracing import Traced, conjunction, trace_for, trace_mask_mod
from jax_cudnn_fmha._core.problem import Config, MaskBlocks, Modifier, Operands
from jax_cudnn_fmha._core.sharding import replicated
from jax_cudnn_fmha._core.sharing import Sharing
from jax_cudnn_fmha._core.visibility import bounds
from jax_cudnn_fmha._dispatch import may_read_bits
from jax_cudnn_fmha._ops.examination import examine_array, examine_rule

Problem = tuple[Config, Operands]


def _with_blocks(operands: Operands, blocks: MaskBlocks) -> Operands:
    return operands._replace(block_mask=blocks.within(operands.block_mask))


def with_predicate(config: Config, operands: Operands, traced: Traced) -> Problem:
    if config.mask_mod and operands.mask_mod:
        earlier = tuple(x.squeeze(0) for x in operands.mask_mod.captures)
        traced = conjunction((config.mask_mod, earlier), traced)
    mask_mod, captures = traced
    operands = operands._replace(mask_mod=modifier_inputs(operands.scores_shape, captures))
    return config.replace(mask_mod=mask_mod), operands


def _reach(config: Config, operands: Operands) -> int:
    """How far from its query's row a key may lie, by the static window."""
    _, t, s, *_ = operands.sizes
    is_moved = config.bottom_right and (t != s or operands.lengths is not None)
    return problem.UNBOUNDED if is_moved else max(bounds(config))


def with_mask_mod(config: Config, operands: Operands, function: Any) -> Problem:
    shape, sharding = operands.scores_shape, jax.typeof(operands.query).sharding
    traced, reach = trace_for(function, shape), _reach(config, operands)
    blocks = examine_rule(function, traced, shape, reach, config.implementation, sharding)
    return with_predicate(config, _with_blocks(operands, blocks), traced)


def _check_predicate(
    mask_mod: Modifier,
    captures: tuple[Array, ...],
    made_for: tuple[int, ...],
    shape: tuple[int, ...],
) -> None:
    """A mask_mod's block mask holds only for the indices at which it was examined."""
    own, full = ((math.prod(x[:-3]), *x[-3:]) for x in (made_for, shape))
    names = enumerate(("batch", "head", "q_index", "kv_index"), problem.BATCH)
    for (place, name), size, wanted in zip(names, own, full, strict=True):
        if place in inputs_read(mask_mod) and size != wanted:
            raise ValueError(
                f"this BlockMask was made for shape {made_for}, and its mask_mod reads {name}, so "
                f"it does not serve [..., N, T, S] = {shape}."
            )
    traced_with = [jaxprs.type_of(x).shape for x in mask_mod.jaxpr.invars[problem.FIRST_CAPTURE :]]
    if traced_with != [x.shape for x in captures]:
        raise ValueError(
            "the arrays that this BlockMask's mask_mod reads have other shapes than it was made "
            "for. Call block_mask inside the vmap or shard_map that holds the attention."
        )


def _block_predicate(blocks: Array, block_size: Pair, batch: tuple[int, ...]) -> Traced:
    own, table = blocks.shape[:-3], replicated(blocks)
    table = table.reshape(math.prod(own), *table.shape[-3:])
    examples = jax.device_put(Sharing(batch, own).copies) if len(table) > 1 else None

    def keeps(batch: Array, head: Array, q_index: Array, kv_index: Array) -> Array:
        indices = head, q_index // block_size[0], kv_index // block_size[1]
        # An axis that broadcasts is not read, so that the kernels treat its entries alike.
        rest = (x if size > 1 else 0 for x, size in zip(indices, table.shape[1:], strict=True))
        return table[0 if examples is None else examples[batch], *rest]

    return trace_mask_mod(keeps)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _with_leading_axes(arrays: Any, own: int, wanted: int) -> Any:
    """Adds or drops axes of size 1 in front."""
    ones = (1,) * (wanted - own)
    return jax.tree.map(lambda x: x.reshape(ones + x.shape[max(own - wanted, 0) :]), arrays)


def with_block_mask(config: Config, operands: Operands, mask: BlockMask) -> Problem:
    (blocks, array, captures), (_, block_size, mask_mod) = mask.tree_flatten()
    shape = operands.scores_shape
    if not broadcasts(mask.shape, shape):
        raise ValueError(
            f"this BlockMask was made for shape {mask.shape}, which does not broadcast to "
            f"[..., N, T, S] = {shape}."
        )
    if mask_mod is not None:
        _check_predicate(mask_mod, captures, mask.shape, shape)
    if 0 in shape:
        return config, operands
    blocks, array = _with_leading_axes((blocks, array), blocks.kinds.ndim, len(shape))
    operands = _with_blocks(operands, blocks)
    if mask_mod is not None:
        return with_predicate(config, operands, (mask_mod, tuple(map(jnp.asarray, captures))))
    if block_size == (1, 1):
        return config, operands._replace(mask=array)
    return with_predicate(config, operands, _block_predicate(array, block_size, shape[:-3]))


def with_examined_array(config: Config, operands: Operands) -> Operands:
    """Adds the mask array's block mask. Call it under jit, which drops that work if unused."""
    if operands.mask is None or operands.has_mask_bits or not may_read_bits(config, operands):
        return operands
    return _with_blocks(operands, examine_array(operands.mask))
