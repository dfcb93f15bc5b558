"""Estimates how many instructions generated code takes, which decides how it is compiled.

A kernel holds a copy of inlined code for each of a thread's scores, up to 128 in all, and NVRTC's
time grows with about the square of their total. So longer code becomes one function that the
kernel calls, and a call costs little beside such code.
"""

from typing import Any

import jax.numpy as jnp

# The most instructions for one score that are inlined. Kernels with a mask_mod, or with a
# score_mod's derivatives, hold fewer copies. NVRTC 13.0 compiles Hopper's forward kernel at head
# size 128 in 0.6 s without a modifier, 2.0 s with one inlined cosine of the score, and 1.2 s with
# 64 cosines in a called function.
MOST_INLINED_FOR_SCORES, MOST_INLINED_WITH_DERIVATIVES, MOST_INLINED_FOR_MASKS = 160, 400, 300
MOST_INSTRUCTIONS = 16384

# A load's cost, with its address and the register that holds the value for other scores.
LOAD = 6

# Read from the machine code for float32, and rounded. Any other operation counts as one.
_OF_FLOATS = {
    name: cost
    for cost, names in {
        10: "exp exp2 div sqrt",
        20: "tanh logistic rsqrt cbrt atan cosh",
        30: "log log2 log1p expm1 erf erf_inv asin acos sinh nextafter",
        50: "erfc asinh acosh atanh atan2",
        80: "pow rem",
        120: "sin cos tan",
        220: "lgamma bessel_i0e bessel_i1e",
        450: "digamma zeta igamma igammac",
        1000: "polygamma regularized_incomplete_beta",
    }.items()
    for name in names.split()
}
_INTEGER_DIVISION, _INTEGER_DIVISION_BY_A_CONSTANT = 30, 4


def of_operation(name: str, dtype: Any, is_by_constant: bool) -> int:
    """`name` is that of an elementwise primitive, and `dtype` that of its result."""
    if jnp.issubdtype(dtype, jnp.floating):
        cost = 1 if name == "div" and is_by_constant else _OF_FLOATS.get(name, 1)
    elif name in ("div", "rem"):
        cost = _INTEGER_DIVISION_BY_A_CONSTANT if is_by_constant else _INTEGER_DIVISION
    else:
        cost = 1
    return cost * (2 if dtype.itemsize == 8 else 1)


def qualifier(instructions: int, most_inlined: int) -> str:
    """The generated function's qualifier. kernels/common/scalar.cuh defines OUTLINED."""
    return "DEVICE" if instructions <= most_inlined else "OUTLINED"
