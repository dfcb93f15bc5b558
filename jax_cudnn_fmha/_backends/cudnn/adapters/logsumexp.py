"""Adapters that differentiate the logsumexp, for which cuDNN takes no cotangent.

dS is P * (dP - delta + dLSE), where delta is the row sum of dO * O. cuDNN reads O only for that row
sum, so dLSE can enter through a changed O.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.adapters.shapes import head_alignment
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.shared.rewriting import replacing
from jax_cudnn_fmha._core.problem import Backend, Cotangents, Gradients, Outputs
from jax_cudnn_fmha._core.remainder import remainder_of, row_products

# A cotangent this much smaller than the row sum is lost in every sum that it enters.
_NEGLIGIBLE = 2.0**-40
# So many bfloat16s hold a float32.
_COLUMNS = 3


def _to_bfloat16_precision(x: Array) -> Array:
    # XLA may drop a cast to a narrower type and back, but not this.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


@replacing("backward")
def exact_delta(
    inner: Backend, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    """Brings the output's remainder into delta, in the form of a cotangent of the logsumexp."""
    missing = row_products(cotangents.out, remainder_of(outputs), outputs.lse.dtype)
    d_lse = -missing if cotangents.lse is None else cotangents.lse - missing
    return inner.backward(
        config.replace(keeps_remainder=False),
        operands,
        outputs._replace(remainder=None, remainder_unit=None),
        cotangents._replace(lse=d_lse),
    )


@replacing("backward")
def fold_into_output(
    inner: Backend, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    """Makes up an O whose product with dO is the wanted row sum. Needs bfloat16's range.

    Its first column carries the sum, and each of the next two what rounding took from those before.
    """
    dtype, (d_out, d_lse, _) = outputs.out.dtype, cotangents
    assert d_lse is not None
    wanted = (row_products(d_out, outputs.out, d_lse.dtype) - d_lse).swapaxes(1, 2)
    floor = _to_bfloat16_precision(jnp.abs(wanted) * _NEGLIGIBLE)
    factors, parts = [], []
    for column in jnp.unstack(d_out[..., :_COLUMNS].astype(wanted.dtype), axis=-1):
        # These columns of dO are divided by, so they are kept from being zero.
        factors.append(factor := jnp.where(jnp.abs(column) < floor, floor, column))
        parts.append(_to_bfloat16_precision(jnp.where(factor == 0, 0, wanted / factor)))
        wanted -= parts[-1] * factor

    def replaced(array: Array, columns: list[Array]) -> Array:
        # XLA would otherwise repeat the work above for each entry of a row.
        first = lax.optimization_barrier(jnp.stack(columns, axis=-1).astype(dtype))
        return jnp.concatenate([first, array[..., _COLUMNS:]], axis=-1)

    outputs = outputs._replace(out=replaced(jnp.zeros_like(d_out), parts))
    cotangents = Cotangents(replaced(d_out, factors))
    return inner.backward(config, operands, outputs, cotangents)


@replacing("backward")
def add_second_pass(
    inner: Backend, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    """Gets the logsumexp's term from a backward pass of its own, with zero values."""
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
    return jax.tree.map(
        jnp.add, of_out, of_lse._replace(value=jax.tree.map(jnp.zeros_like, of_out.value))
    )
