"""Says what a call would run, and why."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_cudnn_fmha._api import attention, fp8, paged, ragged
from jax_cudnn_fmha._api.masks import with_examined_array
from jax_cudnn_fmha._core.dropout import with_dropout_keys
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Route
from jax_cudnn_fmha._core.precision import for_derivatives
from jax_cudnn_fmha._core.problem import Cotangents, blank_outputs, differentiated, for_gradients
from jax_cudnn_fmha._dispatch import choose
from jax_cudnn_fmha._ops.batching import flatten
from jax_cudnn_fmha._runtime import gpus


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The routes of a call's two passes, and of forward mode. `print` it for a report."""

    forward: Route
    backward: Route
    tangent: Route | None = None
    # For a GPU that is not in this machine: what only a machine with one could tell.
    unchecked: str | None = None
    # The forward pass under a derivative, which must keep more digits than `forward`.
    training_forward: Route | None = None

    @property
    def implementation(self) -> str:
        """The value of `implementation=` that names what both passes run, or "mixed"."""
        forward, backward = self.forward.implementation, self.backward.implementation
        return forward if backward in (forward, "none") else "mixed"

    def __str__(self) -> str:
        lines, routes, training = [], {"forward": self.forward}, self.training_forward
        if training and training.implementation != self.forward.implementation:
            routes["forward in training"] = training
        for name, route in (routes | {"backward": self.backward}).items():
            lines.append(f"{name}: {route.implementation} ({route.reason})")
            if route.implementation in ("flash", "cudnn") and not self.unchecked:
                engines = f"engine {', '.join(map(str, route.engines))}; " * bool(route.engines)
                lines.append(f"  {engines}workspace {route.workspace_bytes / 1e6:.1f} MB")
            lines += [f"  not {other}: {reason}" for other, reason in route.passed_over]
            lines += [f"  {adapter}: {reason}" for adapter, reason in route.adapters]
        return "\n".join(lines + [f"not checked: {self.unchecked}"] * bool(self.unchecked))


def _platform(query: Any) -> str:
    if isinstance(query, jax.Array) and not isinstance(query, jax.core.Tracer):
        device = next(iter(query.devices()))
    else:
        default = jax.default_device.value
        device = default if isinstance(default, jax.Device) else jax.local_devices(None, default)[0]
    return "cuda" if device in gpus.nvidia_gpus() else device.platform


# The SMs of a typical card of each compute capability. They decide only how work is shared out.
_SMS = {80: 108, 86: 84, 87: 16, 89: 128, 90: 132, 100: 148, 103: 148, 110: 20, 120: 170, 121: 48}


def _absent_gpu(name: Any) -> gpus.Gpu | None:
    """A stand-in for a GPU of the named compute capability, or None if this machine has one."""
    found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", str(name).strip().lower())
    if not found or (sm := int("".join(found.groups()))) < 50:
        raise ValueError(
            f'gpu must be a compute capability, such as "sm80" (A100), "sm89" (Ada), "sm90" '
            f'(Hopper), "sm100" or "sm120" (Blackwell); got {name!r}.'
        )
    if gpus.nvidia_gpus() and gpus.find("cuda", "explain").sm == sm:
        return None
    return gpus.Gpu("GPU", sm, _SMS.get(sm, 108), cuda=13, ordinal=None)


_REDUCERS: dict[Callable[..., Any], Callable[[Mapping[str, Any]], attention.Reduced]] = {
    attention.dot_product_attention: attention.reduce_arguments,
    fp8.fp8_attention: fp8.reduce_arguments,
    paged.paged_attention: paged.reduce_arguments,
    ragged.ragged_paged_attention: ragged.reduce_arguments,
}


def explain(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *rest: Any,
    of: Callable[..., Any] = attention.dot_product_attention,
    gpu: str | None = None,
    **options: Any,
) -> Explanation:
    """Reports how a call would run with these arguments, without running it.

    `of` is `dot_product_attention`, `fp8_attention`, `paged_attention` or `ragged_paged_attention`.
    Pass that function's own arguments, at least the first three by position. Arrays may be given as
    `jax.ShapeDtypeStruct`.

    The backward pass is the one in which everything is differentiated, the bias, a returned
    logsumexp and any tracers that `score_mod` closes over included. Where "flash" or "cudnn"
    is asked for and would raise, this reports the blockwise backend with the cause.

    With `gpu="sm80"` or the like, it reports what would run there, on any machine.
    """
    if not callable(of) or of not in _REDUCERS:
        names = ", ".join(function.__name__ for function in _REDUCERS)
        raise ValueError(f"of must be one of the functions {names}; got {of!r}.")
    more = [bias, mask] if mask is not None else [bias] * (bias is not None)
    arguments = inspect.signature(of).bind(query, key, value, *more, *rest, **options)
    arguments.apply_defaults()
    leaves, tree = jax.tree.flatten(dict(arguments.arguments))
    shapes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    absent = None if gpu is None else _absent_gpu(gpu)
    platform, routes = _platform(query) if gpu is None else "cuda", dict[str, Any]()

    def trace(abstract: dict[int, jax.Array]) -> None:
        config, operands, sinks, with_lse = _REDUCERS[of](
            jax.tree.unflatten(tree, [abstract.get(i, leaf) for i, leaf in enumerate(leaves)])
        )
        if operands.paging:
            operands = paged.with_batch_dimension(operands)
        operands = with_dropout_keys(with_examined_array(config, operands))
        operands = flatten(operands, operands.query.shape[:-3])
        traced = config.score_mod.traced if config.score_mod else ()
        training = for_derivatives(for_gradients(config, operands, True, traced, True), operands)
        outputs = blank_outputs(operands, training)
        cotangents = Cotangents(outputs.out, outputs.lse if with_lse or sinks is not None else None)
        alone = config.for_forward().replace(stands_alone=config.fp8)
        routes["forward"] = choose(Call(platform, alone, operands)).route
        routes["backward"] = choose(Call(platform, training, operands, outputs, cotangents)).route
        if operands.paging is None:
            call = Call(platform, training.for_forward(), operands)
            routes["training_forward"] = choose(call).route
        try:
            call = Call(platform, training, operands, outputs, differentiated(training, operands))
            routes["tangent"] = choose(call).route
        except UnsupportedError as refusal:
            routes["tangent"] = Route("none", str(refusal))

    with gpus.standing_in(absent):
        jax.eval_shape(trace, shapes)
    unchecked = absent and (
        f"without an SM{absent.sm} here, whether cuDNN has an engine for each graph, and the sizes "
        "of workspaces. Where it has none, the pass goes to flash or to the blockwise backend"
    )
    return Explanation(**routes, unchecked=unchecked)
