"""The adapter for backward kernels that multiply an empty row's cotangent by zero."""

import jax.numpy as jnp

from jax_cudnn_fmha._core.problem import (
    UNREACHABLE_LSE,
    Backend,
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
)
from jax_cudnn_fmha._core.visibility import zero_rows


def silence_empty_rows(inner: Backend) -> Backend:
    """Keeps a logsumexp of -inf, and whatever cotangent such a row gets, out of the gradients."""

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        live = outputs.lse != -jnp.inf
        outputs = outputs._replace(lse=jnp.where(live, outputs.lse, UNREACHABLE_LSE))
        d_lse = None if cotangents.lse is None else jnp.where(live, cotangents.lse, 0)
        cotangents = Cotangents(zero_rows(cotangents.out, live), d_lse)
        return inner.backward(config, operands, outputs, cotangents)

    return inner._replace(backward=backward)
