"""The primitives of the three passes: their types, refusals and derivatives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.jaxprs import without_mesh
from jax_cudnn_fmha._core.offers import Call
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs, PassName
from jax_cudnn_fmha._core.problem.outputs import remainder_dtype, remainder_runs
from jax_cudnn_fmha._dispatch import check_repeatable, lasting_refusal
from jax_cudnn_fmha._ops import on_device
from jax_cudnn_fmha._ops.batching import flatten_groups
from jax_cudnn_fmha._ops.defining import nonzero, or_none, zero_tangents
from jax_cudnn_fmha._ops.higher_order import Point, transposed
from jax_cudnn_fmha._ops.pass_primitive import PassPrimitive


def forward(config: Config, operands: Operands) -> Outputs:
    return _PASSES["forward"](config.for_forward(), operands)


def backward(
    config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    return _PASSES["backward"](config, operands, outputs, cotangents)


def tangent(config: Config, operands: Operands, outputs: Outputs, changes: Any) -> Cotangents:
    """The tangent pass. `changes` is like the operands, with each one's tangent or None."""
    captures = {i: x for i, x in enumerate(changes.captures) if x is not None}
    config = problem.for_gradients(
        config, operands, changes.bias is not None, captures, changes.scale is not None
    )
    zeros = {
        name: jax.tree.map(jnp.zeros_like, getattr(operands, name))
        for name in ("query", "key", "value")
        if getattr(changes, name) is None
    }
    tangents = problem.differentiated(config, changes._replace(**zeros))
    result = _PASSES["tangent"](config, operands, outputs, tangents)
    if changes.bias is None or config.bias_grad:
        return result
    # A bias that is constant along the keys moves only the logsumexp.
    shift = changes.bias[..., 0].astype(outputs.lse.dtype)
    return result._replace(lse=result.lse + jnp.where(outputs.lse != -jnp.inf, shift, 0))


def result_types(pass_name: PassName, config: Config, operands: Any) -> Any:
    """A pass's result types. Made from the operands', they keep shardings and varying axes."""
    if pass_name == "backward":
        return problem.differentiated(config, operands)
    query = operands.query
    *batch, t, n, _ = query.shape
    *batch_spec, t_spec, n_spec, _ = query.sharding.spec

    def like_query(shape: tuple[int, ...], dtype: Any, *spec: Any) -> Any:
        sharding = query.sharding.update(spec=PartitionSpec(*batch_spec, *spec))
        return query.update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=sharding)

    stats = like_query((n, t), problem.stats_dtype(operands), n_spec, t_spec)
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


def _check(pass_name: PassName, platform: str, config: Config, operands: Any, *rest: Any) -> None:
    """Refuses what no shard can run.

    Under Auto axes the route is chosen later, inside XLA's compiler, which hides an error's type.
    """
    if pass_name == "tangent":
        with without_mesh():
            jax.eval_shape(
                lambda x: check_repeatable(Call(platform, config, *flatten_groups(config, x))),
                jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands),
            )
    elif refusal := lasting_refusal(Call(platform, config, operands, *rest)):
        on_device.announce(platform, pass_name, config, refusal)


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, config: Config, tree: PyTreeDef
) -> tuple[Any, Any]:
    """The logsumexp's tangent goes to `lse`, and the offset counts as a constant."""
    (operands,), (changes,) = tree.unflatten(primals), tree.unflatten(or_none(tangents))
    outputs = _PASSES["forward"](config, operands)
    results = jax.tree.leaves(outputs)
    return results, [*tangent(config, operands, outputs, changes)[:2], *zero_tangents(results[2:])]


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
    results = _PASSES[pass_name].primitive.bind(*primals, **params)
    return results, Point(_InPlainJax(pass_name, **params), primals, results).pushed(tangents)


def _transpose_backward(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> Any:
    results = problem.differentiated(params["config"], params["tree"].unflatten(arrays)[0])
    point = Point(_InPlainJax("backward", **params), arrays, jax.tree.leaves(results))
    return transposed(point, cotangents)


def _transpose_tangent(given: Sequence[Any], *arrays: Any, config: Config, tree: PyTreeDef) -> Any:
    operands, outputs, _ = tree.unflatten(arrays)
    cotangents = Cotangents(ad.instantiate_zeros(given[0]), nonzero(given).get(1))
    gradients = jax.tree.leaves(backward(config, operands, outputs, cotangents))
    pairs = zip(arrays, [None] * (len(arrays) - len(gradients)) + gradients, strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _define(name: PassName) -> PassPrimitive:
    types, run, check = (functools.partial(f, name) for f in (result_types, on_device.run, _check))
    jvp = _forward_jvp if name == "forward" else functools.partial(_second_jvp, name)
    return PassPrimitive(f"fmha_{name}", types, run, jvp, check, pass_name=name)


_PASSES = {name: _define(name) for name in get_args(PassName)}
ad.primitive_transposes[_PASSES["backward"].primitive] = _transpose_backward
ad.primitive_transposes[_PASSES["tangent"].primitive] = _transpose_tangent
