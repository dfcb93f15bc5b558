"""A selection as a bitmap: uint32 [..., G, T, words]. Block e is bit e % 32 of word e // 32."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Selection
from jax_cudnn_fmha._core.repeats import distinct
from jax_cudnn_fmha._core.visibility import indices

WORD = 32


def bitmap_words(selection: Selection, keys: int) -> int:
    return math.ceil(keys / selection.block_size / WORD)


def bitmap_of(selection: Selection, keys: int) -> Array:
    words, entries = bitmap_words(selection, keys), distinct(selection).indices.swapaxes(-3, -2)

    def of_row(blocks: Array) -> Array:
        # No block is named twice, so adding its bit sets it.
        bits = jnp.uint32(1) << (blocks % WORD).astype(jnp.uint32)
        places = jnp.where(blocks < 0, words, blocks // WORD)
        return jnp.zeros(words, jnp.uint32).at[places].add(bits, mode="drop")

    function = of_row
    for _ in entries.shape[:-1]:
        function = jax.vmap(function)
    return function(entries)


def bits_at(bitmap: Array, blocks: Array) -> Array:
    """[..., len(blocks)]: whether each row of a bitmap has these blocks."""
    words = jnp.take(bitmap, blocks // WORD, axis=-1, mode="clip")
    return words >> lax.broadcast_to_rank((blocks % WORD).astype(jnp.uint32), words.ndim) & 1 == 1


def by_head(array: Array, heads: int, axis: int = 1) -> Array:
    """Repeats an axis of groups for their heads. A single group is left to broadcast."""
    if (groups := array.shape[axis]) == 1:
        return array
    # jnp.repeat refuses an axis that Explicit mesh axes split.
    axis %= array.ndim
    shape = *array.shape[: axis + 1], heads // groups, *array.shape[axis + 1 :]
    return lax.collapse(jnp.broadcast_to(jnp.expand_dims(array, axis + 1), shape), axis, axis + 2)


def spelled(selection: Selection, heads: int, keys: int) -> Array:
    """The boolean mask [..., N or 1, T, S] that a selection stands for."""
    kept = bits_at(bitmap_of(selection, keys), indices(keys) // selection.block_size)
    return by_head(kept, heads, -3)
