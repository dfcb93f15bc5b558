"""What the operands need inside `jax.shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import MaskSource, Operands
from jax_cudnn_fmha._core.seeds import with_derived_seed


def _varying(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def vary_together(operands: Operands | MaskSource, *others: Any) -> tuple[Any, ...]:
    """Marks every argument as varying over the mesh axes that any does.

    Autodiff then sums the gradient of a replicated operand over them.
    """
    axes = frozenset[str]().union(*map(_varying, jax.tree.leaves((operands, others))))
    if not axes:
        return operands, *others
    if isinstance(operands, Operands) and operands.dropout_seed is not None:
        operands = with_derived_seed(operands, lax.axis_index(tuple(sorted(axes))))

    def vary(array: Array) -> Array:
        if not (missing := tuple(sorted(axes - _varying(array)))):
            return array
        # The gradient's sum is better in float32. In a partial shard_map, a 16-bit sum also
        # crashes XLA on the CPU.
        wide = jnp.float32 if array.dtype in (jnp.bfloat16, jnp.float16) else array.dtype
        return lax.pcast(array.astype(wide), missing, to="varying").astype(array.dtype)

    return jax.tree.map(vary, (operands, *others))
