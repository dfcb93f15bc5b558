"""Writes the generated prefix that goes in front of the `.cuh` files: modifiers, MMAs and the spec.

A header includes all else that it uses. The prefix of an attention kernel also brings the headers
that it needs itself: common/scalar.cuh, score/hooks.cuh, score/modified.cuh and most of ptx/.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from jax_cudnn_fmha._runtime.nvrtc import Program

KERNELS = Path(__file__).parents[1] / "kernels"
# By dtype, PTX's name of the element that the tensor cores take.
ELEMENTS = {"bfloat16": "bf16", "float16": "f16", "float32": "f16"}


def _member(name: str, value: int | str) -> str:
    name = name.title().replace("_", "")
    if isinstance(value, str):
        return f"  using {name} = {value};"
    return f"  static constexpr {type(value).__name__} k{name} = {int(value)};"


def spec_struct(constants: Mapping[str, int | str]) -> list[str]:
    """`struct Spec`, where a string names a type. kernels/common/spec.cuh has the defaults."""
    members = (_member(*x) for x in constants.items())
    return ['#include "common/spec.cuh"', "struct Spec : SpecDefaults {", *members, "};"]


def program(dtype: str, lines: Iterable[str], header: str) -> Program:
    """The generated lines, and then the header, which is named without its suffix."""
    source = [f'#define FMHA_ELEMENT "{ELEMENTS[dtype]}"', *lines, f'#include "{header}.cuh"']
    return Program("\n".join(source), KERNELS)
