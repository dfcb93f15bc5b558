"""Ties the forward and backward primitives into one differentiable function."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._ops import primitives
from jax_cudnn_fmha._ops.reverse_only import reverse_only
from jax_cudnn_fmha._ops.sinks import (
    sink_gradient_by_row,
    sinks_gradient,
    summed_like,
    through_sinks,
    with_sinks,
)

Result = tuple[Array, Array | None]
Residuals = tuple[Config, Operands, Outputs, Array | None]


def differentiable(
    config: Config, with_lse: bool, operands: Operands, sinks: Array | None
) -> Result:
    return _attend(config, with_lse, *jax.tree.map(reverse_only, (operands, sinks)))


def _result(outputs: Outputs, sinks: Array | None, with_lse: bool) -> Result:
    outputs = outputs if sinks is None else with_sinks(outputs, sinks)
    # Left out unless asked for, so that the backward pass knows it has no cotangent.
    if not with_lse:
        return outputs.out, None
    return outputs.out, outputs.whole_lse


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(config: Config, with_lse: bool, operands: Operands, sinks: Array | None) -> Result:
    return _result(primitives.forward(config, operands), sinks, with_lse)


def for_gradients(
    config: Config, operands: Operands, of_bias: bool, of_captures: Iterable[int]
) -> Config:
    """The backward pass's config. A bias that is constant along the keys needs no help from it."""
    captures = operands.captures or ()
    return config.replace(
        bias_grad=of_bias and operands.bias is not None and operands.bias.shape[-1] != 1,
        capture_grads=tuple(
            i for i in of_captures if jnp.issubdtype(captures[i].dtype, jnp.floating)
        ),
    )


def _row_bias_gradient(
    bias: Array, outputs: Outputs, cotangents: Cotangents, sinks: Array | None
) -> Array | None:
    """Such a bias moves only the logsumexp. A sum over the scores' gradients would be all noise."""
    if cotangents.lse is None and sinks is None:
        return None
    per_row = 0 if cotangents.lse is None else jnp.where(outputs.lse != -jnp.inf, cotangents.lse, 0)
    if sinks is not None:
        per_row -= sink_gradient_by_row(outputs, cotangents, sinks)
    return summed_like(bias, jnp.asarray(per_row)[..., None])


def _attend_forward(
    config: Config, with_lse: bool, primals: Any, sinks: Any
) -> tuple[Result, Residuals]:
    operands, sinks = custom_vjp_primal_tree_values((primals, sinks))
    of_captures = (i for i, x in enumerate(primals.captures or ()) if x.perturbed)
    of_bias = primals.bias is not None and primals.bias.perturbed
    config = for_gradients(config, operands, of_bias, of_captures)
    outputs = primitives.forward(config, operands)
    return _result(outputs, sinks, with_lse), (config, operands, outputs, sinks)


def _attend_backward(
    _: Config, __: bool, residuals: Residuals, given: Any
) -> tuple[Operands, Array | None]:
    config, operands, outputs, sinks = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in given)
    cotangents = Cotangents(jnp.zeros_like(outputs.out) if d_out is None else d_out, d_lse)
    for_kernel = outputs, cotangents
    if sinks is not None:
        config = config.replace(part_of_softmax=True)
        outputs, for_kernel = through_sinks(outputs, cotangents, sinks)
    gradients = primitives.backward(config, operands, *for_kernel)
    d_bias, d_captures = gradients.bias, gradients.captures
    if operands.bias is not None and operands.bias.shape[-1] == 1:
        d_bias = _row_bias_gradient(operands.bias, outputs, cotangents, sinks)
    captures: Any = d_captures and tuple(map(d_captures.get, range(len(operands.captures or ()))))
    d_sinks = None if sinks is None else sinks_gradient(outputs, cotangents, sinks)
    return Operands(*gradients[:3], d_bias, captures=captures), d_sinks


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
