"""Ties the forward and backward primitives into one differentiable function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_cudnn_fmha._problem import Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._transforms import primitives
from jax_cudnn_fmha._transforms.manual_axes import vary_together
from jax_cudnn_fmha._transforms.reverse_only import reverse_only

Result = tuple[Array, Array | None]
Residuals = tuple[Config, Operands, Outputs]


def attend(config: Config, operands: Operands, with_lse: bool) -> Result:
    """Returns the output and, if asked, the logsumexp as [..., N, T]."""
    (operands,) = vary_together(operands)
    return _attend(config, with_lse, jax.tree.map(reverse_only, operands))


def _result(outputs: Outputs, with_lse: bool) -> Result:
    # Left out unless asked for, so that the backward pass knows it has no cotangent.
    if not with_lse:
        return outputs.out, None
    return outputs.out, outputs.lse if outputs.offset is None else outputs.lse + outputs.offset


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(config: Config, with_lse: bool, operands: Operands) -> Result:
    return _result(primitives.forward(config, operands), with_lse)


def for_gradients(config: Config, operands: Operands, of_bias: bool) -> Config:
    """The backward pass's config. A bias that is constant along the keys needs no help from it."""
    return config.replace(
        bias_grad=of_bias and operands.bias is not None and operands.bias.shape[-1] != 1
    )


def _row_bias_gradient(bias: Array, outputs: Outputs, d_lse: Array | None) -> Array | None:
    """Such a bias moves only the logsumexp. A sum over the scores' gradients would be all noise."""
    if d_lse is None:
        return None
    per_row = jnp.where(outputs.lse != -jnp.inf, d_lse, 0)[..., None]
    shared = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
    return per_row.sum(axis=shared, keepdims=True).astype(bias.dtype)


def _attend_forward(config: Config, with_lse: bool, primals: Any) -> tuple[Result, Residuals]:
    operands = custom_vjp_primal_tree_values(primals)
    config = for_gradients(config, operands, primals.bias is not None and primals.bias.perturbed)
    outputs = primitives.forward(config, operands)
    return _result(outputs, with_lse), (config, operands, outputs)


def _attend_backward(_: Config, __: bool, residuals: Residuals, cotangents: Any) -> tuple[Operands]:
    config, operands, outputs = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(outputs.out) if d_out is None else d_out
    gradients = primitives.backward(config, operands, outputs, Cotangents(d_out, d_lse))
    if operands.bias is not None and operands.bias.shape[-1] == 1:
        gradients = gradients._replace(bias=_row_bias_gradient(operands.bias, outputs, d_lse))
    return (Operands(*gradients),)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
