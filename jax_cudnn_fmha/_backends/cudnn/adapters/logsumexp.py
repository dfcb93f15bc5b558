"""Adapters that differentiate the logsumexp, for which cuDNN takes no cotangent.

The gradient of the scores is P * (dP - rowsum(dO * O) + dLSE). cuDNN reads O only for that row
sum, so dLSE can enter through a changed O.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.adapters.shapes import head_alignment
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._core.problem import Backend, Cotangents, Gradients, Outputs
from jax_cudnn_fmha._core.visibility import indices

# A cotangent this much smaller than the row sum is lost in every sum that it enters.
_NEGLIGIBLE = 2.0**-40


def _to_bfloat16_precision(x: Array) -> Array:
    # XLA may drop a cast to a narrower type and back, but not this.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def fold_into_output(inner: Backend) -> Backend:
    """Makes up an O whose product with dO is the wanted row sum. Needs bfloat16's range.

    Its first column carries the sum, and its second what rounding took from the first.
    """

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        assert cotangents.lse is not None
        dtype, d_out = outputs.out.dtype, cotangents.out.astype(jnp.float32)
        wanted = (d_out * outputs.out.astype(jnp.float32)).sum(axis=-1)
        wanted = (wanted - cotangents.lse.swapaxes(1, 2))[..., None]

        # Those two columns of dO are divided by, so they are kept from being zero.
        column = indices(d_out.shape[-1])[None, None, None]
        floor = _to_bfloat16_precision(jnp.abs(wanted) * _NEGLIGIBLE)
        d_out = jnp.where((column < 2) & (jnp.abs(d_out) < floor), floor, d_out)

        def quotient(product: Array, factor: Array) -> Array:
            return _to_bfloat16_precision(jnp.where(factor == 0, 0, product / factor))

        first = quotient(wanted, d_out[..., :1])
        second = quotient(wanted - first * d_out[..., :1], d_out[..., 1:2])
        out = jnp.where(column == 0, first, jnp.where(column == 1, second, 0)).astype(dtype)
        outputs, cotangents = outputs._replace(out=out), Cotangents(d_out.astype(dtype))
        return inner.backward(config, operands, outputs, cotangents)

    return inner._replace(backward=backward)


def add_second_pass(inner: Backend) -> Backend:
    """Gets the logsumexp's term from a backward pass of its own, with zero values."""

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        assert cotangents.lse is not None
        b, t, s, n, k, *_ = operands.sizes
        dtype, width = outputs.out.dtype, head_alignment(operands)
        first = jax.nn.one_hot(0, width, dtype=dtype)[None, None, None]
        of_out = inner.backward(config, operands, outputs, Cotangents(cotangents.out))
        of_lse = inner.backward(
            config,
            operands._replace(value=jnp.zeros((b, s, k, width), dtype)),
            outputs._replace(out=jnp.broadcast_to(-first, (b, t, n, width))),
            Cotangents(cotangents.lse.swapaxes(1, 2)[..., None].astype(dtype) * first),
        )
        return jax.tree.map(jnp.add, of_out, of_lse._replace(value=jnp.zeros_like(of_out.value)))

    return inner._replace(backward=backward)
