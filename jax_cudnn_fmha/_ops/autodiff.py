"""Ties the primitives of the passes into one differentiable function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, Outputs, for_gradients
from jax_cudnn_fmha._ops import primitives
from jax_cudnn_fmha._ops.forward_mode import with_forward_mode
from jax_cudnn_fmha._ops.sinks import (
    sink_gradient_by_row,
    sinks_gradient,
    summed_like,
    through_sinks,
    with_sinks,
)

Residuals = tuple[Config, Operands, Outputs, Array | None]


class Result(NamedTuple):
    """The last two are [..., N, T]. Unless asked for they are None, and so have no cotangent."""

    out: Array
    lse: Array | None
    # Each row's largest logit.
    peaks: Array | None


def differentiable(
    config: Config, with_lse: bool, operands: Operands, sinks: Array | None
) -> Result:
    def plain(arguments: tuple[Operands, Array | None]) -> Result:
        outputs = primitives.forward(config.replace(stands_alone=config.fp8), arguments[0])
        return _result(config, with_lse, outputs, arguments[1])

    def reverse(arguments: tuple[Operands, Array | None]) -> tuple[Result, Any]:
        result, outputs = _attend(config, with_lse, *arguments)
        return result, (*arguments, outputs)

    push = functools.partial(_tangent, config, with_lse)
    return with_forward_mode(plain, reverse, push)((operands, sinks))


def _peaks(outputs: Outputs) -> Array:
    """A row without keys has -inf, and one with a logit that is not finite has NaN."""
    assert outputs.offset is not None
    return lax.stop_gradient(jnp.where(jnp.isfinite(outputs.lse), outputs.offset, outputs.lse))


def _result(config: Config, with_lse: bool, outputs: Outputs, sinks: Array | None) -> Result:
    peaks = _peaks(outputs) if config.max_logits else None
    outputs = outputs if sinks is None else with_sinks(outputs, sinks)
    return Result(outputs.out, outputs.whole_lse if with_lse else None, peaks)


def _tangent(config: Config, with_lse: bool, needed: Any, changes: Any) -> Result:
    (operands, sinks, outputs), (of_operands, of_sinks) = needed, changes
    of_rows = Cotangents(*map(jnp.zeros_like, outputs[:2]))
    if jax.tree.leaves(of_operands):
        of_rows = primitives.tangent(config.for_forward(), operands, outputs, of_operands)
    if sinks is not None and of_sinks is None:
        of_sinks = jnp.zeros_like(sinks)

    def finished(out: Array, lse: Array, sinks: Array | None) -> Result:
        return _result(config, with_lse, outputs._replace(out=out, lse=lse), sinks)

    return jax.jvp(finished, (*outputs[:2], sinks), (*of_rows[:2], of_sinks))[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    config: Config, with_lse: bool, operands: Operands, sinks: Array | None
) -> tuple[Result, Outputs]:
    """The outputs serve forward mode, and get no cotangent."""
    outputs = primitives.forward(config, operands)
    return _result(config, with_lse, outputs, sinks), outputs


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
) -> tuple[tuple[Result, Outputs], Residuals]:
    operands, sinks = custom_vjp_primal_tree_values((primals, sinks))
    of_captures = (i for i, x in enumerate(primals.captures or ()) if x.perturbed)
    of_bias = primals.bias is not None and primals.bias.perturbed
    config = for_gradients(config, operands, of_bias, of_captures)
    outputs = checkpoint_name(primitives.forward(config, operands), config.checkpoint_name)
    return (_result(config, with_lse, outputs, sinks), outputs), (config, operands, outputs, sinks)


def _attend_backward(
    _: Config, __: bool, residuals: Residuals, given: Any
) -> tuple[Operands, Array | None]:
    config, operands, outputs, sinks = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in given[0][:2])
    cotangents = Cotangents(jnp.zeros_like(outputs.out) if d_out is None else d_out, d_lse)
    for_kernel = outputs, cotangents
    if sinks is not None:
        config = config.replace(part_of_softmax=True)
        outputs, for_kernel = through_sinks(outputs, cotangents, sinks, config.accurate)
    gradients = primitives.backward(config, operands, *for_kernel)
    d_bias, d_captures = gradients.bias, gradients.captures
    if operands.bias is not None and operands.bias.shape[-1] == 1:
        d_bias = _row_bias_gradient(operands.bias, outputs, cotangents, sinks)
    captures: Any = d_captures and tuple(map(d_captures.get, range(len(operands.captures or ()))))
    d_sinks = None if sinks is None else sinks_gradient(outputs, cotangents, sinks)
    return Operands(*gradients[:3], d_bias, captures=captures), d_sinks


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
