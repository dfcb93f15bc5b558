"""Registers the rules of a primitive that chooses its kernels when it is lowered."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def nonzero(vector: Sequence[Any] | Mapping[int, Any]) -> dict[int, Array]:
    """The tangents or cotangents that are no symbolic zeros, by their place."""
    entries = vector.items() if isinstance(vector, Mapping) else enumerate(vector)
    return {place: x for place, x in entries if type(x) is not ad.Zero}


def or_none(tangents: Sequence[Any]) -> list[Array | None]:
    """The tangents, with None for each symbolic zero."""
    return [None if type(x) is ad.Zero else x for x in tangents]


def without_zeros(tangents: Any) -> Any:
    """`or_none` for the pytree that a `custom_jvp` or `custom_vjp` rule is given."""
    return jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents)


def zero_tangents(results: Sequence[Array]) -> list[Any]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def restricted(function: Rule, primals: Any, changes: Any) -> tuple[Rule, list[Array], list[Array]]:
    """A function of just the arrays whose change is not None, those arrays, and their changes.

    The rules inside it then see which operands are not differentiated.
    """
    arrays, tree = jax.tree.flatten(primals)
    moves = jax.tree.leaves(jax.tree.map(lambda _, x: x is not None, primals, changes))
    places = [i for i, x in enumerate(moves) if x]

    def of_moving(moving: Sequence[Array]) -> Any:
        given = dict(zip(places, moving, strict=True))
        return function(jax.tree.unflatten(tree, [given.get(*x) for x in enumerate(arrays)]))

    return of_moving, [jnp.asarray(arrays[i]) for i in places], jax.tree.leaves(changes)


def partial_jvp(function: Rule, primals: Any, changes: Any) -> tuple[Any, Any]:
    """`jax.jvp` for a function of one pytree, with None for a tangent of zero."""
    of_moving, points, moving = restricted(function, primals, changes)
    return jax.jvp(of_moving, (points,), (moving,))


def jvp_by_expanding(expanded: Rule) -> Rule:
    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return partial_jvp(lambda xs: expanded(*xs, **params), [*primals], or_none(tangents))

    return jvp


def lower_by_expanding(expanded: Rule) -> Rule:
    lower = mlir.lower_fun(expanded, multiple_results=True)
    return lambda _platform, *arguments, **params: lower(*arguments, **params)


def define(
    name: str, params: Sequence[str], jvp: Rule, abstract_eval: Rule, batch: Rule, lower: Rule
) -> Primitive:
    """A primitive with several results and these rules. `lower` takes the platform first."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    # The primitive has only a lowering, so it needs jit even under jax.disable_jit.
    compiled = jax.jit(primitive.bind, static_argnames=params)
    primitive.def_impl(jax.disable_jit(False)(compiled))
    primitive.def_abstract_eval(abstract_eval)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    mlir.register_lowering(primitive, functools.partial(lower, "another platform"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)
    return primitive
