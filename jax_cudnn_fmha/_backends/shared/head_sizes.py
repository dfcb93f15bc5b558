"""Padding of head sizes, for kernels that move 16 bytes at a time."""

from typing import TypeVar

from jax_cudnn_fmha._backends.shared.rewriting import resize
from jax_cudnn_fmha._core.problem import Operands

AnyOperands = TypeVar("AnyOperands", bound=Operands)


def with_aligned_heads(operands: AnyOperands, multiple: int) -> AnyOperands:
    sizes = operands.sizes
    padded = sizes._replace(d=sizes.d + -sizes.d % multiple, e=sizes.e + -sizes.e % multiple)
    return resize(operands, sizes, padded)
