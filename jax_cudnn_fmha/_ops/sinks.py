"""Attention sinks: one more logit a head, which has no value.

They only rescale each row, so they are applied around the kernel. Given the rescaled output and the
whole logsumexp, the backward pass needs no other change.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import UNREACHABLE_LSE, Cotangents, Outputs
from jax_cudnn_fmha._core.visibility import zero_rows


def _by_row(sinks: Array, outputs: Outputs) -> Array:
    return lax.broadcast_to_rank(sinks.astype(outputs.lse.dtype)[:, None], outputs.lse.ndim)


def _logits(sinks: Array, outputs: Outputs) -> Array:
    """Counted from the same offset as the logsumexp."""
    assert outputs.offset is not None
    return _by_row(sinks, outputs) - outputs.offset


def _share(outputs: Outputs, sinks: Array) -> Array:
    """The weight that is left to the keys."""
    live = outputs.lse != -jnp.inf
    return jax.nn.sigmoid(jnp.where(live, outputs.lse - _logits(sinks, outputs), -jnp.inf))


def with_sinks(outputs: Outputs, sinks: Array) -> Outputs:
    logits, live = _logits(sinks, outputs), outputs.lse != -jnp.inf
    share = _share(outputs, sinks).swapaxes(-1, -2)[..., None]
    # Rows without keys stay out of the sums, whose derivatives would be NaN there.
    own = jnp.where(live, outputs.lse, 0)
    lse = jnp.where(live, jnp.logaddexp(own, logits), -jnp.inf)
    out = (outputs.out.astype(share.dtype) * share).astype(outputs.out.dtype)
    assert outputs.offset is not None
    # Where the sink outweighs the keys, their offset would swallow it. An infinite one leaves them
    # their offset, from which `for_backward` counts.
    outweighs = live & (logits > outputs.lse) & (_by_row(sinks, outputs) != jnp.inf)
    offset = jnp.where(outweighs, 0, outputs.offset)
    plain = jnp.logaddexp(own + outputs.offset, _by_row(sinks, outputs))
    return outputs._replace(
        out=out, lse=jnp.where(offset == outputs.offset, lse, plain), offset=offset
    )


def for_backward(outputs: Outputs) -> Outputs:
    """Keeps the logsumexp of an infinite sink from the kernels."""
    return outputs._replace(lse=jnp.where(outputs.lse == jnp.inf, UNREACHABLE_LSE, outputs.lse))


def _row_products(d_out: Array, out: Array, outputs: Outputs) -> Array:
    """[..., N, T]. In a row without keys, the cotangent may be NaN."""
    d_out = zero_rows(d_out, outputs.lse != -jnp.inf).astype(outputs.lse.dtype)
    return (d_out * out.astype(d_out.dtype)).sum(axis=-1).swapaxes(-1, -2)


def through_sinks(
    outputs: Outputs, cotangents: Cotangents, sinks: Array, with_share: bool
) -> tuple[Outputs, tuple[Outputs, Cotangents]]:
    """The unrounded outputs with sinks, and the arguments of the backward pass.

    Rounding the rescaled output would show in the gradients of rows with few keys. So the kernel
    gets its own output back, and the difference as a cotangent of the logsumexp.
    """
    own = outputs.out.astype(outputs.lse.dtype)
    exact = with_sinks(outputs._replace(out=own), sinks)
    d_lse = _row_products(cotangents.out, own - exact.out, outputs)
    d_lse = d_lse if cotangents.lse is None else d_lse + cotangents.lse
    cotangents = Cotangents(cotangents.out, d_lse, _share(outputs, sinks) if with_share else None)
    return exact, (for_backward(exact)._replace(out=outputs.out), cotangents)


def sink_gradient_by_row(outputs: Outputs, cotangents: Cotangents, sinks: Array) -> Array:
    """[..., N, T], from the outputs that `with_sinks` gave."""
    mean, live = _row_products(cotangents.out, outputs.out, outputs), outputs.lse != -jnp.inf
    d_weights = -mean if cotangents.lse is None else cotangents.lse - mean
    lead = jnp.where(jnp.isinf(outputs.lse), 0, _logits(sinks, outputs) - outputs.lse)
    return jnp.where(live, jnp.exp(lead) * d_weights, 0)


def summed_like(primal: Array, gradient: Array) -> Array:
    """Sums over the axes along which the primal broadcasts, and gives the sum the primal's type."""

    def spread(x: Array) -> Array:
        x = lax.broadcast_to_rank(x.astype(gradient.dtype), gradient.ndim)
        return x + jnp.zeros_like(gradient)

    return jax.vjp(spread, primal)[1](gradient)[0]


def sinks_gradient(outputs: Outputs, cotangents: Cotangents, sinks: Array) -> Array:
    return summed_like(sinks[:, None], sink_gradient_by_row(outputs, cotangents, sinks))[:, 0]
