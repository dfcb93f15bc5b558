"""A choice between backends at run time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._core.problem import Backend


class Branch(NamedTuple):
    condition: Array | bool
    backend: Backend
    config: Config
    operands: Operands


def branching(branches_of: Callable[[Config, Operands], Sequence[Branch]]) -> Backend:
    """Runs the first branch whose condition holds, in one `lax.switch`. The last must always hold.

    Both passes see the same operands, so they take the same branch.
    """

    def run(pass_name: str, config: Config, operands: Operands, *rest: Any) -> Any:
        branches = branches_of(config, operands)
        calls = [
            functools.partial(getattr(b.backend, pass_name), b.config, b.operands, *rest)
            for b in branches
        ]
        return lax.switch(jnp.argmax(jnp.array([b.condition for b in branches])), calls)

    return Backend(functools.partial(run, "forward"), functools.partial(run, "backward"))
