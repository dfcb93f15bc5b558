"""Registers the rules of a primitive that chooses its kernels when it is lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def _with_jit(function: Any, *arrays: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return function(*arrays, **params)


def define(
    name: str, params: Sequence[str], jvp: Rule, abstract_eval: Rule, batch: Rule, lower: Rule
) -> Primitive:
    """`lower` takes the platform first."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    # The primitive has only a lowering, so it needs jit even under jax.disable_jit.
    compiled = jax.jit(primitive.bind, static_argnames=params)
    primitive.def_impl(functools.partial(_with_jit, compiled))
    primitive.def_abstract_eval(abstract_eval)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    mlir.register_lowering(primitive, functools.partial(lower, "another platform"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)
    return primitive
