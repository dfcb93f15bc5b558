"""Rewrites a modifier's branches and short loops as straight-line code, which kernels can run.

A `cond` becomes a select among all its branches, and a `scan` is unrolled. Control flow that reads
neither the score nor both positions stays, since XLA computes it ahead of the kernels.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.modifiers.derivatives import can_be_guarded, is_nonlinear
from jax_cudnn_fmha._core.problem import KEY, ROW, SCORE

# A `scan` is unrolled if the operations in its body, times its steps, are at most so many.
MOST_UNROLLED_OPERATIONS = 1024


class Rules(NamedTuple):
    # The call primitives to inline, by name.
    calls: Container[str]
    has_derivatives: bool


def _flat(rules: Rules, body: Any) -> Any:
    """A branch or a loop's body as a closed jaxpr, with its own calls and control flow inlined."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in body.in_avals]
    plain = jax.make_jaxpr(lambda *xs: jaxprs.simplified(body, xs, rules.calls, None))(*types)
    apply = functools.partial(_inlined, rules)
    return jax.make_jaxpr(lambda *xs: jaxprs.run(plain, xs, apply))(*types)


def _leaks(branch: Jaxpr) -> dict[JaxprEqn, list[int]]:
    """The operands whose cotangents may be NaN although that of the branch's result is zero."""
    sources = jaxprs.sources(branch, jaxprs.carries_gradients)
    floats = {i for i, x in enumerate(branch.invars) if jaxprs.is_float(jaxprs.type_of(x).dtype)}
    return {
        equation: places
        for equation in filter(is_nonlinear, branch.eqns)
        if (places := [i for i, x in enumerate(equation.invars) if sources(x) & floats])
    }


def _guarding(leaks: dict[JaxprEqn, list[int]], is_taken: Array) -> jaxprs.Apply:
    """Stops the derivatives by the operands in `leaks`, unless the branch is taken.

    Guards on the branch's own operands would select whole tables for each score.
    """

    def apply(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Array]:
        places = leaks.get(equation, ())
        guarded = [
            lax.select(is_taken, x, lax.stop_gradient(x)) if i in places else x
            for i, x in enumerate(arguments)
        ]
        return jaxprs.bind(equation, guarded)

    return apply


def _selected(rules: Rules, equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    branches = [_flat(rules, x) for x in equation.params["branches"]]
    leaks = [_leaks(x.jaxpr) if rules.has_derivatives else {} for x in branches]
    is_guardable = all(can_be_guarded(x) for own in leaks for x in own)
    # Under `lax.platform_dependent`, a branch need not lower on another's platform.
    if not is_guardable or equation.params.get("branches_platforms"):
        return jaxprs.bind(equation, arguments)
    index, *operands = arguments
    results: list[Any] = []
    for number, (branch, own) in enumerate(zip(branches, leaks, strict=True)):
        is_taken = jnp.equal(index, number)
        values = jaxprs.run(branch, operands, _guarding(own, is_taken))
        pairs = zip(values, results, strict=True)
        results = [lax.select(is_taken, *pair) for pair in pairs] if number else values
    return results


def _parts_of_a_scan(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Sequence[Any]]:
    """Splits a scan's arguments into the constants, the carry, and the arrays that it scans."""
    params = equation.params
    # Newer releases of JAX describe the inputs by a tree.
    if "ft_in" in params:
        constants, carried, _ = map(len, params["ft_in"].unpack())
    else:
        constants, carried = params["num_consts"], params["num_carry"]
    end = constants + carried
    return arguments[:constants], arguments[constants:end], arguments[end:]


def _unrolled(rules: Rules, equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    body, length = _flat(rules, equation.params["jaxpr"]), equation.params["length"]
    if not 0 < length * max(len(body.eqns), 1) <= MOST_UNROLLED_OPERATIONS:
        return jaxprs.bind(equation, arguments)
    constants, carry, arrays = _parts_of_a_scan(equation, arguments)
    order, outputs = slice(None, None, -1 if equation.params["reverse"] else 1), []
    for step in range(length)[order]:
        rows = (lax.index_in_dim(x, step, keepdims=False) for x in arrays)
        results = jaxprs.run(body, [*constants, *carry, *rows], jaxprs.bind)
        carry = results[: len(carry)]
        outputs.append(results[len(carry) :])
    return [*carry, *map(jnp.stack, zip(*outputs[order], strict=True))]


_REWRITES = {"cond": _selected, "scan": _unrolled}


def _inlined(rules: Rules, equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    if (rewrite := _REWRITES.get(equation.primitive.name)) is None:
        return jaxprs.bind(equation, arguments)
    return rewrite(rules, equation, arguments)


def as_straight_line(jaxpr: Jaxpr, rules: Rules) -> Callable[..., list[Any]] | None:
    """The modifier as a function of the same inputs, or None if there is nothing to rewrite."""
    sources = jaxprs.sources(jaxpr)

    def is_for_each_score(equation: JaxprEqn) -> bool:
        reads = frozenset[int]().union(*map(sources, equation.invars))
        return SCORE in reads or {ROW, KEY} <= reads

    chosen = {x for x in jaxpr.eqns if x.primitive.name in _REWRITES and is_for_each_score(x)}

    def apply(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
        if equation in chosen:
            return _inlined(rules, equation, arguments)
        return jaxprs.bind(equation, arguments)

    return (lambda *inputs: jaxprs.run(jaxpr, inputs, apply)) if chosen else None
