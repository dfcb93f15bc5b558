"""C++ for the scalars and elementwise primitives of `lax`. See kernels/common/scalar.cuh."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np


class NotCompiled(Exception):
    """A modifier cannot be compiled. The message names what the generator lacks."""


_TYPES = {
    "bool": "bool",
    **{
        f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
    },
    "float32": "float",
    "float64": "double",
}


def held_as(dtype: Any) -> np.dtype:
    """Narrow floats travel as float32, which holds them exactly."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    if dtype.name not in _TYPES:
        raise NotCompiled(f"values of {dtype}")
    return dtype


def type_name(dtype: Any) -> str:
    return _TYPES[held_as(dtype).name]


def literal(value: Any, dtype: Any) -> str:
    """A C++ constant, written as its bits, which serves every value of every type."""
    scalar = np.asarray(value, dtype).astype(held_as(dtype))
    bits = scalar.view(f"u{scalar.itemsize}")
    return f"bit_cast<{type_name(dtype)}>(u{8 * scalar.itemsize}({bits:#x}))"


def _calls(names: str, arity: int) -> dict[str, str]:
    return {name: f"{name}({', '.join(['{}'] * arity)})" for name in names.split()}


def _infix(form: str = "{{}} {} {{}}", /, **operators: str) -> dict[str, str]:
    return {name.rstrip("_"): form.format(symbol) for name, symbol in operators.items()}


# These round nothing, so they also serve narrow floats.
_EXACT = {
    **_infix(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">="),
    **dict.fromkeys(("copy", "stop_gradient", "name"), "{}"),
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
}
_ORDERED = _EXACT | {"clamp": "minimum(maximum({}, {}), {})", "sign": "sign({})"}
_LOGIC = _infix(and_="&", or_="|", xor="^")
_OF_BOOLEANS = _EXACT | _LOGIC | {"not": "!{}"}
_OF_INTEGERS = {
    **_ORDERED,
    **_LOGIC,
    # Signed overflow is undefined in C++, and wraps around in JAX.
    **_infix("wrapping({{}}) {} wrapping({{}})", add="+", sub="-", mul="*"),
    **_calls("shift_left shift_right_logical shift_right_arithmetic", 2),
    **_calls("population_count clz", 1),
    **_calls("mulhi", 2),
    "not": "~{}",
    "neg": "0 - wrapping({})",
    "abs": "{0} < 0 ? 0 - wrapping({0}) : wrapping({0})",
    "square": "wrapping({0}) * wrapping({0})",
    "div": "quotient({}, {})",
    "rem": "remainder_of({}, {})",
}
_OF_NARROW_FLOATS = {
    **_ORDERED,
    **_calls("floor ceil", 1),
    "neg": "-{}",
    "abs": "fabs({})",
    "is_finite": "{0} - {0} == 0",
}
_OF_FLOATS = {
    **_OF_NARROW_FLOATS,
    **dict.fromkeys(("add", "add_any"), "sum_of({}, {})"),
    **_calls("sqrt cbrt exp exp2 expm1 log log2 log1p erf erfc lgamma digamma", 1),
    **_calls("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", 1),
    **_calls("pow atan2 nextafter zeta polygamma", 2),
    "sub": "sum_of({}, -{})",
    "div": "{} / {}",
    "one_minus_square": "product(1 + {0}, 1 - {0})",
    "erf_inv": "erfinv({})",
    "igamma": "incomplete_gamma<false>({}, {})",
    "igammac": "incomplete_gamma<true>({}, {})",
    "regularized_incomplete_beta": "incomplete_beta({}, {}, {})",
    "bessel_i0e": "scaled_bessel<0>({})",
    "bessel_i1e": "scaled_bessel<1>({})",
    "mul": "product({}, {})",
    "square": "product({0}, {0})",
    "rem": "fmod({}, {})",
    "rsqrt": "1 / sqrt({})",
    "logistic": "1 / (1 + exp(-{}))",
}
# Faster forms, off by up to two units in the last place, for values that depend on the score, whose
# own last places are noise. A position must stay exact.
_OF_SCORES = {
    "div": "fast_quotient({}, {})",
    "sqrt": "fast_sqrt({})",
    "rsqrt": "fast_quotient(1.f, fast_sqrt({}))",
    "logistic": "fast_quotient(1.f, 1 + exp(-{}))",
    "tanh": "tanh_of_score({})",
}
PRIMITIVES = {*_OF_INTEGERS, *_OF_FLOATS, "select_n", "round", "integer_pow"}
PRIMITIVES |= {"convert_element_type", "bitcast_convert_type", "reduce_precision"}


def _table(dtype: Any) -> dict[str, str]:
    if jnp.issubdtype(dtype, jnp.floating):
        return _OF_FLOATS if held_as(dtype) == dtype else _OF_NARROW_FLOATS
    return _OF_BOOLEANS if dtype == np.bool_ else _OF_INTEGERS


def _selection(cases: int, is_constant: bool) -> str:
    """The form of select_n. Constants avoid `choose`: it does not fold, so divisions stay slow."""
    pick = "({} ? {} : {})" if is_constant else "choose({}, {}, {})"
    code = "{1}"
    for case in range(1, cases):
        code = pick.format(f"int({{0}}) >= {case}", f"{{{case + 1}}}", code)
    return code


def _conversion(old: Any, new: Any) -> str:
    if held_as(new) != new and old not in (new, np.bool_):
        raise NotCompiled(f"rounding to {new}")
    is_truncated = jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.integer)
    return f"saturated<{type_name(new)}>({{}})" if is_truncated else "{}"


def form_for_scores(name: str, dtype: Any, is_by_constant: bool) -> str | None:
    """A faster expression than `form` gives, for a value that depends on the score, or None."""
    if dtype != np.float32:
        return None
    return "product({}, 1 / {})" if name == "div" and is_by_constant else _OF_SCORES.get(name)


def form(
    name: str, params: Mapping[str, Any], dtypes: list[Any], result: Any, is_constant: bool
) -> str:
    """A primitive's C++ expression, with a field for each operand. The caller converts its type."""
    dtype = dtypes[0]
    if name == "select_n":
        return _selection(len(dtypes) - 1, is_constant)
    if name == "convert_element_type":
        return _conversion(dtype, result)
    if name == "bitcast_convert_type" and held_as(dtype) == dtype and held_as(result) == result:
        return f"bit_cast<{type_name(result)}>({{}})"
    if name == "round":
        return "rint({})" if params["rounding_method"] else "round({})"
    if name == "integer_pow" and "mul" in _table(dtype):
        return f"power<{params['y']}>({{}})"
    if name == "reduce_precision":
        return f"reduce_precision<{params['exponent_bits']}, {params['mantissa_bits']}>({{}})"
    if name == "pow" and name in _table(dtype):
        return f"pow({{}}, {type_name(dtype)}({{}}))"
    if name not in _table(dtype) or len(set(dtypes)) > 1:
        raise NotCompiled(f"{name} of {' and '.join(dict.fromkeys(map(str, dtypes)))}")
    return _table(dtype)[name]
