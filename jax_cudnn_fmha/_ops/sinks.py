"""Attention sinks: one more logit a head, which has no value.

They only rescale each row, so under a derivative they are applied around the kernel, whose own
outputs are what this module takes. Given the logsumexp with the sink in it, the backward pass needs
no other change.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import UNREACHABLE_LSE, Cotangents, Operands, Outputs, stats_dtype
from jax_cudnn_fmha._core.remainder import row_products, unrounded
from jax_cudnn_fmha._core.sinks import lead_of_keys
from jax_cudnn_fmha._core.visibility import zero_rows


def by_row(sinks: Array, is_real: Array, outputs: Outputs) -> Array:
    """Spreads sinks [N] to [..., N, T]. Padding, where `is_real` [..., T] is false, gets -inf."""
    logits = lax.broadcast_to_rank(sinks.astype(outputs.lse.dtype)[:, None], outputs.lse.ndim)
    return jnp.where(is_real[..., None, :], logits, -jnp.inf)


def with_sinks(operands: Operands, sinks: Array | None) -> Operands:
    """Makes sinks [N] an operand, for a kernel of which no derivative is taken."""
    if sinks is None:
        return operands
    by_head = lax.broadcast_to_rank(sinks.astype(stats_dtype(operands)), operands.query.ndim - 2)
    return operands._replace(sinks=by_head)


def counting_sinks(outputs: Outputs, lead: Array, has_keys: Array) -> Outputs:
    """Adds the sinks to `lse`, so that it gives the keys' final probabilities. The offset stays."""
    with_sink = outputs.lse - jax.nn.log_sigmoid(jnp.where(has_keys, lead, 0))
    return outputs._replace(lse=jnp.minimum(with_sink, UNREACHABLE_LSE))


def lse_with_sinks(outputs: Outputs, sinks: Array) -> Array:
    """The whole logsumexp. The sinks come from `by_row`."""
    lead = lead_of_keys(outputs, sinks)
    # Add the smaller of the keys' logsumexp and the sink to the larger, as a small term.
    keys_lead = lead > 0
    rest = jnp.log1p(jnp.exp(jnp.where(keys_lead, -lead, lead)))
    return jnp.where(keys_lead, outputs._replace(lse=outputs.lse + rest).whole_lse, sinks + rest)


def through_sinks(
    outputs: Outputs, cotangents: Cotangents, sinks: Array
) -> tuple[Outputs, Cotangents, Array]:
    """The arguments of the backward pass, and the sinks' gradient by row.

    Rounding the rescaled output would show in the gradients. So the kernel gets its own output
    back, and the difference in delta as a cotangent of the logsumexp.
    """
    lead, has_keys = lead_of_keys(outputs, sinks), outputs.lse != -jnp.inf
    share, sink_share = jax.nn.sigmoid(lead), jax.nn.sigmoid(-lead)
    # In a row without keys, the cotangent may be NaN.
    delta = row_products(zero_rows(cotangents.out, has_keys), unrounded(outputs), lead.dtype)
    d_lse = 0 if cotangents.lse is None else cotangents.lse
    d_sinks = sink_share * (jnp.where(sinks != -jnp.inf, d_lse, 0) - share * delta)
    return (
        counting_sinks(outputs, lead, has_keys),
        Cotangents(cotangents.out, d_lse + sink_share * delta, share),
        d_sinks,
    )


def summed_like(primal: Array, gradient: Array) -> Array:
    """Sums over the axes along which the primal broadcasts, and gives the sum the primal's type."""

    def spread(x: Array) -> Array:
        x = lax.broadcast_to_rank(x.astype(gradient.dtype), gradient.ndim)
        return x + jnp.zeros_like(gradient)

    return jax.vjp(spread, primal)[1](gradient)[0]


def sinks_gradient(sinks: Array, of_rows: Array) -> Array:
    return summed_like(sinks[:, None], of_rows)[:, 0]
