"""The fused call as the rewriter needs it: with each row's softmax statistics, and with
derivatives over any cache, since the model that it replaces has them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.attention import DEFAULTS, Reduced, prepared, reduce_arguments
from jax_cudnn_fmha._api.layouts import arranged
from jax_cudnn_fmha._core.kv_cache import dequantised
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._ops.attend import attend
from jax_cudnn_fmha._ops.autodiff import Result
from jax_cudnn_fmha._ops.defining import partial_jvp, without_zeros


class Rows(NamedTuple):
    """The output, and under `return_residual` or `return_max_logits` statistics [..., T, N, 1]."""

    out: Array
    # The row max, or without `return_max_logits` the logsumexp. It has no derivative.
    largest: Array | None = None
    # The logsumexp minus `largest`, or 0 in a row without keys.
    log_sum: Array | None = None


@functools.partial(jax.jit, static_argnums=0)
def _run(config: Config, operands: Operands, sinks: Array | None) -> Result:
    return attend(config, prepared(config, operands), sinks, True)


def _jvp_over_scales(config: Config, primals: Any, tangents: Any) -> Any:
    def of_true_keys(given: tuple[Operands, Array | None]) -> Result:
        return _run(config, dequantised(arranged(given[0])), given[1])

    return partial_jvp(of_true_keys, primals, without_zeros(tangents))


_run_over_scales = jax.custom_jvp(_run, nondiff_argnums=(0,))
_run_over_scales.defjvp(_jvp_over_scales, symbolic_zeros=True)


def run_rows(reduced: Reduced) -> tuple[Rows, Array]:
    """The rows, and their logsumexp [..., T, N] without a derivative."""
    config, operands, sinks, with_lse = reduced
    out, *found, _ = (_run_over_scales if operands.kv_scales else _run)(config, operands, sinks)
    lse, row_max = jax.tree.map(lambda x: x.swapaxes(-1, -2), found)
    if not (with_lse or config.max_logits):
        return Rows(out), lax.stop_gradient(lse)
    largest = lax.stop_gradient(lse if row_max is None else row_max)
    log_sum = jnp.where(largest == -jnp.inf, 0, lse - largest)
    return Rows(out, largest[..., None], log_sum[..., None]), lax.stop_gradient(lse)


def attend_rows(arguments: Mapping[str, Any]) -> tuple[Rows, Array]:
    """`run_rows` for the arguments of `dot_product_attention`, given by name."""
    return run_rows(reduce_arguments(DEFAULTS | dict(arguments)))
