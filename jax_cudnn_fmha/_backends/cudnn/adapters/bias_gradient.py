"""The adapter that takes a bias gradient from the extension's own kernel."""

import math

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.adapters.shapes import TILE
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.rewriting import replacing, resize
from jax_cudnn_fmha._core.problem import Backend, Cotangents, Gradients, Outputs

# An SM takes TILE x TILE scores at once. Over this many rounds, few are idle for long.
_ROUNDS = 4


def part_counts(operands: Operands, sms: int) -> tuple[int, int]:
    """Into how many parts to split the sums over batch and heads, so that they fill the GPU."""
    assert operands.bias is not None
    (b, t, s, n, *_), (examples, heads, *_) = operands.sizes, operands.bias.shape
    wanted = math.ceil(_ROUNDS * sms / math.ceil(t / TILE) / math.ceil(s / TILE))
    examples = max(examples, min(b, math.ceil(wanted / heads)))
    return examples, max(heads, min(n, math.ceil(wanted / examples)))


@replacing("backward")
def sum_in_own_kernel(
    inner: Backend, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    """Takes the bias gradient from our kernel, and the others from cuDNN under a constant bias."""
    gradients = inner.backward(config.replace(bias_grad=False), operands, outputs, cotangents)
    bias, sizes = operands.bias, operands.sizes
    assert bias is not None
    if bias.dtype != operands.query.dtype:
        operands = operands._replace(bias=bias.astype(jnp.float32))
    padded = sizes._replace(d=aligned(sizes.d), e=aligned(sizes.e))
    parts = inner.backward(
        config.replace(bias_parts=part_counts(operands, config.sms)),
        resize(operands, sizes, padded),
        resize(outputs, sizes, padded),
        resize(cotangents, sizes, padded),
    ).bias
    assert parts is not None
    shared = tuple(axis for axis in (0, 1) if bias.shape[axis] == 1)
    return gradients._replace(bias=parts.sum(shared, keepdims=True).astype(bias.dtype))
