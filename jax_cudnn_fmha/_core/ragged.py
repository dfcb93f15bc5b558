"""Ragged queries: several sequences, each with a cache of its own, share an example's tokens."""

import jax.numpy as jnp
from jax import lax

from jax_cudnn_fmha._core.problem import Lengths, Operands, Paging


def by_sequence(operands: Operands) -> Operands:
    """Makes the ragged sequences of all examples the batch of the lengths, window and paging."""
    if (starts := operands.query_starts) is None:
        return operands
    assert operands.paging and operands.lengths
    flat_starts, *lengths = (lax.collapse(x, 0, 2) for x in (starts, *operands.lengths))
    paging, window = Paging(lax.collapse(operands.paging.table, 0, 2), flat_starts), operands.window
    if window is not None and len(window) > 1:
        window = jnp.repeat(window, starts.shape[1], axis=0)
    return operands._replace(paging=paging, lengths=Lengths(*lengths), window=window)
