"""Refuses the symbolic sizes of `jax.export`, since routes, plans and tiles depend on each size."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_cudnn_fmha._core.errors import UnsupportedError


def symbolic_size(which: str) -> UnsupportedError:
    return UnsupportedError(
        f"jax_cudnn_fmha does not support symbolic shapes, such as the size {which}. "
        "Export one program for each shape, or pad to a fixed shape and pass lengths."
    )


def require_static(name: str, sizes: Sequence[Any]) -> None:
    for size in filter(jax.export.is_symbolic_dim, sizes):
        raise symbolic_size(f"{size} in {name}")
