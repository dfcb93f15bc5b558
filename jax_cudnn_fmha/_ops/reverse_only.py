"""An identity that explains itself when forward-mode differentiation reaches it.

JAX's own error for a custom_vjp names neither the function nor a way out. Reverse mode transposes
the tangent's marker away; forward mode has to batch or lower it, and that raises.
"""

from typing import Any, NoReturn

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_primal_p = Primitive("fmha_reverse_only")
_tangent_p = Primitive("fmha_reverse_only_tangent")


def reverse_only(array: Array) -> Array:
    return _primal_p.bind(array)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "jax_cudnn_fmha does not support forward-mode differentiation (jax.jvp, jax.jacfwd, "
        "jax.hessian). Use jax.grad, jax.vjp or jax.jacrev; for forward mode, use "
        'jax.nn.dot_product_attention(..., implementation="xla").'
    )


_primal_p.def_impl(lambda array: array)
_primal_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_primal_p, lambda _, value: [value])
batching.defvectorized(_primal_p)
ad.primitive_jvps[_primal_p] = lambda xs, dxs: (_primal_p.bind(*xs), _tangent_p.bind(*dxs))

_tangent_p.def_impl(_refuse)
_tangent_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_tangent_p, _refuse)
batching.primitive_batchers[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = lambda cotangent, _: [cotangent]
