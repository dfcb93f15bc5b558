"""Rows whose logits are so large that one float32 logsumexp cannot give P back."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.problem import Backend, Config, Gradients, Normaliser, Operands, Outputs

# Up to here, rounding a float32 logsumexp moves the probabilities by at most 2^-17.
_FINE_LSE = 256.0


def is_coarse(outputs: Outputs | Normaliser) -> Array:
    """[B, N, T], true where the logsumexp is too large for float32, and the keys have weight."""
    has_weight = jnp.isfinite(outputs.lse) & (outputs.lse != problem.UNREACHABLE_LSE)
    return has_weight & (jnp.abs(outputs.whole_lse) > _FINE_LSE)


def unless_coarse(usual: Backend, careful: Backend) -> Backend:
    """Runs the careful backward pass if any row's logsumexp is coarse. The device decides."""

    def backward(config: Config, operands: Operands, outputs: Outputs, *rest: Any) -> Gradients:
        arguments: Any = config, operands, outputs, *rest
        passes = (functools.partial(x.backward, *arguments) for x in (careful, usual))
        return lax.cond(is_coarse(outputs).any(), *passes)

    return usual._replace(backward=backward)
