"""A mask that has been examined, for all the layers that share it."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.arrays import checked_array
from jax_cudnn_fmha._api.options import static_integers
from jax_cudnn_fmha._api.selections import KeySelection
from jax_cudnn_fmha._core.block_mask import (
    EMPTY,
    MASK_BLOCK,
    Pair,
    block_counts,
    kinds_of,
    regridded,
)
from jax_cudnn_fmha._core.modifiers.tracing import trace_for
from jax_cudnn_fmha._core.problem import MaskBlocks, Modifier
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._ops.examination import examine_array, examine_rule

# How a picture draws empty, partial and full blocks, and the most rows or columns that it has.
_SHADES, _PICTURE_SIZE = ("· ", "░░", "██"), 32


class Arrays(NamedTuple):
    blocks: MaskBlocks
    # The array that was given, as [..., N, rows, columns], or else the mask_mod's captures.
    array: Array | None = None
    captures: tuple[Array, ...] = ()


class Static(NamedTuple):
    # For a mask array this is only [T, S], so that vmap and shard_map may change its other axes.
    shape: tuple[int, ...]
    block_size: Pair = (1, 1)
    mask_mod: Modifier | None = None


@jax.tree_util.register_pytree_node_class
class BlockMask:
    """What `block_mask` returns: a pytree to pass as `mask=`. `print` draws it."""

    __slots__ = "_arrays", "_static"
    _arrays: Arrays
    _static: Static

    def __init__(self) -> None:
        raise TypeError("a BlockMask comes from jax_cudnn_fmha.block_mask.")

    def tree_flatten(self) -> tuple[Arrays, Static]:
        return self._arrays, self._static

    @classmethod
    def tree_unflatten(cls, static: Static, arrays: Any) -> Self:
        mask = object.__new__(cls)
        mask._arrays, mask._static = Arrays(*arrays), static
        return mask

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the boolean array that it stands for."""
        if self._arrays.array is None:
            return self._static.shape
        return *self._arrays.array.shape[:-2], *self._static.shape

    @property
    def density(self) -> Array:
        """The share of its 64 x 64 tiles that are not empty."""
        return _density(self._arrays.blocks, self._static.shape[-1])

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape})"

    def __str__(self) -> str:
        kinds = self._arrays.blocks.kinds
        if isinstance(kinds, jax.core.Tracer) or not isinstance(kinds, jax.Array | np.ndarray):
            return repr(self)
        picture = _picture(self._arrays.blocks, self.shape)
        return "\n".join([f"{self!r}, density {self.density:.1%}", *picture])


@functools.partial(jax.jit, static_argnums=1)
def _density(blocks: MaskBlocks, keys: int) -> Array:
    kinds, columns = blocks.kinds, blocks.kinds.shape[-1]
    if blocks.diagonals is not None:
        kinds, columns = blocks.diagonals, math.ceil(keys / MASK_BLOCK)
    total = max(math.prod(kinds.shape[:-1]) * columns, 1)
    return (kinds != EMPTY).sum(dtype=jnp.float32) / float(total)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _coarse(blocks: MaskBlocks, size: Pair, side: int) -> Array:
    rows, columns = map(indices, block_counts(size))
    kinds = blocks.at(rows[:, None], columns[None])
    return regridded(kinds, (MASK_BLOCK, MASK_BLOCK), (side, side), size)


def _picture(blocks: MaskBlocks, shape: tuple[int, ...]) -> list[str]:
    if blocks.kinds.size == 0:
        return []
    t, s = shape[-2:]
    side = MASK_BLOCK * math.ceil(max(t, s) / MASK_BLOCK / _PICTURE_SIZE)
    kinds = jax.device_get(blocks._replace(query_bits=None, key_bits=None))
    first = jax.device_put(jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:])[0], kinds))
    coarse = jax.device_get(_coarse(first, (t, s), side))
    rows = np.broadcast_to(coarse, (math.ceil(t / side), math.ceil(s / side)))
    which = " of the first example and head" * (blocks.kinds.size > first.kinds.size)
    legend = f"{side} x {side} scores{which}: {_SHADES[2]} all kept, {_SHADES[1]} some, · none"
    return [*("".join(_SHADES[kind] for kind in row).rstrip() for row in rows), legend]


