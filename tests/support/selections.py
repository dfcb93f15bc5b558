"""Draws selections, spells them as masks in NumPy, and holds calls with them against the oracle."""

import math

import numpy as np

import jax_cudnn_fmha as fmha


def spell(indices, block_size, heads, keys):
    """The mask [..., N, T, S] that indices [..., T, G, count] stand for."""
    indices = np.asarray(indices)
    names = indices[..., None] == np.arange(math.ceil(keys / block_size))
    by_key = names.any(axis=-2)[..., np.arange(keys) // block_size]
    return np.repeat(by_key, heads // indices.shape[-2], axis=-2).swapaxes(-3, -2)


def draw_indices(shape, block_size, keys, seed=0):
    """Indices [..., T, G, count] with repeats, entries that name no key, and empty rows.

    If there are several blocks, no query chooses one of them, which the checks then fill with NaN.
    """
    rng, blocks = np.random.default_rng([seed, *shape]), math.ceil(keys / block_size)
    indices = rng.integers(0, blocks, shape)
    indices = np.where(rng.random(shape) < 0.15, indices[..., :1], indices)
    is_void = (rng.random(shape) < 0.1) | (rng.random((*shape[:-1], 1)) < 0.08)
    is_void |= (indices == rng.integers(blocks)) & (blocks > 1)
    voids = rng.choice([-1, -1, -7, blocks, blocks + 32, -(2**31), 2**31 - 1], shape)
    return np.where(is_void, voids, indices).astype(np.int32)


def _attention(block_size, function):
    def attention(*arrays, indices, mask=None, **options):
        return function(*arrays, mask=fmha.key_selection(indices, block_size=block_size), **options)

    return attention


def selecting(indices, block_size, query, key, function=fmha.dot_product_attention):
    """A function for the checks of compare.py and smooth.py, and the options to give them.

    The function attends under the selection, while the oracle sees the mask that it spells.
    """
    mask = spell(indices, block_size, query.shape[-2], key.shape[-3])
    return _attention(block_size, function), {"indices": indices, "mask": mask}
