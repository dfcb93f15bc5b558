"""Chooses what runs a pass, and keeps the reasons."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.blockwise import passes as blockwise
from jax_cudnn_fmha._backends.cudnn import kernel
from jax_cudnn_fmha._backends.cudnn import library as runtime
from jax_cudnn_fmha._backends.cudnn.adapters.slicing import first_seeds_part, one_seed_at_a_time
from jax_cudnn_fmha._backends.cudnn.route.call import Call
from jax_cudnn_fmha._backends.cudnn.route.order import FAULTS, LIMITS
from jax_cudnn_fmha._backends.cudnn.route.rule import Fault
from jax_cudnn_fmha._backends.shared import fp8
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.problem import (
    Backend,
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    blank_outputs,
    differentiated,
)

PassName = Literal["forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Route:
    """How one pass runs.

    Attributes:
      backend: "cudnn", "blockwise", or "none" when nothing is computed: an array is empty, or the
        function has no such pass.
      reason: why that backend runs.
      adapters: for each rewrite around the cuDNN call, its name and the fault that it avoids.
      engines: the cuDNN engines that serve it.
      workspace_bytes: the largest workspace among its cuDNN calls.
    """

    backend: Literal["cudnn", "blockwise", "none"]
    reason: str
    adapters: tuple[tuple[str, str], ...] = ()
    engines: tuple[int, ...] = ()
    workspace_bytes: int = 0


def _avoiding(
    fault: Fault, inner: Backend, target: runtime.Target, on_fault: Callable[[str, str], None]
) -> Backend:
    def pick(call: Call) -> Backend:
        if not fault.affects(call):
            return inner
        if fault.remedy is None:
            raise UnsupportedError(fault.symptom)
        on_fault(fault.remedy.__name__, fault.report(call))
        return fault.remedy(inner)

    def forward(config: Config, operands: Operands) -> Outputs:
        return pick(Call(target, config, operands)).forward(config, operands)

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        chosen = pick(Call(target, config, operands, cotangents))
        return chosen.backward(config, operands, outputs, cotangents)

    return Backend(forward, backward)


def _knowing_processors(inner: Backend, processors: int) -> Backend:
    def run(function: Callable[..., Any], config: Config, *arrays: Any) -> Any:
        return function(config.replace(processors=processors), *arrays)

    return Backend(*(functools.partial(run, function) for function in inner))


def _through_cudnn(
    cudnn: runtime.Cudnn, pass_name: PassName, config: Config, *arrays: Any
) -> tuple[Route, Backend]:
    """Traces the pass through the adapters, and raises UnsupportedError if cuDNN cannot end it."""
    adapters: dict[tuple[str, str], None] = {}
    plans: list[runtime.Plan] = []
    backend = kernel.backend(cudnn, plans.append)
    for fault in reversed(FAULTS):
        backend = _avoiding(fault, backend, cudnn.target, lambda *entry: adapters.setdefault(entry))
    backend = _knowing_processors(backend, cudnn.target.processors)
    jax.eval_shape(functools.partial(getattr(backend, pass_name), config), *arrays)

    engines = tuple(dict.fromkeys(plan.engine for plan in plans))
    workspace_bytes = max(plan.workspace_bytes for plan in plans)
    return Route("cudnn", str(cudnn.target), tuple(adapters), engines, workspace_bytes), backend


_NOTHING = Backend(
    lambda _, operands: blank_outputs(operands),
    lambda config, operands, *_: jax.tree.map(jnp.zeros_like, differentiated(config, operands)),
)


def _require_both_passes(cudnn: runtime.Cudnn, config: Config, operands: Operands) -> None:
    """The backends draw different dropout masks, so cuDNN serves both passes or neither."""
    outputs, config = blank_outputs(operands), config.for_forward()
    _through_cudnn(cudnn, "forward", config, operands)
    _through_cudnn(cudnn, "backward", config, operands, outputs, Cotangents(outputs.out))


def _choose_backend(
    platform: str, pass_name: PassName, config: Config, operands: Operands, *rest: Any
) -> tuple[Route, Backend]:
    fallback = blockwise.backend(platform)
    fallback = fp8.round_inputs(fallback) if config.fp8 else fallback
    if config.implementation == "xla":
        return Route("blockwise", 'implementation="xla" asks for it'), fallback
    try:
        cudnn = runtime.find(platform)
        if operands.dropout_seed is not None:
            _require_both_passes(cudnn, config, operands)
    except UnsupportedError as refusal:
        return Route("blockwise", str(refusal)), fallback
    try:
        return _through_cudnn(cudnn, pass_name, config, operands, *rest)
    except UnsupportedError as refusal:
        if operands.dropout_seed is not None:
            # The forward pass has drawn cuDNN's mask, which no other backend can repeat.
            raise
        return Route("blockwise", str(refusal)), fallback


def lasting_refusal(
    platform: str, pass_name: PassName, config: Config, operands: Operands
) -> Route | None:
    """The blockwise route, if cuDNN could serve no part of the pass however it is split."""
    if 0 in (*operands.query.shape, *operands.key.shape):
        return None
    try:
        target = runtime.find(platform).target
    except UnsupportedError as refusal:
        return Route("blockwise", str(refusal))
    cotangents = Cotangents(operands.query) if pass_name == "backward" else None
    call = Call(target, config, operands, cotangents)
    fault = next((fault for fault in LIMITS if fault.affects(call)), None)
    return fault and Route("blockwise", fault.symptom)


def choose(
    platform: str, pass_name: PassName, config: Config, operands: Operands, *rest: Any
) -> tuple[Route, Backend]:
    """Takes the arguments of the pass, with one batch dimension."""
    if 0 in operands.sizes:
        return Route("none", "an array is empty"), _NOTHING
    if pass_name == "backward" and operands.page_table is not None:
        return Route("none", "paged_attention has no derivatives"), _NOTHING
    if operands.dropout_seed is None or len(operands.dropout_seed) == 1:
        return _choose_backend(platform, pass_name, config, operands, *rest)
    route, backend = _choose_backend(
        platform, pass_name, config, *first_seeds_part(operands, *rest)
    )
    return route, one_seed_at_a_time(backend)