def _block_size(given: Any) -> Pair:
    sizes = static_integers("block_size", given, "an int or a pair", least=1, counts=(1, 2))
    return sizes[0], sizes[-1]


def _shape(given: Any) -> tuple[int, ...]:
    form = "(B or 1, N or 1, T, S)"
    shape = static_integers("shape", given, form, least=0, counts=range(2, sys.maxsize))
    return (1, *shape) if len(shape) == 2 else shape


def _of_predicate(function: Callable[..., Any], shape: tuple[int, ...]) -> BlockMask:
    mask_mod, captures = trace_for(function, shape)
    blocks = examine_rule(function, (mask_mod, captures), shape)
    return BlockMask.tree_unflatten(Static(shape, mask_mod=mask_mod), (blocks, None, captures))


def _tokens_of(blocks: tuple[int, ...], block_size: Pair, shape: tuple[int, ...] | None) -> Pair:
    if shape is None:
        return blocks[-2] * block_size[0], blocks[-1] * block_size[1]
    wanted = *shape[:-2], *(math.ceil(shape[i] / block_size[i]) for i in (-2, -1))
    pairs = zip(reversed(blocks), reversed(wanted), strict=False)
    if any(own not in (1, full) and (i < 2 or full != 1) for i, (own, full) in enumerate(pairs)):
        raise ValueError(
            f"for shape {shape} and block_size {block_size}, mask must broadcast to {wanted}; "
            f"got {blocks}."
        )
    return shape[-2], shape[-1]


_kinds_of_blocks = jax.jit(kinds_of, static_argnums=(1, 2))


def _of_array(array: Array, block_size: Pair, shape: tuple[int, ...] | None) -> BlockMask:
    array = array.reshape((1,) * (3 - array.ndim) + array.shape)
    size = _tokens_of(array.shape, block_size, shape)
    if block_size == (1, 1):
        blocks = examine_array(array)
    else:
        blocks = MaskBlocks(_kinds_of_blocks(array, block_size, size))
    return BlockMask.tree_unflatten(Static(size, block_size), (blocks, array, ()))


def block_mask(
    mask: ArrayLike | Callable[[Array, Array, Array, Array], ArrayLike],
    *,
    shape: tuple[int, ...] | None = None,
    block_size: int | tuple[int, int] = 1,
) -> BlockMask:
    """Finds a mask's empty and full tiles once, for all the calls that get it as `mask=`.

    It runs on the device, also under `jit` and `vmap`.

    Args:
      mask: booleans that broadcast to `[..., N, T, S]`, or a `mask_mod`. True keeps.
      shape: `(B or 1, N or 1, T, S)`. A `mask_mod` needs it, with the full size of each axis whose
        index it reads. With `block_size` it crops a last partial block.
      block_size: each entry of the array stands for so many queries and keys, as an int or a pair.
        No dense mask is built.
    """
    sizes, full = _block_size(block_size), None if shape is None else _shape(shape)
    if isinstance(mask, BlockMask):
        raise TypeError("block_mask takes an array or a mask_mod; this is a BlockMask already.")
    if isinstance(mask, KeySelection):
        raise TypeError("block_mask takes an array or a mask_mod. Pass a KeySelection as mask=.")
    if not callable(mask):
        return _of_array(checked_array("mask", mask, jnp.bool_), sizes, full)
    if full is None:
        raise ValueError("for a mask_mod, block_mask needs shape=(B or 1, N or 1, T, S).")
    if sizes != (1, 1):
        raise ValueError("block_size is for arrays: a mask_mod gets the indices of single tokens.")
    return _of_predicate(mask, full)
