"""Gives a `custom_vjp` function forward mode too.

Its tangent is a linear primitive. Forward mode runs that, and reverse mode transposes it to the
function's own backward rule, so that it costs and keeps nothing more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn_fmha._ops.defining import jvp_by_expanding, nonzero, restricted

_PRIMITIVE = Primitive("fmha_linear")
_PRIMITIVE.multiple_results = True


def with_forward_mode(
    plain: Callable[[Any], Any],
    reverse: Callable[[Any], tuple[Any, Any]],
    push: Callable[[Any, Any], Any],
) -> Callable[[Any], Any]:
    """Gives `plain`, a function of one pytree, both forward and reverse mode.

    `reverse` gives the same result through a `custom_vjp`, and what `push` needs beside it.
    `push` takes that and the tangents, with None for zero, and gives the result's tangent.
    """

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        changes = jax.tree.map(lambda x: None if _is_zero(x) else x, tangents[0])
        of_moving, points, moving = restricted(reverse, primals[0], changes)
        result, linear, needed = jax.linearize(of_moving, points, has_aux=True)
        residuals, tree = jax.tree.flatten((linear, needed))
        types, of_changes = [*map(jax.typeof, moving)], jax.tree.structure(changes)

        def pushed(residuals: Sequence[Array], moving: Sequence[Array]) -> list[Array]:
            needed = jax.tree.unflatten(tree, residuals)[1]
            return jax.tree.leaves(push(needed, jax.tree.unflatten(of_changes, moving)))

        def pulled(residuals: Sequence[Array], cotangents: dict[int, Array]) -> list[Array]:
            # The backward rule must see which results have no cotangent.
            def used(moving: list[Array]) -> dict[int, Array]:
                results = jax.tree.leaves(jax.tree.unflatten(tree, residuals)[0](moving))
                return {i: results[i] for i in cotangents}

            return jax.linear_transpose(used, types)(cotangents)[0]

        result_types = tuple(jax.typeof(x).to_tangent_aval() for x in jax.tree.leaves(result))
        params = {"push": pushed, "pull": pulled, "count": len(residuals), "types": result_types}
        results = _PRIMITIVE.bind(*residuals, *moving, **params)
        return result, jax.tree.unflatten(jax.tree.structure(result), results)

    function = jax.custom_jvp(plain)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _expanded(*arrays: Array, push: Any, count: int, **_: Any) -> list[Array]:
    return push(arrays[:count], arrays[count:])


def _transpose(cotangents: Sequence[Any], *arrays: Any, pull: Any, count: int, **_: Any) -> Any:
    pairs = zip(arrays[count:], pull(arrays[:count], nonzero(cotangents)), strict=True)
    return [None] * count + [x if ad.is_undefined_primal(given) else None for given, x in pairs]


def _batch(
    axis: Any, arrays: Sequence[Array], mapped_axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int | None]]:
    if all(x is None for x in mapped_axes):
        return _PRIMITIVE.bind(*arrays, **params), [None] * len(params["types"])
    count = params["count"]
    # `push` and `pull` may hold collectives over the mapped axis, so it keeps its name.
    mapped = functools.partial(jax.vmap, axis_name=axis.name, spmd_axis_name=axis.spmd_name)
    residuals, changes = arrays[:count], mapped(lambda *xs: xs[count:], tuple(mapped_axes))(*arrays)

    def for_each(function: Any) -> Any:
        each = mapped(function, (tuple(mapped_axes[:count]), 0))
        return lambda residuals, vectors: each(tuple(residuals), vectors)

    push, pull = for_each(params["push"]), for_each(params["pull"])
    types = tuple(jax.make_jaxpr(push)(residuals, changes).out_avals)
    results = _PRIMITIVE.bind(*residuals, *changes, push=push, pull=pull, count=count, types=types)
    return results, [0] * len(results)


_PRIMITIVE.def_impl(_expanded)
_PRIMITIVE.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_expanded, multiple_results=True))
ad.primitive_jvps[_PRIMITIVE] = jvp_by_expanding(_expanded)
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
