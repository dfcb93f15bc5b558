"""Reads the float32 sums of kernels/sparse/sums.cuh."""

from jax import Array


def in_rows(sums: Array, is_portable: bool, together: int = 1) -> Array:
    """Puts the entries of [..., rows, columns] in their plain order."""
    if is_portable:
        return sums
    # The axes are: rows, 16 columns, a row among those together, a lane, 8 columns, a column.
    fours = sums.reshape(-1, sums.shape[-1] // 16, together, 4, 2, 2)
    return fours.transpose(0, 2, 1, 4, 3, 5).reshape(sums.shape)
