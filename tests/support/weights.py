"""Holds the results of `return_weights` against the oracle's softmax."""

import functools
import math

import jax
import numpy as np

import jax_cudnn_fmha as fmha
from tests.support import oracle
from tests.support.compare import check_derived, check_forward, split_options, spoil_primals
from tests.support.selections import selecting


def _probabilities(primals, options, rounded):
    """[..., N, T, S]. They are the logsumexp's gradient by a bias."""
    query, key, value, *bias = primals
    zeros = np.zeros((*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3]))
    cotangents = np.zeros((*query.shape[:-1], value.shape[-1])), np.ones(query.shape[:-1])
    return oracle.attention((query, key, value, zeros, *bias), cotangents, options, rounded)[5]


def _by_entry(probabilities, indices, block_size):
    *batch, _, t, s = probabilities.shape
    blocks, groups = math.ceil(s / block_size), indices.shape[-2]
    padded = np.pad(probabilities, [(0, 0)] * (len(batch) + 2) + [(0, -s % block_size)])
    sums = padded.reshape(*batch, groups, -1, t, blocks, block_size).sum(axis=(-4, -1))
    indices = np.broadcast_to(indices, (*batch, *indices.shape[-3:]))
    counts = np.zeros(indices.shape, bool)
    for row in np.ndindex(indices.shape[:-1]):
        counts[row][np.unique(indices[row], return_index=True)[1]] = True
    counts &= (indices >= 0) & (indices < blocks)
    found = np.take_along_axis(sums.swapaxes(-3, -2), np.where(counts, indices, 0), axis=-1)
    return np.where(counts, found, 0)


def check_weights(
    query, key, value, indices, block_size=1, *, attention=fmha.dot_product_attention, **options
):
    """Checks the output and the weights, with NaN in padding and unchosen keys. Returns those.

    `value` may be None, with the option `value_size`.
    """
    function, given = selecting(indices, block_size, query, key, attention)
    options |= given
    arrays, static = split_options(options)
    tokens = query, key, key[..., : options["value_size"]] if value is None else value
    *spoiled, values = spoil_primals(tokens, options)
    function = jax.jit(functools.partial(function, return_weights=True, **static))
    out, *_, weights = jax.device_get(
        function(*spoiled, None if value is None else values, **arrays)
    )

    primals = *tokens, *[options.get("bias")] * ("bias" in options)

    def expected(rounded):
        return _by_entry(_probabilities(primals, options, rounded), indices, block_size)

    check_forward([out], primals, options)
    check_derived("weights", weights, query.dtype, expected)
    assert weights.dtype == np.float32
    is_hidden = _by_entry(np.float32(options["mask"]), indices, block_size) == 0
    assert not weights[is_hidden].any(), "an entry that names no key has weight"
    return weights
