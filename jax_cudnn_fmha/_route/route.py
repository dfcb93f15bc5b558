"""Chooses what runs a pass, and keeps the reasons."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends import blockwise
from jax_cudnn_fmha._backends.cudnn import kernel, runtime
from jax_cudnn_fmha._errors import UnsupportedError
from jax_cudnn_fmha._problem import (
    Backend,
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    blank_outputs,
    differentiated,
)
from jax_cudnn_fmha._route.call import Call
from jax_cudnn_fmha._route.faults import FAULTS, Fault

PassName = Literal["forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Route:
    """How one pass runs.

    Attributes:
      backend: "cudnn", "blockwise", or "none" when an array is empty and nothing is computed.
      reason: why that backend runs.
      adapters: for each rewrite around the cuDNN call, its name and the fault that it avoids.
      engines: cuDNN's engine for each distinct call.
      workspace_bytes: the largest workspace among those calls.
    """

    backend: Literal["cudnn", "blockwise", "none"]
    reason: str
    adapters: tuple[tuple[str, str], ...] = ()
    engines: tuple[int, ...] = ()
    workspace_bytes: int = 0


def _avoiding(
    fault: Fault, inner: Backend, target: runtime.Target, on_fault: Callable[[Fault], None]
) -> Backend:
    def pick(call: Call) -> Backend:
        if not fault.affects(call):
            return inner
        if fault.remedy is None:
            raise UnsupportedError(fault.symptom)
        on_fault(fault)
        return fault.remedy(inner)

    def forward(config: Config, operands: Operands) -> Outputs:
        return pick(Call(target, config, operands)).forward(config, operands)

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        chosen = pick(Call(target, config, operands, cotangents))
        return chosen.backward(config, operands, outputs, cotangents)

    return Backend(forward, backward)


def _through_cudnn(
    cudnn: runtime.Cudnn, pass_name: PassName, config: Config, *arrays: Any
) -> tuple[Route, Backend]:
    """Traces the pass through the adapters, and raises UnsupportedError if cuDNN cannot end it."""
    faults: list[Fault] = []
    plans: list[runtime.Plan] = []
    backend = kernel.backend(cudnn, plans.append)
    for fault in reversed(FAULTS):
        backend = _avoiding(fault, backend, cudnn.target, faults.append)
    jax.eval_shape(functools.partial(getattr(backend, pass_name), config), *arrays)

    adapters = {(fault.remedy.__name__, fault.symptom): None for fault in faults if fault.remedy}
    engines = tuple(plan.engine for plan in plans)
    workspace_bytes = max(plan.workspace_bytes for plan in plans)
    return Route("cudnn", str(cudnn.target), tuple(adapters), engines, workspace_bytes), backend


_NOTHING = Backend(
    lambda _, operands: blank_outputs(operands),
    lambda config, operands, *_: jax.tree.map(jnp.zeros_like, differentiated(config, operands)),
)


def choose(
    platform: str, pass_name: PassName, config: Config, operands: Operands, *rest: Any
) -> tuple[Route, Backend]:
    """Takes the arguments of the pass, with one batch dimension; arrays may be mere shapes."""
    if 0 in operands.sizes:
        return Route("none", "an array is empty"), _NOTHING
    if config.implementation == "xla":
        reason = 'implementation="xla" asks for it'
    else:
        try:
            return _through_cudnn(runtime.find(platform), pass_name, config, operands, *rest)
        except UnsupportedError as refusal:
            reason = str(refusal)
    return Route("blockwise", reason), blockwise.backend(platform)
