"""The bits of a block mask, straight from a selection's bitmap and without a byte for each score.

As in an MMA accumulator, a mask block's row 16 w + 8 h + r and column 8 g + 2 c + j is bit
16 h + 2 g + j of word (w, r, c).
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._core.bitmaps import WORD, bits_at
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, MASK_BLOCK_WORDS
from jax_cudnn_fmha._core.visibility import indices


def _bits_below(count: Array) -> Array:
    return ~(~jnp.uint32(0) << jnp.clip(count, 0, WORD).astype(jnp.uint32))


def key_words(bitmap: Array, block_size: int, keys: int) -> Array:
    """[..., key blocks, 2]: the rows of a bitmap with a bit for each key, in whole mask blocks."""
    words = math.ceil(keys / MASK_BLOCK) * MASK_BLOCK // WORD
    if block_size == 1:
        result = jnp.pad(bitmap, [(0, 0)] * (bitmap.ndim - 1) + [(0, words - bitmap.shape[-1])])
        return result.reshape(*result.shape[:-1], -1, 2)
    first_key = indices(words) * WORD

    def of_block(step: int) -> Array:
        """The bits that each word gets from the block so many after its first."""
        block = first_key // block_size + step
        start = block * block_size - first_key
        own = _bits_below(jnp.minimum(start, WORD) + block_size) & ~_bits_below(start)
        return jnp.where(bits_at(bitmap, block), lax.broadcast_to_rank(own, bitmap.ndim), 0)

    most_blocks = math.ceil((WORD - math.gcd(WORD, block_size)) / block_size) + 1
    result = functools.reduce(jnp.bitwise_or, map(of_block, range(most_blocks)))
    return result.reshape(*result.shape[:-1], -1, 2)


def _joined(parts: list[Array]) -> Array:
    """The union of arrays [B, G, blocks, blocks, ...], with a block's words along one axis."""
    words = functools.reduce(jnp.bitwise_or, parts)
    return words.reshape(*words.shape[:4], MASK_BLOCK_WORDS)


def query_bits(words: Array) -> Array:
    """With queries as rows, from `key_words` [B, G, query blocks, 64, key blocks, 2]."""
    # The axes after the two blocks are w, r, c, h and the half of the keys.
    words = words.reshape(*words.shape[:3], 4, 2, 8, 1, -1, 2).transpose(0, 1, 2, 7, 3, 5, 6, 4, 8)
    shifts = lax.broadcast_to_rank(2 * jnp.arange(4, dtype=jnp.uint32), 7)

    def byte(h: int, half: int) -> Array:
        pairs = words[..., h, half] >> shifts & 0x03030303
        # The product brings the low two bits of each byte together in the top byte.
        return pairs * np.uint32(0x01041040) >> 24 << 16 * h + 8 * half

    return _joined([byte(h, half) for h, half in np.ndindex(2, 2)])


def key_bits(words: Array) -> Array:
    """With keys as rows, from the same."""
    # The axes after the two blocks are the half of the keys, the rest of (w, r), c, g and j.
    words = words.reshape(*words.shape[:3], 8, 4, 2, -1, 2, 1).transpose(0, 1, 6, 2, 7, 8, 4, 3, 5)
    row = lax.broadcast_to_rank(jnp.arange(16, dtype=jnp.uint32)[:, None], 7)
    shifts = row // 8 * 16 + row % 8

    def pair(g: int, j: int) -> Array:
        both = words[..., g, j] >> shifts
        return (both & 1 | (both & 0x100) << 8) << 2 * g + j

    return _joined([pair(g, j) for g, j in np.ndindex(8, 2)])
