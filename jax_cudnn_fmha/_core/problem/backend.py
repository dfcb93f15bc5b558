"""The interface of a backend: one function for each pass."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .gradients import Gradients
from .outputs import Cotangents, Outputs

PassName = Literal["forward", "backward", "tangent"]


class Backend(NamedTuple):
    """Each pass takes a Config and Operands first. Inside a backend, those may be subclasses."""

    forward: Callable[[Any, Any], Outputs]
    backward: Callable[[Any, Any, Outputs, Cotangents], Gradients]
    # Forward mode: (config, operands, outputs, the operands' tangents) -> the outputs' tangents.
    # cuDNN has none.
    tangent: Any = None


# Turns a problem that a backend refuses, gets wrong or runs slowly into one that it runs well.
Adapter = Callable[[Backend], Backend]
