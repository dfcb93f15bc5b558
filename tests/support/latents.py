"""Holds latent attention, whose values are the keys' first entries, against the oracle."""

import functools

import jax_cudnn_fmha as fmha
from tests.support.compare import check_function, split_options, spoil_primals, with_nan_padding
from tests.support.selections import selecting


def latent(function, value_size):
    """The function as one of the query and the key alone."""
    return functools.partial(function, value=None, value_size=value_size)


def check_latent(
    query,
    key,
    value_size,
    indices=None,
    block_size=1,
    *,
    attention=fmha.dot_product_attention,
    more_grids=False,
    **options,
):
    """Runs forward and backward, under any selection, with NaN in padding and unchosen keys."""
    if indices is not None:
        attention, given = selecting(indices, block_size, query, key, attention)
        options |= given

    def spoil(primals, cotangents):
        d_out = with_nan_padding(cotangents[0], options, "query")
        return spoil_primals(primals, options), (d_out, *cotangents[1:])

    arrays, static = split_options(options)
    return check_function(
        functools.partial(latent(attention, value_size), **static),
        (query, key),
        options,
        arrays,
        plain_form=lambda query, key: (query, key, key[..., :value_size]),
        spoil=spoil,
        more_grids=more_grids,
    )
