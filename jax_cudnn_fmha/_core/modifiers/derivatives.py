"""What the gradients of a `score_mod`'s arrays need beyond JAX's own rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import Config

# The primitives whose derivatives hold no value that could be NaN.
_LINEAR = {"add", "sub", "neg", "select_n", "convert_element_type", "broadcast_in_dim", "squeeze"}
_LINEAR |= {"gather", "dynamic_slice", "slice", "reshape", "concatenate"}
# A guard zeroes an operand's cotangent where the result's is zero. That takes a copy of the operand
# for each score, so tables get no guard.
_MOST_GUARDED_ENTRIES = 16


def is_nonlinear(equation: JaxprEqn) -> bool:
    """Whether the equation's derivative may turn a cotangent of zero into NaN."""
    return equation.primitive.name not in _LINEAR and jaxprs.carries_gradients(equation)


def can_be_guarded(equation: JaxprEqn) -> bool:
    return all(jaxprs.type_of(x).size <= _MOST_GUARDED_ENTRIES for x in equation.invars)


def _needing_a_guard(equation: JaxprEqn) -> list[int]:
    """The positions of the operands whose cotangents need a guard against NaN."""
    if not (is_nonlinear(equation) and can_be_guarded(equation)):
        return []
    return [i for i, x in enumerate(equation.invars) if jaxprs.is_float(jaxprs.type_of(x).dtype)]


def _bind_guarded(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Array]:
    types = [*map(jaxprs.type_of, equation.invars)]
    if not (floats := _needing_a_guard(equation)):
        return jaxprs.bind(equation, arguments)

    def plain(*inputs: Array) -> list[Array]:
        return [*jaxprs.bind(equation, inputs)]

    def backward(inputs: tuple[Array, ...], cotangents: list[Array]) -> tuple[Array | None, ...]:
        matter = [(x != 0).any() for x in cotangents if jaxprs.is_float(x.dtype)]
        gradients = enumerate(jax.vjp(plain, *inputs)[1](cotangents))
        return tuple(
            jnp.where(jnp.stack(matter).any(), x, 0) if i in floats else None for i, x in gradients
        )

    function = jax.custom_vjp(plain)
    function.defvjp(lambda *inputs: (plain(*inputs), inputs), backward)
    return function(*(jnp.asarray(x, kind.dtype) for x, kind in zip(arguments, types, strict=True)))


def guarded(jaxpr: Jaxpr, atom: Any) -> Callable[..., Array]:
    """One value as a function of all inputs, in which a cotangent of zero stays zero.

    So NaN that the modifier computes at a hidden position reaches no gradient.
    """
    return jaxprs.function_for(jaxpr, atom, _bind_guarded)


def guarded_all(jaxpr: Jaxpr, atoms: Sequence[Any]) -> Callable[..., list[Array]]:
    """`guarded` for several values, which computes what they share only once."""
    return jaxprs.function_for_all(jaxpr, atoms, _bind_guarded)


def guarded_where(jaxpr: Jaxpr) -> Callable[..., Array]:
    """The modifier as a function of (score, is_kept), with no derivative where it is not kept.

    Unlike `guarded`, this holds for derivatives of any order and mode.
    """

    def function(score: tuple[Array, Array], *inputs: Array) -> Array:
        def apply(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Array]:
            floats = _needing_a_guard(equation)
            arguments = [
                jnp.where(score[1], x, lax.stop_gradient(x)) if i in floats else x
                for i, x in enumerate(arguments)
            ]
            return jaxprs.bind(equation, arguments)

        return jaxprs.function_for(jaxpr, jaxpr.outvars[0], apply)(score[0], *inputs)

    return function


def _places(equation: JaxprEqn, operand: Array, indices: Array, updates: Array) -> Array:
    """For each update of a scatter, its flat index, or one past the end if it is dropped."""
    numbers = equation.params["dimension_numbers"]
    collapsed = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    window = (updates.shape[axis] for axis in numbers.update_window_dims)
    return lax.gather(
        jnp.arange(operand.size, dtype=jnp.int32).reshape(operand.shape),
        indices,
        lax.GatherDimensionNumbers(*numbers),
        [1 if axis in collapsed else next(window) for axis in range(operand.ndim)],
        mode="clip" if equation.params["mode"] == lax.GatherScatterMode.CLIP else "fill",
        fill_value=operand.size,
    )


def _sorted_scatter_add(operand: Array, places: Array, updates: Array) -> Array:
    def add_within_runs(left: Any, right: Any) -> tuple[Array, Array]:
        return right[0], right[1] + jnp.where(left[0] == right[0], left[1], 0)

    places, sums = lax.associative_scan(add_within_runs, lax.sort_key_val(places, updates))
    ends = jnp.where(jnp.diff(places, append=-1) != 0, places, operand.size)
    return operand.ravel().at[ends].add(sums, mode="drop").reshape(operand.shape)


def _bind_in_order(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    if name in jaxprs.ALL_CALLS:
        return jaxprs.run(equation.params[jaxprs.ALL_CALLS[name]], arguments, _bind_in_order)
    if name != "scatter-add":
        return jaxprs.bind(equation, arguments)
    operand, indices, updates = map(jnp.asarray, arguments)
    places = _places(equation, operand, indices, updates)
    return [_sorted_scatter_add(operand, places.ravel(), updates.ravel())]


def pulled_back(config: Config, pull_back: Callable[[Any], Any], cotangents: Any) -> Any:
    """Runs the pull-back of a function of one argument, in a fixed order for `deterministic_grad`.

    A GPU adds up a gather's gradients atomically, so for that option they are sorted first.
    """
    if not (config.deterministic and config.capture_grads):
        return pull_back(cotangents)[0]
    closed, shapes = jax.make_jaxpr(lambda: pull_back(cotangents)[0], return_shape=True)()
    results = map(jnp.asarray, jaxprs.run(closed, (), _bind_in_order))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
