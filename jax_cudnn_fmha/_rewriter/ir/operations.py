"""The elementwise operations that the rewriter can repeat on arrays of other shapes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value

CAST = "convert_element_type"
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_ARITHMETIC = (
    "add sub mul div rem neg abs sign max min clamp select_n floor ceil round is_finite square "
    "integer_pow pow sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic erf erfc sin cos tan asin "
    "acos atan atan2 sinh cosh tanh asinh acosh atanh stop_gradient "
    "shift_left shift_right_logical shift_right_arithmetic"
)
# Unlike the bare primitives, these take operands that vary along different axes of a shard_map.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in (*COMPARISONS, *_ARITHMETIC.split())},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
}
# JAX's own `custom_jvp` functions. They are called anew, as a traced rule is bound to its shapes.
WITH_A_RULE: dict[str, Callable[..., Any]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": jnp.logaddexp,
}
_PARAMETERS = {"y", "rounding_method"}


class Operator(NamedTuple):
    """An elementwise function, with the dtype of its result."""

    name: str
    dtype: Any
    params: tuple[tuple[str, Any], ...] = ()

    def __call__(self, arguments: Sequence[Any]) -> Array:
        if self.name == CAST:
            return jnp.asarray(arguments[0]).astype(self.dtype)
        function = _PRIMITIVES.get(self.name) or WITH_A_RULE[self.name]
        return function(*jnp.broadcast_arrays(*arguments), **dict(self.params))


def jax_function(node: Node) -> str | None:
    """The name of the `custom_jvp` function that the node calls, if that is one of JAX's own."""
    if node.name != "custom_jvp_call":
        return None
    body = node.params["call_jaxpr"]
    name, _, source = getattr(body, "jaxpr", body).debug_info.func_src_info.partition(" at ")
    return name if Path(source).is_relative_to(Path(jax.__file__).parent) else None


def is_float_cast(node: Node) -> bool:
    """Whether the node casts between floats of 16 bits or more, which only rounds as usual."""
    if node.name != CAST:
        return False
    dtypes = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return all(is_float(x) and x.itemsize >= 2 for x in dtypes)


def _is_real(value: Value) -> bool:
    dtype = getattr(value.aval, "dtype", None)
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return dtype is not None and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def operator_of(node: Node) -> Operator | None:
    """The node's operator, or None unless the node is elementwise and on real numbers."""
    if not all(map(_is_real, (*node.inputs, *node.outputs))):
        return None
    if node.name == CAST:
        return Operator(CAST, node.outputs[0].aval.dtype)
    if (name := jax_function(node)) in WITH_A_RULE:
        # Under vmap, the body may also move or broadcast its operands.
        body = node.params["call_jaxpr"]
        moves = any(x.primitive.name == "transpose" for x in getattr(body, "jaxpr", body).eqns)
        is_plain = not moves and all(x.shape in ((), node.outputs[0].shape) for x in node.inputs)
        return Operator(name, node.outputs[0].aval.dtype) if is_plain else None
    params = {name: x for name, x in node.params.items() if x is not None}
    if node.name in _PRIMITIVES and params.keys() <= _PARAMETERS:
        return Operator(node.name, node.outputs[0].aval.dtype, (*params.items(),))
    return None
