"""One entry of the table of faults."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from jax_cudnn_fmha._backends.cudnn.route.call import Call
from jax_cudnn_fmha._backends.cudnn.route.conditions import ALL_GPUS
from jax_cudnn_fmha._core.problem import Backend, Config, Operands

ALL_VERSIONS = range(10**6)

MEASURED = "measured on an H100"
FRONTEND = "cudnn-frontend 1.35.1"
PRECAUTION = "precaution: only Hopper was shown to be right"


class Fault(NamedTuple):
    symptom: str
    condition: Callable[[Call], bool]
    # None means that there is no remedy: the call goes to the blockwise backend.
    remedy: Callable[[Backend], Backend] | None
    source: str
    gpus: Container[int] = ALL_GPUS
    versions: Container[int] = ALL_VERSIONS
    # Names what in this call is responsible.
    causes: Callable[[Config, Operands], Sequence[str]] | None = None
    # The extension hands cuDNN the pieces of a cache in a form that most faults cannot reach.
    reaches_pieces: bool = False

    def report(self, call: Call) -> str:
        causes = self.causes(call.config, call.operands) if self.causes else ()
        return (
            f"{self.symptom}; computed ahead for {' and '.join(causes)}" if causes else self.symptom
        )

    def affects(self, call: Call) -> bool:
        sm, version, _ = call.target
        # No fault of cuDNN's reaches our own kernel for a bias gradient.
        if call.config.bias_parts or (call.config.pieces and not self.reaches_pieces):
            return False
        return sm in self.gpus and version in self.versions and self.condition(call)
