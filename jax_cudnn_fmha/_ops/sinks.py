"""Attention sinks: one more logit a head, which has no value.

They only rescale each row, so they are applied around the kernel. Given the rescaled output and the
whole logsumexp, the backward pass needs no other change.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import UNREACHABLE_LSE, Cotangents, Outputs


def _by_row(sinks: Array, outputs: Outputs) -> Array:
    return lax.broadcast_to_rank(sinks.astype(outputs.lse.dtype)[:, None], outputs.lse.ndim)


def _logits(sinks: Array, outputs: Outputs) -> Array:
    """Counted from the same offset as the logsumexp."""
    assert outputs.offset is not None
    return _by_row(sinks, outputs) - outputs.offset


def with_sinks(outputs: Outputs, sinks: Array) -> Outputs:
    logits, live = _logits(sinks, outputs), outputs.lse != -jnp.inf
    share = jnp.where(live, jax.nn.sigmoid(outputs.lse - logits), 0).swapaxes(-1, -2)[..., None]
    lse = jnp.where(live, jnp.logaddexp(outputs.lse, logits), -jnp.inf)
    out = (outputs.out.astype(share.dtype) * share).astype(outputs.out.dtype)
    assert outputs.offset is not None
    # Where the sink outweighs the keys, their offset would swallow it. An infinite one leaves them
    # their offset, from which `for_backward` counts.
    outweighs = live & (logits > outputs.lse) & (_by_row(sinks, outputs) != jnp.inf)
    offset = jnp.where(outweighs, 0, outputs.offset)
    plain = jnp.logaddexp(outputs.whole_lse, _by_row(sinks, outputs))
    return outputs._replace(
        out=out, lse=jnp.where(offset == outputs.offset, lse, plain), offset=offset
    )


def for_backward(outputs: Outputs) -> Outputs:
    """Keeps the logsumexp of an infinite sink from the kernels."""
    return outputs._replace(lse=jnp.where(outputs.lse == jnp.inf, UNREACHABLE_LSE, outputs.lse))


def through_sinks(
    outputs: Outputs, cotangents: Cotangents, sinks: Array
) -> tuple[Outputs, tuple[Outputs, Cotangents]]:
    """The unrounded outputs with sinks, and the arguments of the backward pass.

    Rounding the rescaled output would show in the gradients of rows with few keys. So the kernel
    gets its own output back, and the difference as a cotangent of the logsumexp.
    """
    own = outputs.out.astype(outputs.lse.dtype)
    exact = with_sinks(outputs._replace(out=own), sinks)
    d_lse = (cotangents.out.astype(own.dtype) * (own - exact.out)).sum(axis=-1).swapaxes(-1, -2)
    d_lse = d_lse if cotangents.lse is None else d_lse + cotangents.lse
    return exact, (for_backward(exact)._replace(out=outputs.out), cotangents._replace(lse=d_lse))


def sink_gradient_by_row(outputs: Outputs, cotangents: Cotangents, sinks: Array) -> Array:
    """[..., N, T], from the outputs that `with_sinks` gave."""
    dtype = outputs.lse.dtype
    mean = (cotangents.out.astype(dtype) * outputs.out.astype(dtype)).sum(axis=-1).swapaxes(-1, -2)
    d_weights = -mean if cotangents.lse is None else cotangents.lse - mean
    weights = jnp.where(outputs.lse == jnp.inf, 1, jnp.exp(_logits(sinks, outputs) - outputs.lse))
    return jnp.where(outputs.lse != -jnp.inf, weights * d_weights, 0)


def summed_like(primal: Array, gradient: Array) -> Array:
    """Sums over the axes along which the primal broadcasts, and gives the sum the primal's type."""

    def spread(x: Array) -> Array:
        x = lax.broadcast_to_rank(x.astype(gradient.dtype), gradient.ndim)
        return x + jnp.zeros_like(gradient)

    return jax.vjp(spread, primal)[1](gradient)[0]


def sinks_gradient(outputs: Outputs, cotangents: Cotangents, sinks: Array) -> Array:
    return summed_like(sinks[:, None], sink_gradient_by_row(outputs, cotangents, sinks))[:, 0]
