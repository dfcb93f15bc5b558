"""What the operands need inside `jax.shard_map`."""

import jax
from jax import Array, lax

from jax_cudnn_fmha._problem import Operands
from jax_cudnn_fmha._seeds import derive


def _varying(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def vary_together(operands: Operands) -> Operands:
    """Marks every operand as varying over the mesh axes that any does.

    Autodiff then sums the gradient of a replicated operand over them.
    """
    axes = frozenset[str]().union(*map(_varying, jax.tree.leaves(operands)))
    if not axes:
        return operands
    if operands.dropout_seed is not None:
        shard = lax.axis_index(tuple(sorted(axes)))
        operands = operands._replace(dropout_seed=derive(operands.dropout_seed, shard))

    def vary(array: Array) -> Array:
        return lax.pcast(array, tuple(sorted(axes - _varying(array))), to="varying")

    return jax.tree.map(vary, operands)
