"""Attention over a paged cache."""

from collections.abc import Callable, Mapping
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_fmha._api import attention
from jax_cudnn_fmha._api.caches import make_paged_operands
from jax_cudnn_fmha._api.drafts import with_draft
from jax_cudnn_fmha._api.masks import with_predicate
from jax_cudnn_fmha._api.options import make_config, simplest_band
from jax_cudnn_fmha._api.positions import at_positions
from jax_cudnn_fmha._api.selections import KeySelection
from jax_cudnn_fmha._core.modifiers.tracing import trace_mask_mod
from jax_cudnn_fmha._core.problem import UNBOUNDED, Implementation, Operands


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    draft_mask: ArrayLike | None = None,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
    kv_layout: str = "PSKD",
    interleaved: bool = False,
    is_causal: bool = True,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    mask: KeySelection | None = None,
) -> Any:
    """Attention of each sequence's newest tokens over its pages of a cache. No gradients.

    The queries are the last of their sequence, and their keys and values are already in the cache.

    Args:
      query: `[B, T, N, D]`.
      key_pages: `[pages, page_size, K, D]`, where K divides N. They have the query's dtype, or
        `float8_e4m3fn`, `float8_e5m2` or `int8`.
      value_pages: `[pages, page_size, K, Dv]` of the same dtype, or None with `value_size` or
        `interleaved`.
      page_table: integers `[B, pages_per_sequence]`: each sequence's pages in order. Sequences may
        share pages. Entries past a length or before a window may hold anything, and so may the
        tokens there. An entry out of range is read as the nearest page.
      key_value_seq_lengths: `[B]`, each sequence's tokens, the new ones included.
      query_seq_lengths: `[B]`, how many of the T queries, from the first, are real.
      draft_mask: booleans that broadcast to `[B, T, T]`, for a tree of draft tokens. It replaces
        causality among the new tokens, which all see the older ones. For a window or a modifier, a
        new token's position is the number of older tokens plus the entries that its row keeps,
        less one.
      score_mod: as in `dot_product_attention`. Its indices are positions in the sequence.
      key_scale: a scalar, `[K]`, or the pool's shape without D, where an axis may have size 1. The
        true entry of the keys is the stored one times this. Pages of 8 bits need it.
      value_scale: likewise for the values.
      value_size: for latent attention, with `value_pages=None`: the values are so many of the
        first entries of the keys.
      kv_layout: the pools' axes in any order with D last, such as "KPSD". P is the page, and S the
        place in it.
      interleaved: with `value_pages=None`, the pool has 2K heads: head 2i holds keys, and 2i + 1
        their values. Scales have K heads, or `key_scale` has 2K and serves both.
      is_causal: if false, the new tokens see all of their sequence, or of their window.
      mask_mod: as in `dot_product_attention`. Its indices are positions in the sequence. Tokens
        that it hides from all new ones may hold anything.
      mask: a `KeySelection` with indices `[B, T, G, count]`, which count within each sequence.
        Tokens and pages that no query chooses may hold anything.

    The other options, and the result, are those of `dot_product_attention`.
    """
    return attention.over_a_cache(*reduce_arguments(locals()))


def reduced(arguments: Mapping[str, Any], operands: Operands) -> attention.Reduced:
    """Reduces the options of a paged call, whose modifiers already count positions."""
    config = make_config({**arguments, "causal_alignment": "bottom_right"}, operands)
    if operands.draft is None:
        config = simplest_band(config, operands)
    else:
        config = config.replace(right=None, left=config.left and min(config.left, UNBOUNDED))
    if arguments["mask_mod"] is not None:
        config, operands = with_predicate(config, operands, trace_mask_mod(arguments["mask_mod"]))
    return attention.with_logit_options(arguments, config, operands)


def reduce_arguments(arguments: Mapping[str, Any]) -> attention.Reduced:
    arguments = attention.DEFAULTS | dict(arguments)
    operands = make_paged_operands(arguments)
    if arguments["draft_mask"] is not None:
        operands = with_draft(arguments, operands)
    return reduced(arguments | at_positions(arguments, operands), operands)
