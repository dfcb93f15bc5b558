"""A tree of draft tokens, and the positions that a modifier gets over a paged cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._api.arrays import checked_array, with_rank
from jax_cudnn_fmha._core.problem import Draft, Operands
from jax_cudnn_fmha._core.sharding import replicated
from jax_cudnn_fmha._core.visibility import indices, lengths


def with_draft(operands: Operands, value: Any, left: int | None) -> Operands:
    b, t, *_ = operands.sizes
    mask = checked_array("draft_mask", value, jnp.bool_)
    mask = with_rank("draft_mask", mask, (b, t, t), "[B, T, T]")
    draft = _within_the_window(mask, lengths(operands).query, operands.window, left, t)
    return operands._replace(draft=draft)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _within_the_window(
    mask: Array, q_lengths: Array, window: Array | None, left: int | None, tokens: int
) -> Draft:
    is_real = indices(tokens)[None] < q_lengths[:, None]
    mask = mask & is_real[:, None] & is_real[..., None]
    depths = mask.sum(axis=-1, dtype=jnp.int32) - 1
    distances = depths[..., None] - depths[:, None]
    if left is not None:
        mask &= distances <= min(left, tokens)
    if window is not None:
        mask &= distances <= window[:, :1, None]
    return Draft(mask, depths)


@jax.jit
def _older_tokens(q_lengths: Array, kv_lengths: Array) -> Array:
    return replicated(kv_lengths - q_lengths)


def at_positions(score_mod: Callable[..., Any], operands: Operands) -> Callable[..., Any]:
    """Wraps a score_mod so that it gets positions in the sequence.

    Backends count queries from the first new token, and keys by their place in the cache.
    """
    older = _older_tokens(*lengths(operands))
    depths = replicated(operands.draft.depths) if operands.draft else None

    def modifier(score: Array, batch: Array, head: Array, q_index: Array, kv_index: Array) -> Any:
        first = older[batch]
        if depths is not None:
            own = first + depths[batch, jnp.maximum(kv_index - first, 0)]
            q_index, kv_index = depths[batch, q_index], jnp.where(kv_index < first, kv_index, own)
        return score_mod(score, batch, head, first + q_index, kv_index)

    return modifier
