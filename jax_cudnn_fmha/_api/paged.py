"""Attention over a paged cache."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_fmha._api import attention
from jax_cudnn_fmha._api.caches import make_paged_operands
from jax_cudnn_fmha._api.drafts import at_positions, with_draft
from jax_cudnn_fmha._api.options import make_config, simplest_band
from jax_cudnn_fmha._core.problem import UNBOUNDED, Config, Implementation, Operands

_NEWEST = {"is_causal": True, "causal_alignment": "bottom_right"}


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
) -> Any:
    """Causal attention of each sequence's newest tokens over its pages of a cache. No gradients.

    The queries are the last of their sequence, and their keys and values are already in the cache.

    Args:
      query: `[B, T, N, D]`.
      key_pages: `[pages, page_size, K, D]`, where K divides N. They have the query's dtype, or
        `float8_e4m3fn`, `float8_e5m2` or `int8`.
      value_pages: `[pages, page_size, K, Dv]` of the same dtype, or None with `value_size`.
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
      key_scale: a scalar or `[K]`. The true entry of the keys is the stored one times this. It is
        run-time data. Pages of 8 bits need it.
      value_scale: likewise for `value_pages`.
      value_size: for latent attention, with `value_pages=None`: the values are so many of the
        first entries of the keys.

    The other options, and the result, are those of `dot_product_attention`.
    """
    return attend(*reduce_arguments(locals()))


def reduced(arguments: Mapping[str, Any], operands: Operands) -> attention.Reduced:
    """Reduces the options of a paged call, whose queries may be ragged, given its operands."""
    config = make_config({**arguments, **_NEWEST}, operands)
    if arguments.get("draft_mask") is None:
        config = simplest_band(config, operands)
    else:
        operands = with_draft(operands, arguments["draft_mask"], config.left)
        config = config.replace(right=None, left=config.left and min(config.left, UNBOUNDED))
    if callable(score_mod := arguments["score_mod"]) and operands.query_starts is None:
        arguments = {**arguments, "score_mod": at_positions(score_mod, operands)}
    return attention.with_logit_options(arguments, config, operands)


def reduce_arguments(arguments: Mapping[str, Any]) -> attention.Reduced:
    """The arguments of `attend`, in which the pools still lack a batch dimension."""
    arguments = attention.DEFAULTS | dict(arguments)
    return reduced(arguments, make_paged_operands(arguments))


def with_batch_dimension(operands: Operands) -> Operands:
    key, value = jax.tree.map(lambda pool: pool[None], (operands.key, operands.value))
    return operands._replace(key=key, value=value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
@functools.partial(jax.jit, static_argnums=(0, 3))
def attend(config: Config, operands: Operands, sinks: Array | None, with_lse: bool) -> Any:
    # The pools get their batch dimension under jit, since outside it a reshape would copy them.
    return attention.run(config, with_batch_dimension(operands), sinks, with_lse)


@attend.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "paged_attention is for inference and has no derivatives. To train, gather the pages and "
        "call dot_product_attention; to leave it out of a gradient, pass its arguments through "
        "jax.lax.stop_gradient."
    )
