"""What attention sinks do to a row's output: it shrinks to the share that its keys have."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.problem import Outputs


def lead_of_keys(outputs: Outputs, sinks: Array) -> Array:
    """How far the keys' logsumexp lies above the sink. The two large terms cancel first."""
    assert outputs.offset is not None
    return jnp.where(outputs.lse != -jnp.inf, (outputs.offset - sinks) + outputs.lse, -jnp.inf)


def shrunk_output(outputs: Outputs, sinks: Array) -> Array:
    """The sinks broadcast to [..., N, T]."""
    share = jax.nn.sigmoid(lead_of_keys(outputs, sinks)).swapaxes(-1, -2)[..., None]
    return (outputs.out.astype(share.dtype) * share).astype(outputs.out.dtype)


def after_sinks(outputs: Outputs, sinks: Array | None) -> Outputs:
    """Applies any `Operands.sinks` to the results of a forward pass that has not."""
    if sinks is None:
        return outputs
    return outputs._replace(out=shrunk_output(outputs, sinks[..., None]))
