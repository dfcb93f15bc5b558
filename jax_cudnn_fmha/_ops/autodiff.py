"""Ties the primitives of the passes into one differentiable function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jax_cudnn_fmha._core.precision import for_derivatives
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    Normaliser,
    Operands,
    Outputs,
    for_gradients,
)
from jax_cudnn_fmha._core.sinks import lead_of_keys, shrunk_output
from jax_cudnn_fmha._core.visibility import real_queries
from jax_cudnn_fmha._ops import primitives
from jax_cudnn_fmha._ops.defining import without_zeros
from jax_cudnn_fmha._ops.forward_mode import with_forward_mode
from jax_cudnn_fmha._ops.sinks import (
    by_row,
    counting_sinks,
    lse_with_sinks,
    sinks_gradient,
    summed_like,
    through_sinks,
    with_sinks,
)

Residuals = tuple[Config, Operands, Outputs, Array | None]


class Result(NamedTuple):
    """The output, and row statistics [..., N, T] that are None unless the caller wants them."""

    out: Array
    lse: Array | None
    row_max: Array | None
    # For `return_weights`. It has no derivative.
    normaliser: Normaliser | None = None


def final(config: Config, with_lse: bool, operands: Operands, sinks: Array | None) -> Result:
    """For a call that nothing can differentiate any more, so that a kernel may apply the sinks."""
    operands = with_sinks(operands, sinks)
    outputs = primitives.forward(config.replace(stands_alone=True), operands)
    return _result(config, with_lse, outputs, operands, sinks)


def differentiable(
    config: Config, with_lse: bool, operands: Operands, sinks: Array | None
) -> Result:
    def plain(arguments: tuple[Operands, Array | None]) -> Result:
        outputs = primitives.forward(config.replace(stands_alone=True), arguments[0])
        return _result(config, with_lse, outputs, *arguments)

    def reverse(arguments: tuple[Operands, Array | None]) -> tuple[Result, Any]:
        result, outputs = _attend(derived, with_lse, *arguments)
        return result, (*arguments, outputs)

    needs_exact_lse = with_lse or sinks is not None or config.gives_weights
    derived = for_derivatives(config, operands).replace(rounds_lse=not needs_exact_lse)
    push = functools.partial(_tangent, derived, with_lse)
    return with_forward_mode(plain, reverse, push)((operands, sinks))


def row_max(outputs: Outputs) -> Array:
    """Each row's largest logit: -inf in a row without keys, and NaN if a logit is not finite."""
    assert outputs.offset is not None
    return lax.stop_gradient(jnp.where(jnp.isfinite(outputs.lse), outputs.offset, outputs.lse))


def _normaliser(outputs: Outputs, sinks: Array | None) -> Normaliser:
    if sinks is not None:
        outputs = counting_sinks(outputs, lead_of_keys(outputs, sinks), outputs.lse != -jnp.inf)
    assert outputs.offset is not None
    return lax.stop_gradient(Normaliser(outputs.lse, outputs.offset))


def _result(
    config: Config, with_lse: bool, outputs: Outputs, operands: Operands, sinks: Array | None
) -> Result:
    out, lse, rows = outputs.out, outputs.whole_lse, None
    if sinks is not None:
        rows = by_row(sinks, real_queries(operands), outputs)
        out = shrunk_output(outputs, rows) if operands.sinks is None else out
        lse = lse_with_sinks(outputs, rows)
    return Result(
        out,
        lse if with_lse else None,
        row_max(outputs) if config.max_logits else None,
        _normaliser(outputs, rows) if config.gives_weights else None,
    )


def _tangent(config: Config, with_lse: bool, needed: Any, changes: Any) -> Result:
    (operands, sinks, outputs), (of_operands, of_sinks) = needed, changes
    of_rows = Cotangents(*map(jnp.zeros_like, outputs[:2]))
    if jax.tree.leaves(of_operands):
        of_rows = primitives.tangent(config.for_forward(), operands, outputs, of_operands)
    if sinks is not None and of_sinks is None:
        of_sinks = jnp.zeros_like(sinks)

    def finished(out: Array, lse: Array, sinks: Array | None) -> Result:
        return _result(config, with_lse, outputs._replace(out=out, lse=lse), operands, sinks)

    return jax.jvp(finished, (*outputs[:2], sinks), (*of_rows[:2], of_sinks))[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    config: Config, with_lse: bool, operands: Operands, sinks: Array | None
) -> tuple[Result, Outputs]:
    """Also returns the forward pass's `Outputs`, for forward mode. They get no cotangent."""
    outputs = primitives.forward(config, operands)
    return _result(config, with_lse, outputs, operands, sinks), outputs


def _row_bias_gradient(
    bias: Array, outputs: Outputs, d_lse: Array | None, d_sinks: Array | None
) -> Array | None:
    """A bias that is constant along the keys moves only the logsumexp. Summing dS gives noise."""
    if d_lse is None and d_sinks is None:
        return None
    of_keys = (0 if d_lse is None else d_lse) - (0 if d_sinks is None else d_sinks)
    return summed_like(bias, jnp.where(outputs.lse != -jnp.inf, of_keys, 0)[..., None])


def _attend_forward(
    config: Config, with_lse: bool, primals: Any, sinks: Any
) -> tuple[tuple[Result, Outputs], Residuals]:
    operands, sinks = custom_vjp_primal_tree_values((primals, sinks))
    of_captures = (i for i, x in enumerate(primals.captures) if x.perturbed)
    of_bias, of_scale = (x is not None and x.perturbed for x in (primals.bias, primals.scale))
    config = for_gradients(config, operands, of_bias, of_captures, of_scale)
    config = for_derivatives(config, operands)
    outputs = checkpoint_name(primitives.forward(config, operands), config.checkpoint_name)
    result = _result(config, with_lse, outputs, operands, sinks)
    return (result, outputs), (config, operands, outputs, sinks)


def _attend_backward(
    _: Config, __: bool, residuals: Residuals, given: Any
) -> tuple[Operands, Array | None]:
    config, operands, outputs, sinks = residuals
    d_out, d_lse = without_zeros(given[0][:2])
    cotangents = Cotangents(jnp.zeros_like(outputs.out) if d_out is None else d_out, d_lse)
    of_sinks = None
    if sinks is not None:
        rows = by_row(sinks, real_queries(operands), outputs)
        outputs, cotangents, of_sinks = through_sinks(outputs, cotangents, rows)
    gradients = primitives.backward(config, operands, outputs, cotangents)
    d_bias, d_captures = gradients.bias, gradients.captures
    if operands.bias is not None and operands.bias.shape[-1] == 1:
        d_bias = _row_bias_gradient(operands.bias, outputs, d_lse, of_sinks)
    d_inputs = None
    if d_captures:
        # None is the cotangent of each index, and of each capture that is not learned.
        d_inputs = jax.tree.map(lambda _: None, operands.score_mod)._replace(
            captures=tuple(map(d_captures.get, range(len(operands.captures))))
        )
    d_sinks = None if sinks is None or of_sinks is None else sinks_gradient(sinks, of_sinks)
    d_tokens = Operands(*gradients[:3], operands.value_size)
    return d_tokens._replace(bias=d_bias, scale=gradients.scale, score_mod=d_inputs), d_sinks


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
