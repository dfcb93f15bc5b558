"""Lets the kernels themselves average the values in a row that a finite fill hides entirely.

Such a row has equal logits, as has a query of zeros that sees every key. The mean in plain JAX
would read all values in every decoding step, and a branch around it costs more than the attention.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.options import flag
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK

# Beside any of these, the logits of such a row would differ, or some keys would stay hidden.
_UNEVEN = (
    "bias",
    "score_mod",
    "sinks",
    "mask_mod",
    "local_window_size",
    "segment_ids",
    "dropout_rng",
)


def can_even_rows(arguments: Mapping[str, Any]) -> bool:
    """Whether `with_even_rows` serves a call with these arguments, and pays.

    In a mask with many rows, the hidden ones are padding whose tiles the kernels should skip.
    """
    mask = arguments.get("mask")
    has_few_rows = isinstance(mask, Array) and mask.shape[-2:-1] <= (MASK_BLOCK,)
    is_plain = all(arguments.get(name) is None for name in _UNEVEN)
    return has_few_rows and is_plain and not flag(arguments, "is_causal")


def with_even_rows(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Array]:
    """The changed arguments, and which rows the mask hides entirely, [..., T or 1, N or 1]."""
    query = arguments["query"]
    mask = lax.broadcast_to_rank(arguments["mask"], query.ndim)
    is_hidden = ~mask.any(axis=-1, keepdims=True)
    by_token = is_hidden.swapaxes(-2, -3)
    changes = {"query": jnp.where(by_token, 0, query), "mask": mask | is_hidden}
    return dict(arguments) | changes, by_token[..., 0]
