"""The forward and backward primitives: abstract evaluation, batching and lowering."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from absl import logging
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jax.tree_util import PyTreeDef

from jax_cudnn_fmha._errors import FallbackWarning, UnsupportedError
from jax_cudnn_fmha._problem import (
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    differentiated,
    stats_dtype,
)
from jax_cudnn_fmha._route.route import PassName, Route, choose
from jax_cudnn_fmha._transforms.batching import flatten, unflatten, with_mapped_axis

_warned_causes: set[str] = set()


def forward(config: Config, operands: Operands) -> Outputs:
    return Outputs(*_bind(_PRIMITIVES["forward"], config.for_forward(), operands))


def backward(
    config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    return Gradients(*_bind(_PRIMITIVES["backward"], config, operands, outputs, cotangents))


def _bind(primitive: Primitive, config: Config, *groups: Any) -> Sequence[Array]:
    arrays, tree = jax.tree.flatten(groups)
    return primitive.bind(*arrays, config=config, tree=tree)


def _forward_avals(*avals: ShapedArray, config: Config, tree: PyTreeDef) -> list[ShapedArray]:
    (operands,) = tree.unflatten(avals)
    query = operands.query
    *batch, t, n, _ = query.shape
    *batch_spec, t_spec, n_spec, _ = query.sharding.spec
    stats = query.update(
        shape=(*batch, n, t),
        dtype=stats_dtype(operands),
        weak_type=False,
        sharding=query.sharding.update(spec=PartitionSpec(*batch_spec, n_spec, t_spec)),
    )
    out = query.update(shape=(*batch, t, n, operands.sizes.e), weak_type=False)
    return [out, stats] if operands.bias is None else [out, stats, stats]


def _backward_avals(*avals: ShapedArray, config: Config, tree: PyTreeDef) -> list[ShapedArray]:
    return jax.tree.leaves(differentiated(config, tree.unflatten(avals)[0]))


def _batch(
    primitive: Primitive,
    arrays: Sequence[Array],
    mapped_axes: Sequence[int | None],
    *,
    config: Config,
    tree: PyTreeDef,
) -> tuple[Sequence[Array], list[int]]:
    size = next(x.shape[a] for x, a in zip(arrays, mapped_axes, strict=True) if a is not None)
    groups = with_mapped_axis(config, size, tree.unflatten(arrays), tree.unflatten(mapped_axes))
    results = _bind(primitive, config, *groups)
    return results, [0] * len(results)


def _announce(platform: str, pass_name: PassName, config: Config, route: Route) -> None:
    logging.vlog(1, "jax_cudnn_fmha %s pass: %s", pass_name, route)
    if route.backend != "blockwise" or config.implementation == "xla":
        return
    if config.implementation == "cudnn":
        raise UnsupportedError(
            f'implementation="cudnn" cannot run the {pass_name} pass: {route.reason}.'
        )
    if platform == "cuda" and route.reason not in _warned_causes:
        _warned_causes.add(route.reason)
        warnings.warn(
            f"jax_cudnn_fmha uses its slower blockwise backend: {route.reason}. "
            'Pass implementation="xla" to choose that backend without this warning.',
            FallbackWarning,
            stacklevel=1,
        )


def _lower(
    pass_name: PassName,
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: Any,
    config: Config,
    tree: PyTreeDef,
) -> Any:
    def run(*arrays: Array) -> list[Array]:
        groups = tree.unflatten(arrays)
        flat = [flatten(group, groups[0].query.shape[:-3]) for group in groups]
        route, backend = choose(platform, pass_name, config, *flat)
        _announce(platform, pass_name, config, route)
        return jax.tree.leaves(unflatten(getattr(backend, pass_name)(config, *flat), groups[0]))

    def plain(avals: Sequence[Any]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    # Adapters and backends know nothing of meshes, so their arrays' types must not name one.
    context = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return mlir.lower_fun(run, multiple_results=True)(context, *values)


def _no_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "jax_cudnn_fmha has no second derivatives. "
        'For those, use jax.nn.dot_product_attention(..., implementation="xla").'
    )


def _with_jit(function: Any, *arrays: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return function(*arrays, **params)


def _define(pass_name: PassName, abstract_eval: Any) -> Primitive:
    primitive = Primitive(f"fmha_{pass_name}")
    primitive.multiple_results = True
    # The primitive has only a lowering, so it needs jit even under jax.disable_jit.
    compiled = jax.jit(primitive.bind, static_argnames=("config", "tree"))
    primitive.def_impl(functools.partial(_with_jit, compiled))
    primitive.def_abstract_eval(abstract_eval)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = _no_second_derivative
    mlir.register_lowering(primitive, functools.partial(_lower, pass_name, "another platform"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, pass_name, platform), platform)
    return primitive


_PRIMITIVES = {
    "forward": _define("forward", _forward_avals),
    "backward": _define("backward", _backward_avals),
}
