"""Checks the arrays that describe a paged cache and its new tokens, and clamps them."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.arrays import checked_array, checked_tokens, clamped
from jax_cudnn_fmha._api.keys_and_values import with_pools
from jax_cudnn_fmha._api.operands import make_lengths, with_window
from jax_cudnn_fmha._api.selections import with_paged_selection
from jax_cudnn_fmha._core.problem import Operands, Paging
from jax_cudnn_fmha._core.sharding import replicated
from jax_cudnn_fmha._core.visibility import indices


def make_table(value: Any, sequences: int) -> Array:
    table = checked_array("page_table", value, jnp.integer)
    if table.ndim != 2 or len(table) != sequences:
        raise ValueError(
            f"page_table must have shape ({sequences}, pages_per_sequence), with a row for each "
            f"sequence of the new tokens; got {table.shape}."
        )
    return table


def ragged_tokens(name: str, value: Any, axes: str) -> Array:
    """Checks ragged tokens, and gives them a batch dimension of size 1."""
    return _as_one_example(checked_tokens(name, value, axes))


@jax.jit
def _as_one_example(array: Array) -> Array:
    return array[None]


def make_offsets(value: Any, tokens: int) -> Array:
    """Checks `query_offsets` and makes them ascend, so a bad one changes no sequence before it."""
    offsets = checked_array("query_offsets", value, jnp.integer)
    if offsets.ndim != 1 or not offsets.size:
        raise ValueError(f"query_offsets must have shape (B + 1,); got {offsets.shape}.")
    return _in_order(clamped(offsets, tokens))


@jax.jit
def _in_order(offsets: Array) -> Array:
    return lax.cummax(replicated(offsets))


@functools.partial(jax.jit, static_argnums=2)
def owners(lengths: Array, offsets: Array, tokens: int) -> tuple[Array, Array, Array]:
    """For each ragged token: its sequence, its position in that, and whether it has one at all."""
    token, sequences = indices(tokens), len(lengths)
    if not sequences:
        return token * 0, token * 0, token < 0
    before = (offsets[None] <= token[:, None]).sum(axis=1, dtype=jnp.int32)
    sequence = jnp.clip(before - 1, 0, sequences - 1)
    position = (replicated(lengths) - offsets[1:])[sequence] + token
    return sequence, position, (before > 0) & (before <= sequences)


def make_paged_operands(arguments: Mapping[str, Any], sequences: int | None = None) -> Operands:
    """`sequences` is B for ragged queries."""
    query = checked_tokens("query", arguments["query"], "B, T, N, D")
    operands = with_pools(arguments, query)
    batch = (len(query) if sequences is None else sequences,)
    table = clamped(make_table(arguments["page_table"], *batch), operands.key.shape[1] - 1)
    if arguments["key_value_seq_lengths"] is None:
        raise TypeError("key_value_seq_lengths must be an array; got None.")
    operands = with_window(arguments, operands._replace(paging=Paging(table)))
    operands = with_paged_selection(operands, arguments["mask"], sequences is not None)
    _, t, s, *_ = operands.sizes
    return operands._replace(lengths=make_lengths(arguments, batch, t, s))
