"""Adapters for dropout."""

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.problem import Dropout


@rewriting
def scale_dropout_mask(config: Config, operands: Operands) -> tuple[Config, Operands]:
    """Turns the mask into a factor for each query and key."""
    assert operands.dropout_mask is not None
    factors = operands.dropout_mask.astype(jnp.float32) / (1 - config.dropout_rate)
    factors = jnp.broadcast_to(factors, (*factors.shape[:2], operands.sizes.t, operands.sizes.s))
    return config.replace(dropout_rate=0.0), operands._replace(dropout=Dropout(factors))
