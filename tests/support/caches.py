"""Turns dense keys and values into caches whose unused parts are as bad as allowed."""

import functools

import jax
import numpy as np

import jax_cudnn_fmha as fmha
from tests.support.compare import check_forward, split_options, with_nan_padding
from tests.support.jaxprs import explain_cudnn
from tests.support.oracle import keep_mask

NEWEST = {"is_causal": True, "causal_alignment": "bottom_right"}


def _unseen(query, key, options):
    """[B, S]: the keys that no row sees."""
    return ~keep_mask(key.shape[:1], query.shape[1], key.shape[1], options).any(axis=(1, 2))


def _with_nan(tokens, where):
    return np.where(where[..., None, None], np.nan, tokens).astype(tokens.dtype)


def paginate(key, value, page_size, unseen):
    """Shuffled pools with NaN in every unseen token, and a table with nonsense for unseen pages."""
    b, s = key.shape[:2]
    generator, count = np.random.default_rng(0), b * s // page_size
    # The first and the last page, which entries out of range lead to, stay unused.
    table = 1 + generator.permutation(count).astype(np.int32)
    pools = []
    for tokens in key, value:
        pool = np.full((count + 2, page_size, *tokens.shape[2:]), np.nan, tokens.dtype)
        pool[table] = _with_nan(tokens, unseen).reshape(count, *pool.shape[1:])
        pools.append(pool)
    nonsense = generator.choice(np.int32([-1, -(2**31), 0, count + 2, 2**31 - 1]), count)
    return *pools, np.where(unseen.reshape(count, -1).all(axis=1), nonsense, table).reshape(b, -1)


def _run(function, arrays, options):
    data, static = split_options(options)
    return jax.jit(functools.partial(function, return_residual=True, **static))(*arrays, **data)


def check_paged(query, key, value, page_size, **options):
    cache = paginate(key, value, page_size, _unseen(query, key, NEWEST | options))
    actual = _run(
        fmha.paged_attention, (with_nan_padding(query, options, "query"), *cache), options
    )
    check_forward(actual, (query, key, value), NEWEST | options)


def check_decoding(query, key, value, **options):
    """Also asserts that the call takes the route for caches."""
    adapters = dict(explain_cudnn(query, key, value, **options).forward.adapters)
    assert adapters.keys() & {"read_in_pieces", "split_off_edges"}
    cache = (_with_nan(x, _unseen(query, key, options)) for x in (key, value))
    arrays = with_nan_padding(query, options, "query"), *cache
    actual = _run(fmha.dot_product_attention, arrays, options | {"implementation": "cudnn"})
    check_forward(actual, (query, key, value), options)
