"""What the dispatcher asks a backend, and what the backend answers."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.problem import Backend, Config, Cotangents, Gradients, Operands, Outputs


@dataclasses.dataclass(frozen=True)
class Route:
    """How one pass runs.

    Attributes:
      implementation: "flash", "cudnn", "xla" for the blockwise backend, or "none" when nothing is
        computed: an array is empty, or the function has no such pass.
      reason: why that backend runs.
      adapters: for each rewrite around the kernels, its name and what it is for.
      engines: the cuDNN engines that serve it.
      workspace_bytes: the largest workspace among its fused calls.
      passed_over: for each other fused implementation that was considered, why it does not run.
    """

    implementation: Literal["flash", "cudnn", "xla", "none"]
    reason: str
    adapters: tuple[tuple[str, str], ...] = ()
    engines: tuple[int, ...] = ()
    workspace_bytes: int = 0
    passed_over: tuple[tuple[str, str], ...] = ()


class Call(NamedTuple):
    """One pass on one device. Only the arrays' shapes and dtypes may be read."""

    platform: str
    config: Config
    operands: Operands
    # For a derivative: the forward pass's outputs, and their cotangents or the operands' tangents.
    outputs: Outputs | None = None
    vector: Cotangents | Gradients | None = None
    # For a backend that branches at run time: the blockwise backend, which serves every call, and
    # the offer that the dispatcher would take if this backend refused.
    fallback: Backend | None = None
    rival: "Offer | None" = None

    @property
    def pass_name(self) -> problem.PassName:
        if self.vector is None:
            return "forward"
        return "tangent" if self.cotangents is None else "backward"

    @property
    def cotangents(self) -> Cotangents | None:
        return self.vector if isinstance(self.vector, Cotangents) else None

    @property
    def arrays(self) -> tuple[Any, ...]:
        """The groups of arrays that the pass takes after the config."""
        rest = () if self.vector is None else (self.outputs, self.vector)
        return self.operands, *rest


class Offer(NamedTuple):
    """How a backend would run a call. One that cannot raises UnsupportedError with the reason."""

    route: Route
    backend: Backend
    # Why this offer is slow. The dispatcher then prefers a later one that has no drawback.
    drawback: str | None = None
    # Whether its forward pass applies `Operands.sinks`.
    takes_sinks: bool = False

    def with_route(self, **changes: Any) -> "Offer":
        return self._replace(route=dataclasses.replace(self.route, **changes))

    def wrapped(self, adapter: Callable[..., Backend], reason: str, *more: Any) -> "Offer":
        """Puts `adapter(backend, *more)` around the backend, and lists it in the route."""
        adapters = (adapter.__name__, reason), *self.route.adapters
        return self.with_route(adapters=adapters)._replace(backend=adapter(self.backend, *more))
