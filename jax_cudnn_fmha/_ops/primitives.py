"""The primitives of the three passes: types, batching, lowering and derivatives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jax_cudnn_fmha._core.jaxprs import without_mesh
from jax_cudnn_fmha._core.offers import Call
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    PassName,
    differentiated,
    for_gradients,
    stats_dtype,
)
from jax_cudnn_fmha._core.problem.outputs import remainder_dtype, remainder_runs
from jax_cudnn_fmha._dispatch import check_repeatable, lasting_refusal
from jax_cudnn_fmha._ops import on_device, partitioning
from jax_cudnn_fmha._ops.batching import flatten_groups, with_mapped_axis, with_mapped_captures
from jax_cudnn_fmha._ops.defining import define, nonzero
from jax_cudnn_fmha._ops.higher_order import Point, transposed


def forward(config: Config, operands: Operands) -> Outputs:
    return _bind("forward", config.for_forward(), operands)


def backward(
    config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    return _bind("backward", config, operands, outputs, cotangents)


def tangent(config: Config, operands: Operands, outputs: Outputs, changes: Any) -> Cotangents:
    """The tangent pass. `changes` is like the operands, with each one's tangent or None."""
    captures = {i: x for i, x in enumerate(changes.captures) if x is not None}
    config = for_gradients(
        config, operands, changes.bias is not None, captures, changes.scale is not None
    )
    pairs = zip(operands.qkv, changes.qkv, strict=True)
    query, key, value = (jnp.zeros_like(primal) if x is None else x for primal, x in pairs)
    tangents = differentiated(config, changes._replace(query=query, key=key, value=value))
    result = _bind("tangent", config, operands, outputs, tangents)
    if changes.bias is None or config.bias_grad:
        return result
    # A bias that is constant along the keys moves only the logsumexp.
    shift = changes.bias[..., 0].astype(outputs.lse.dtype)
    return result._replace(lse=result.lse + jnp.where(outputs.lse != -jnp.inf, shift, 0))


def _bind(pass_name: PassName, config: Config, *groups: Any) -> Any:
    arrays, tree = jax.tree.flatten(groups)
    results = _PRIMITIVES[pass_name].bind(*arrays, config=config, tree=tree)
    types = result_types(pass_name, config, jax.tree.map(jax.typeof, groups[0]))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def result_types(pass_name: PassName, config: Config, operands: Any) -> Any:
    """A pass's result types. Made from the operands', they keep shardings and varying axes."""
    if pass_name == "backward":
        return differentiated(config, operands)
    query = operands.query
    *batch, t, n, _ = query.shape
    *batch_spec, t_spec, n_spec, _ = query.sharding.spec

    def like_query(shape: tuple[int, ...], dtype: Any, *spec: Any) -> Any:
        sharding = query.sharding.update(spec=PartitionSpec(*batch_spec, *spec))
        return query.update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=sharding)

    stats = like_query((n, t), stats_dtype(operands), n_spec, t_spec)
    out = like_query((t, n, operands.sizes.e), query.dtype, t_spec, n_spec, None)
    if pass_name == "tangent":
        return Cotangents(out, stats)
    outputs = Outputs(out, stats, stats)
    if operands.dropout_seed is not None:
        outputs = outputs._replace(draw_size=like_query((n,), np.dtype(np.int32), n_spec))
    if not config.keeps_remainder:
        return outputs
    unit = like_query((n, t, remainder_runs(operands.sizes.e)), stats.dtype, n_spec, t_spec, None)
    return outputs._replace(
        remainder=out.update(dtype=remainder_dtype(config)), remainder_unit=unit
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
    given, axes = tree.unflatten(arrays), tree.unflatten(mapped_axes)
    result = _bind(pass_name, config, *with_mapped_axis(config, given, axes))
    results = jax.tree.leaves(with_mapped_captures(result, given[0], axes[0]))
    return results, [0] * len(results)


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
    # Refuse now what no shard can run: under Auto axes the route is chosen inside XLA's compiler,
    # which would hide the error's type.
    if pass_name == "tangent":
        with without_mesh():
            jax.eval_shape(
                lambda x: check_repeatable(Call(platform, config, *flatten_groups(config, x))),
                jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands),
            )
    elif refusal := lasting_refusal(Call(platform, config, *groups)):
        on_device.announce(platform, pass_name, config, refusal)
    call = partitioning.Pass(
        functools.partial(on_device.run, pass_name, platform, config),
        groups,
        result_types(pass_name, config, operands),
        platform,
        f"{pass_name} {config} {tree}",
        token,
    )
    return partitioning.lower(context, call, functools.partial(_bind, pass_name, config), values)


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, config: Config, tree: PyTreeDef
) -> tuple[Any, Any]:
    """The logsumexp's tangent goes to `lse`, and the offset counts as a constant."""
    (operands,), moving = tree.unflatten(primals), nonzero(tangents)
    (changes,) = tree.unflatten(map(moving.get, range(len(primals))))
    outputs = _bind("forward", config, operands)
    results = jax.tree.leaves(outputs)
    constants = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[2:])
    return results, [*tangent(config, operands, outputs, changes)[:2], *constants]


@dataclasses.dataclass(frozen=True)
class _InPlainJax:
    """A pass as a function for higher_order.py."""

    pass_name: PassName
    config: Config
    tree: PyTreeDef

    def __call__(self, platform: str, _: int, *arrays: Array) -> list[Array]:
        groups = self.tree.unflatten(arrays)
        return jax.tree.leaves(
            on_device.run(self.pass_name, platform, self.config, *groups, differentiable=True)
        )


def _second_jvp(
    pass_name: PassName, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    results = _PRIMITIVES[pass_name].bind(*primals, **params)
    return results, Point(_InPlainJax(pass_name, **params), primals, results).pushed(tangents)


def _transpose_backward(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> Any:
    results = differentiated(params["config"], params["tree"].unflatten(arrays)[0])
    point = Point(_InPlainJax("backward", **params), arrays, jax.tree.leaves(results))
    return transposed(point, cotangents)


def _transpose_tangent(given: Sequence[Any], *arrays: Any, config: Config, tree: PyTreeDef) -> Any:
    operands, outputs, _ = tree.unflatten(arrays)
    cotangents = Cotangents(ad.instantiate_zeros(given[0]), nonzero(given).get(1))
    gradients = jax.tree.leaves(backward(config, operands, outputs, cotangents))
    pairs = zip(arrays, [None] * (len(arrays) - len(gradients)) + gradients, strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _define(pass_name: PassName) -> Primitive:
    rules = (functools.partial(rule, pass_name) for rule in (_abstract_eval, _batch, _lower))
    jvp = _forward_jvp if pass_name == "forward" else functools.partial(_second_jvp, pass_name)
    return define(f"fmha_{pass_name}", ("config", "tree"), jvp, *rules)


_PRIMITIVES = {name: _define(name) for name in get_args(PassName)}
ad.primitive_transposes[_PRIMITIVES["backward"]] = _transpose_backward
ad.primitive_transposes[_PRIMITIVES["tangent"]] = _transpose_tangent
