"""The operands that can be differentiated, as a group of their own."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .config import Config
from .operands import AXES, Operands


class Gradients(NamedTuple):
    """Gradients of the operands. The same type holds their tangents, or those operands alone."""

    query: Array
    key: Array
    # None for latents, whose `key` has the sum of both gradients.
    value: Array | None
    bias: Array | None = None
    # For the score_mod's captures in `Config.capture_grads`, by index.
    captures: dict[int, Array] | None = None
    scale: Array | None = None

    def axes(self) -> dict[str, str]:
        return AXES


def differentiated(config: Config, operands: Operands) -> Gradients:
    """The operands that get a gradient."""
    bias = operands.bias if config.bias_grad else None
    captures = {i: x for i, x in enumerate(operands.captures) if i in config.capture_grads}
    scale = operands.scale if config.scale_grad else None
    return Gradients(operands.query, operands.key, operands.value, bias, captures or None, scale)


def with_primals(operands: Operands, primals: Gradients) -> Operands:
    """Puts the arrays that `differentiated` took out, or others like them, back in the operands."""
    given: dict[str, Any] = {name: x for name, x in primals._asdict().items() if x is not None}
    if (learned := given.pop("captures", None)) and operands.score_mod:
        captures = tuple(learned.get(*x) for x in enumerate(operands.captures))
        given["score_mod"] = operands.score_mod._replace(captures=captures)
    return operands._replace(**given)


def for_gradients(
    config: Config, operands: Operands, of_bias: bool, of_captures: Iterable[int], of_scale: bool
) -> Config:
    """Names in the config what a derivative's pass must differentiate, besides Q, K and V.

    A bias that is constant along the keys moves only the logsumexp, so it needs no kernel.
    """
    return config.replace(
        bias_grad=of_bias and operands.bias is not None and operands.bias.shape[-1] != 1,
        scale_grad=of_scale and operands.scale is not None,
        capture_grads=tuple(
            i for i in of_captures if jnp.issubdtype(operands.captures[i].dtype, jnp.floating)
        ),
    )
