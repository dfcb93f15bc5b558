"""The forward and backward primitives: abstract evaluation, batching and lowering."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jax_cudnn_fmha._core.errors import FallbackWarning, UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Route
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    PassName,
    differentiated,
    stats_dtype,
)
from jax_cudnn_fmha._dispatch import choose, lasting_refusal
from jax_cudnn_fmha._ops import partitioning
from jax_cudnn_fmha._ops.batching import (
    flatten,
    unflatten,
    with_mapped_axis,
    with_mapped_captures,
)
from jax_cudnn_fmha._ops.defining import define

_warned_causes: set[str] = set()


def forward(config: Config, operands: Operands) -> Outputs:
    return _bind("forward", config.for_forward(), operands)


def backward(
    config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    return _bind("backward", config, operands, outputs, cotangents)


def _bind(pass_name: PassName, config: Config, *groups: Any) -> Any:
    arrays, tree = jax.tree.flatten(groups)
    results = _PRIMITIVES[pass_name].bind(*arrays, config=config, tree=tree)
    types = result_types(pass_name, config, jax.tree.map(jax.typeof, groups[0]))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def result_types(pass_name: PassName, config: Config, operands: Any) -> Any:
    """Derived from the operands' types, which keeps their shardings and varying axes."""
    if pass_name == "backward":
        return differentiated(config, operands)
    query = operands.query
    *batch, t, n, _ = query.shape
    *batch_spec, t_spec, n_spec, _ = query.sharding.spec

    def like_query(shape: tuple[int, ...], dtype: Any, *spec: Any) -> Any:
        sharding = query.sharding.update(spec=PartitionSpec(*batch_spec, *spec))
        return query.update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=sharding)

    stats = like_query((n, t), stats_dtype(operands), n_spec, t_spec)
    return Outputs(
        like_query((t, n, operands.sizes.e), query.dtype, t_spec, n_spec, None),
        stats,
        stats,
        None if operands.dropout_seed is None else like_query((n,), np.dtype(np.int32), n_spec),
    )


def _abstract_eval(
    pass_name: PassName, *avals: ShapedArray, config: Config, tree: PyTreeDef
) -> list[ShapedArray]:
    return jax.tree.leaves(result_types(pass_name, config, tree.unflatten(avals)[0]))


def _batch(
    pass_name: PassName,
    arrays: Sequence[Array],
    mapped_axes: Sequence[int | None],
    *,
    config: Config,
    tree: PyTreeDef,
) -> tuple[Sequence[Array], list[int]]:
    groups = with_mapped_axis(config, tree.unflatten(arrays), tree.unflatten(mapped_axes))
    results = jax.tree.leaves(with_mapped_captures(_bind(pass_name, config, *groups)))
    return results, [0] * len(results)


def _announce(platform: str, pass_name: PassName, config: Config, route: Route) -> None:
    logging.vlog(1, "jax_cudnn_fmha %s pass: %s", pass_name, route)
    if route.backend != "blockwise" or config.implementation == "xla":
        return
    if config.implementation is not None:
        raise UnsupportedError(
            f'implementation="{config.implementation}" cannot run the {pass_name} pass: '
            f"{route.reason}."
        )
    if platform == "cuda" and route.reason not in _warned_causes:
        _warned_causes.add(route.reason)
        warnings.warn(
            f"jax_cudnn_fmha uses its slower blockwise backend: {route.reason}. "
            'Pass implementation="xla" to choose that backend without this warning.',
            FallbackWarning,
            stacklevel=1,
        )


def _draw_size(route: Route, operands: Operands) -> int:
    """cuDNN's mask depends on the examples and heads that share a seed. This stands for them."""
    assert operands.dropout_seed is not None
    examples = operands.sizes.b // max(len(operands.dropout_seed), 1)
    return hash((examples, operands.sizes.n)) % 2**31 if route.implementation == "cudnn" else -1


def _run(pass_name: PassName, platform: str, config: Config, *groups: Any) -> Any:
    """The pass on one device."""
    operands, *rest = (flatten(group, groups[0].query.shape[:-3]) for group in groups)
    draws, draw_size = operands.dropout_seed is not None, None
    if pass_name == "backward":
        draw_size, rest[0] = rest[0].draw_size, rest[0]._replace(draw_size=None)
    route, backend = choose(Call(platform, config, operands, *rest))
    _announce(platform, pass_name, config, route)
    if draw_size is not None:
        # Another program may have run the forward pass, and split it otherwise among the devices.
        # Its mask cannot be drawn again here, and NaN is better than wrong gradients.
        same = (draw_size == _draw_size(route, operands))[..., None]
        rest[0] = rest[0]._replace(lse=jnp.where(same, rest[0].lse, jnp.nan))
    result = getattr(backend, pass_name)(config, operands, *rest)
    if draws and pass_name == "forward":
        draw_size = jnp.full(result.lse.shape[:2], _draw_size(route, operands), jnp.int32)
        result = result._replace(draw_size=draw_size)
    return unflatten(result, groups[0])


def _lower(
    pass_name: PassName,
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: Any,
    config: Config,
    tree: PyTreeDef,
) -> Any:
    groups = tree.unflatten(context.avals_in)
    operands, token = groups[0], None
    if operands.dropout_seed is not None:
        token = config.for_forward(), operands.query.shape, operands.key.shape
    if refusal := lasting_refusal(Call(platform, config, *groups)):
        # Under Auto axes XLA's compiler asks for the route, and would hide the error's type.
        _announce(platform, pass_name, config, refusal)
    call = partitioning.Pass(
        functools.partial(_run, pass_name, platform, config),
        groups,
        result_types(pass_name, config, operands),
        f"{pass_name} {config} {tree}",
        token,
    )
    return partitioning.lower(context, call, functools.partial(_bind, pass_name, config), values)


def _no_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "jax_cudnn_fmha has no second derivatives. "
        'For those, use jax.nn.dot_product_attention(..., implementation="xla").'
    )


def _define(pass_name: PassName) -> Primitive:
    rules = (functools.partial(rule, pass_name) for rule in (_abstract_eval, _batch, _lower))
    return define(f"fmha_{pass_name}", ("config", "tree"), _no_second_derivative, *rules)


_PRIMITIVES = {"forward": _define("forward"), "backward": _define("backward")}
