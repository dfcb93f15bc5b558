"""The adapters that give a selection to dense kernels, as a mask array or as a `mask_mod`."""

import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._backends.shared.dense_mask import keys_kept_by_rule
from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._backends.shared.selection_bits import key_bits, key_words, query_bits
from jax_cudnn_fmha._core.bitmaps import WORD, bitmap_of, bitmap_words, bits_at, by_head, spelled
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, block_counts, regridded
from jax_cudnn_fmha._core.modifiers.grid import modifier_inputs
from jax_cudnn_fmha._core.modifiers.tracing import conjunction, trace_mask_mod
from jax_cudnn_fmha._core.problem import Config, MaskBlocks, Operands
from jax_cudnn_fmha._core.token_lists import block_count, selection_of
from jax_cudnn_fmha._core.visibility import indices

Problem = tuple[Config, Operands]


def mask_shape(operands: Operands) -> tuple[int, int, int, int]:
    """The shape of the array that the selection spells."""
    b, t, s, n, *_ = operands.sizes
    return b, 1 if selection_of(operands).groups == 1 else n, t, s


def bitmap_size(operands: Operands) -> int:
    """The words of the selection's bitmap."""
    selection = selection_of(operands)
    return math.prod(selection.indices.shape[:-1]) * bitmap_words(selection, operands.sizes.s)


def _in_row_blocks(bitmap: Array) -> Array:
    """[B, G, query blocks, 64, words]. Padding repeats the last query, so it alters no kind."""
    edges = [(0, 0), (0, 0), (0, -bitmap.shape[2] % MASK_BLOCK), (0, 0)]
    return jnp.pad(bitmap, edges, "edge").reshape(
        *bitmap.shape[:2], -1, MASK_BLOCK, bitmap.shape[3]
    )


def _over_rows(combine: Callable[[Array, Array], Array], rows: Array) -> Array:
    """Combines each block's 64 rows. On a mesh, XLA could not lower a bitwise reduction."""
    while (half := rows.shape[3] // 2) > 0:
        rows = combine(rows[:, :, :, :half], rows[:, :, :, half:])
    return rows[:, :, :, 0]


def _block_mask(operands: Operands, rows: Array) -> MaskBlocks:
    """The kinds and the real keys, from the result of `_in_row_blocks`."""
    (_, t, s, n, *_), size = operands.sizes, selection_of(operands).block_size
    blocks = indices(block_count(operands))
    by_any, by_all = (bits_at(_over_rows(x, rows), blocks) for x in (operator.or_, operator.and_))
    kinds = by_any.astype(jnp.int8) + by_all.astype(jnp.int8)
    kinds = regridded(kinds, (MASK_BLOCK, size), (MASK_BLOCK, MASK_BLOCK), (t, s))
    kinds = jnp.broadcast_to(kinds, (*kinds.shape[:2], *block_counts((t, s))))
    real_keys = jnp.take(by_any.any(axis=(1, 2)), indices(s) // size, axis=1, mode="clip")
    return MaskBlocks(by_head(kinds, n), real_keys=real_keys)


def _as_array(operands: Operands) -> Operands:
    assert operands.mask is None, "a call has a selection or a mask array"
    _, _, s, n, *_ = operands.sizes
    return operands._replace(mask=spelled(selection_of(operands), n, s), selection=None)


@rewriting
def selection_as_array(config: Config, operands: Operands) -> Problem:
    return config, _as_array(operands)


@rewriting
def selection_as_bits(config: Config, operands: Operands) -> Problem:
    """As an array with its block mask. XLA drops the array, and the bits, that no kernel reads."""
    selection, (_, _, s, n, *_) = selection_of(operands), operands.sizes
    rows = _in_row_blocks(bitmap_of(selection, s))
    words = key_words(rows, selection.block_size, s)
    # Without a barrier, XLA could compute a group's words again for each of its heads.
    of_queries, of_keys = (
        by_head(lax.optimization_barrier(bits(words)), n) for bits in (query_bits, key_bits)
    )
    blocks = _block_mask(operands, rows)._replace(query_bits=of_queries, key_bits=of_keys)
    return config, _as_array(operands)._replace(block_mask=blocks.within(operands.block_mask))


def _with_rule(config: Config, operands: Operands, bitmap: Array) -> Problem:
    """Has the mask_mod, or a new one, keep only what the bitmap names."""
    inputs = operands.mask_mod or modifier_inputs(operands.scores_shape, ())
    if is_ragged := operands.query_starts is not None:
        # A ragged token's row is the sum of a modifier's two indices, of which `batch` starts at 0.
        inputs = inputs._replace(batch_index=jnp.zeros_like(inputs.batch_index))
    size, heads = selection_of(operands).block_size, operands.sizes.n // bitmap.shape[1]
    # A modifier's head index counts the heads of all devices, and the bitmap has only this one's.
    example, first_head = bitmap[0], inputs.head_index[0, 0]

    def keeps(batch: Array, head: Array, query: Array, key: Array) -> Array:
        query = batch + query if is_ragged else query
        group = (head - first_head) // heads if len(example) > 1 else 0
        # Unsigned, the divisions are shifts, and neighbouring keys visibly share their word.
        block = lax.div(key.astype(jnp.uint32), np.uint32(size))
        place = (
            jnp.asarray(x, jnp.uint32) for x in (group, query, lax.div(block, np.uint32(WORD)))
        )
        word = lax.dynamic_slice(example, [*place], (1, 1, 1))[0, 0, 0]
        return word >> (block & WORD - 1) & 1 == 1

    mask_mod, read = trace_mask_mod(keeps)
    captures = tuple(bitmap if x.ndim else x[None] for x in read)
    if config.mask_mod:
        # The bitmap has a copy for each example, so any array that has copies needs as many.
        given = tuple(x[inputs.capture_index] if len(x) > 1 else x for x in inputs.captures)
        mask_mod, captures = conjunction((config.mask_mod, given), (mask_mod, captures))
    inputs = inputs._replace(captures=captures, capture_index=indices(len(bitmap)))
    return config.replace(mask_mod=mask_mod), operands._replace(mask_mod=inputs, selection=None)


@rewriting
def selection_as_mask_mod(config: Config, operands: Operands) -> Problem:
    """As a mask_mod that reads the bitmap, and a mask by key, which says what is padding."""
    if operands.selection is None:
        return config, operands  # Blockwise, as cuDNN's run-time fallback, gets an array instead.
    bitmap = bitmap_of(operands.selection, operands.sizes.s)
    blocks = _block_mask(operands, _in_row_blocks(bitmap))
    is_real = blocks.real_keys
    assert is_real is not None
    if (by_rule := keys_kept_by_rule(config, operands)) is not None:
        is_real &= by_rule
    blocks = blocks._replace(real_keys=None).within(operands.block_mask)
    operands = operands._replace(mask=is_real[:, None, None], block_mask=blocks)
    return _with_rule(config, operands, bitmap)


@rewriting
def paged_selection_as_mask_mod(config: Config, operands: Operands) -> Problem:
    """Over pages, a mask_mod needs no block mask, and what it hides may hold anything."""
    return _with_rule(config, operands, bitmap_of(selection_of(operands), operands.sizes.s))
