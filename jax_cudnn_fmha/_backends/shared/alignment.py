"""Rounds sizes up to the multiples that kernels need."""

from typing import TypeVar

from jax_cudnn_fmha._backends.shared.rewriting import resize
from jax_cudnn_fmha._core.problem import Operands

AnyOperands = TypeVar("AnyOperands", bound=Operands)

# The fused kernels move 16 bytes, which is 8 elements, at a time.
ALIGNMENT = 8


def aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return size + -size % multiple


def with_aligned_heads(operands: AnyOperands, multiple: int = ALIGNMENT) -> AnyOperands:
    sizes = operands.sizes
    padded = sizes._replace(d=aligned(sizes.d, multiple), e=aligned(sizes.e, multiple))
    return resize(operands, sizes, padded)
