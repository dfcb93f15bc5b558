"""Ragged queries: several sequences, each with a cache of its own, share an example's tokens."""

import jax.numpy as jnp
from jax import lax

from jax_cudnn_fmha._core.problem import Operands


def by_sequence(operands: Operands) -> Operands:
    """With an entry for each sequence in the lengths, the window, the starts and the page table."""
    if operands.q_starts is None:
        return operands
    names = "q_starts", "q_lengths", "kv_lengths", "page_table"
    flat = {name: lax.collapse(getattr(operands, name), 0, 2) for name in names}
    if operands.window is not None and len(operands.window) > 1:
        flat["window"] = jnp.repeat(operands.window, operands.q_starts.shape[1], axis=0)
    return operands._replace(**flat)
