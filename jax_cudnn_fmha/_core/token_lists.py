"""Turns a selection around: for each block of keys, the queries that chose it.

The queries go in chunks, so that a kernel's gathers stay in the L2 cache. Each group and chunk has
one ascending list of uint32 words, and the lists are [..., G, chunks, chunk * count]. An entry's
word has its block in the high bits, and in the low `place_bits` its place in the chunk, which is
`query * count + slot`. An entry of -1, or a repeated one, has all bits set, and so comes last.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Operands, Selection
from jax_cudnn_fmha._core.repeats import distinct

# With so many rows of head size 128, Q, dO and the sums of dQ take half of an H100's L2 cache.
_CHUNK_ROWS, _CHUNK_HEAD_SIZE = 24576, 128
# A chunk grows beyond that until a block's list has about so many rows, which pay for its keys.
_LIST_ROWS = 512
# The forward pass's workspace has a partial result for each of a chunk's rows and entries.
_MOST_PARTIALS = 2**22
# Smaller blocks would leave the tiles of a kernel that goes by keys mostly empty.
SMALLEST_BLOCK = 64
_NO_ENTRY = np.uint32(2**32 - 1)


def selection_of(operands: Operands) -> Selection:
    assert operands.selection
    return operands.selection


def block_count(operands: Operands) -> int:
    return math.ceil(operands.sizes.s / selection_of(operands).block_size)


def packed_heads(operands: Operands) -> int:
    """How many neighbouring query heads share both their keys and their choice."""
    return operands.sizes.n // math.lcm(operands.sizes.k, selection_of(operands).groups)


def place_bits(lists: Array) -> int:
    return (lists.shape[-1] - 1).bit_length()


def chunk_tokens(operands: Operands) -> int:
    """The queries of a chunk. It is 0 if a word cannot hold even one query's entries."""
    (_, t, _, _, _, d, e), count = operands.sizes, selection_of(operands).count
    blocks = block_count(operands)
    rows = max(_CHUNK_ROWS * _CHUNK_HEAD_SIZE // max(d, e), _LIST_ROWS * blocks // count)
    rows = min(rows, _MOST_PARTIALS // count)
    most = min(max(rows // packed_heads(operands), 1), (2**32 >> blocks.bit_length()) // count)
    return most and math.ceil(t / math.ceil(t / most))


def token_lists(operands: Operands) -> Array:
    """The lists of a problem that has a selection, no empty axis, and `chunk_tokens`."""
    indices, chunk = distinct(selection_of(operands)).indices, chunk_tokens(operands)
    *batch, t, groups, count = indices.shape
    edges = [(0, 0)] * (len(batch) + 1) + [(0, -t % chunk), (0, 0)]
    blocks = jnp.pad(indices.swapaxes(-3, -2), edges, constant_values=-1)
    blocks = blocks.reshape(*batch, groups, math.ceil(t / chunk), chunk * count)
    places = lax.broadcasted_iota(jnp.uint32, blocks.shape, blocks.ndim - 1)
    words = blocks.astype(jnp.uint32) << place_bits(blocks) | places
    return lax.sort(jnp.where(blocks < 0, _NO_ENTRY, words), is_stable=False)
