"""Attention for a continuous batch, in which each sequence has its own number of new tokens."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_fmha._api import attention, paged
from jax_cudnn_fmha._api.caches import make_offsets, make_paged_operands, ragged_tokens
from jax_cudnn_fmha._api.positions import at_ragged_positions
from jax_cudnn_fmha._api.selections import KeySelection
from jax_cudnn_fmha._core.problem import Implementation, Paging, RaggedLengths
from jax_cudnn_fmha._core.sharding import replicated


def ragged_paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    query_offsets: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
    kv_layout: str = "PSKD",
    interleaved: bool = False,
    is_causal: bool = True,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    mask: KeySelection | None = None,
) -> Any:
    """`paged_attention` for any mix of prompts' chunks and single tokens, in one compiled program.

    Args:
      query: `[tokens, N, D]`, the newest tokens of one sequence after those of another.
      query_offsets: integers `[B + 1]`. Sequence b owns the rows from `query_offsets[b]` up to
        `query_offsets[b + 1]`, and may own none. Rows that no sequence owns give zeros. An offset
        counts as at least the one before it, and at most `tokens`.
      mask: a `KeySelection` with indices `[tokens, G, count]`, which count within each sequence.

    The other arguments are those of `paged_attention`.

    Returns:
      The output `[tokens, N, Dv]`, or the pair of that and the logsumexp `[tokens, N]`.
    """
    return jax.tree.map(_only_example, attention.over_a_cache(*reduce_arguments(locals())))


@jax.jit
def _only_example(array: Array) -> Array:
    return array[0]


@functools.partial(jax.jit, static_argnums=3)
def _covering(
    table: Array, lengths: Array, offsets: Array, tokens: int
) -> tuple[Paging, RaggedLengths]:
    """Adds two sequences without keys, for the rows before the first offset and after the last."""
    edges = jnp.pad(offsets, 1, constant_values=(0, tokens))
    paging = Paging(jnp.pad(replicated(table), [(1, 1), (0, 0)])[None], edges[None, :-1])
    return paging, RaggedLengths(jnp.diff(edges)[None], jnp.pad(replicated(lengths), 1)[None])


def reduce_arguments(arguments: Mapping[str, Any]) -> attention.Reduced:
    arguments = attention.DEFAULTS | dict(arguments)
    arguments["query"] = query = ragged_tokens("query", arguments["query"], "tokens, N, D")
    offsets = make_offsets(arguments["query_offsets"], tokens := query.shape[1])
    operands = make_paged_operands(arguments, len(offsets) - 1)
    assert operands.paging and operands.lengths
    arguments |= at_ragged_positions(arguments, operands.lengths.key, offsets)
    paging, lengths = _covering(operands.paging.table, operands.lengths.key, offsets, tokens)
    return paged.reduced(arguments, operands._replace(paging=paging, lengths=lengths))
