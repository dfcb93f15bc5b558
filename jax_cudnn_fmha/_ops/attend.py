"""The whole differentiable call as one primitive, so that vmap meets it before its derivative.

JAX would map a custom_vjp's backward rule, which gives each example a gradient of its own for a
shared bias, and sums those afterwards. Here the mapped axis becomes one more batch dimension, along
which the bias broadcasts, and the kernels do the sum.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_cudnn_fmha._core.dropout import with_dropout_keys
from jax_cudnn_fmha._core.problem import Config, Normaliser, Operands
from jax_cudnn_fmha._ops.autodiff import Result, differentiable, final
from jax_cudnn_fmha._ops.batching import with_mapped_axis
from jax_cudnn_fmha._ops.defining import define, jvp_by_expanding, lower_by_expanding
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._ops.primitives import result_types


def attend(config: Config, operands: Operands, sinks: Array | None, with_lse: bool) -> Result:
    operands, sinks = vary_together(operands, sinks)
    results = iter(_bind(config, with_lse, with_dropout_keys(operands), sinks))
    out, lse, row_max = (next(results) if x else None for x in (True, with_lse, config.max_logits))
    assert out is not None
    return Result(out, lse, row_max, Normaliser(*results) if config.gives_weights else None)


def _bind(config: Config, with_lse: bool, *groups: Any) -> Sequence[Array]:
    arrays, tree = jax.tree.flatten(groups)
    return _PRIMITIVE.bind(*arrays, config=config, with_lse=with_lse, tree=tree)


def _expanded(*arrays: Array, config: Config, with_lse: bool, tree: Any) -> list[Array]:
    return jax.tree.leaves(differentiable(config, with_lse, *tree.unflatten(arrays)))


def _lowered(*arrays: Array, config: Config, with_lse: bool, tree: Any) -> list[Array]:
    return jax.tree.leaves(final(config, with_lse, *tree.unflatten(arrays)))


def _abstract_eval(*avals: Any, config: Config, with_lse: bool, tree: Any) -> list[Any]:
    types = result_types("forward", config, tree.unflatten(avals)[0])
    return [types.out, *[types.lse] * (with_lse + config.max_logits + 2 * config.gives_weights)]


def _batch(
    arrays: Sequence[Array], mapped_axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int]]:
    config, tree = params["config"], params["tree"]
    (operands, sinks), (axes, sinks_axis) = tree.unflatten(arrays), tree.unflatten(mapped_axes)
    if sinks_axis is None:
        operands = with_mapped_axis(config, [operands], [axes])[0]
        results = _bind(config, params["with_lse"], operands, sinks)
    else:
        # Sinks have no batch dimensions.
        results = jax.vmap(functools.partial(_expanded, **params), tuple(mapped_axes))(*arrays)
    return results, [0] * len(results)


_PRIMITIVE = define(
    "fmha_attend",
    ("config", "with_lse", "tree"),
    jvp_by_expanding(_expanded),
    _abstract_eval,
    _batch,
    lower_by_expanding(_lowered),
)
