"""Lays out the values that XLA computes ahead for a modifier as terms.

Each term is an array for XLA and an argument of the kernels. So where there are many values, the
small ones of one kind share a term, in which each token has their entries side by side.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, Var

from jax_cudnn_fmha._backends.flash.codegen import scalars
from jax_cudnn_fmha._backends.flash.codegen.scalars import NotCompiled
from jax_cudnn_fmha._backends.flash.codegen.terms import Side, Term
from jax_cudnn_fmha._backends.flash.codegen.values import is_small
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.modifiers.derivatives import guarded, guarded_all
from jax_cudnn_fmha._core.problem import BATCH, HEAD, KEY, ROW

# Up to this many values each get a term of their own, whose loads are then contiguous across a
# warp.
_MOST_UNPACKED = 16
# A term takes 16 of the 4096 bytes of a kernel's arguments, and a kernel may have two modifiers.
MOST_TERMS = 64
# XLA computes this many values in one fusion. One concatenation of hundreds compiles for minutes.
_RUN = 8

Sources = Callable[[Any], frozenset[int]]


def _side(reads: frozenset[int]) -> Side:
    by_row, by_key = ROW in reads, KEY in reads
    return "distance" if by_row and by_key else "query" if by_row else "key" if by_key else None


def groups(values: Sequence[Var], sources: Sources) -> list[list[Var]]:
    """Groups the values that are computed ahead, one group for each term. Raises NotCompiled."""

    def kind(var: Var) -> Hashable:
        if len(values) <= _MOST_UNPACKED or not is_small(var):
            return var
        return scalars.held_as(jaxprs.type_of(var).dtype), sources(var) & {BATCH, HEAD, ROW, KEY}

    found: dict[Hashable, list[Var]] = {}
    for var in values:
        if not 0 < (size := jaxprs.type_of(var).size) < 2**31:
            raise NotCompiled(f"an array of {size} entries")
        found.setdefault(kind(var), []).append(var)
    if len(found) > MOST_TERMS:
        raise NotCompiled(f"loads from more than {MOST_TERMS} arrays")
    return [*found.values()]


def _side_by_side(jaxpr: Jaxpr, group: Sequence[Var]) -> Callable[..., Array]:
    parts, dtype = guarded_all(jaxpr, group), scalars.held_as(jaxprs.type_of(group[0]).dtype)

    def function(*inputs: Array) -> Array:
        flat = [x.astype(dtype).ravel() for x in parts(*inputs)]
        runs = [jnp.concatenate(flat[i : i + _RUN]) for i in range(0, len(flat), _RUN)]
        return jnp.concatenate(lax.optimization_barrier(runs))

    return function


def term_of(jaxpr: Jaxpr, group: Sequence[Var], sources: Sources) -> Term:
    reads = frozenset[int]().union(*map(sources, group))
    function = guarded(jaxpr, group[0]) if len(group) == 1 else _side_by_side(jaxpr, group)
    return Term(function, reads, _side(reads), sum(jaxprs.type_of(x).size for x in group))
