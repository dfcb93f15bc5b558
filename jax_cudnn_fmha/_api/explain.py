"""Says what a call would run, and why."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_cudnn_fmha._api import attention, fp8, paged, ragged
from jax_cudnn_fmha._api.context_parallel import context_parallel_attention
from jax_cudnn_fmha._api.layouts import AsGiven
from jax_cudnn_fmha._api.selections import KeySelection
from jax_cudnn_fmha._core.dropout import with_dropout_keys
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.jaxprs import without_mesh
from jax_cudnn_fmha._core.kv_cache import dequantised, no_derivatives
from jax_cudnn_fmha._core.offers import Call, Route
from jax_cudnn_fmha._core.precision import for_derivatives
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    Operands,
    blank_outputs,
    differentiated,
    for_gradients,
)
from jax_cudnn_fmha._ops.routes import route_on_a_shard, slowest_routes
from jax_cudnn_fmha._ops.sharding import gathers
from jax_cudnn_fmha._ops.sharding.choice import SplitsOf, choose_layout
from jax_cudnn_fmha._ops.sharding.layout import Layout, splits_under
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
    # For sharded arguments: what the mesh axes split, and each large array that a device gathers
    # in either pass, with the cause.
    split: str = ""
    gathered: tuple[tuple[str, str], ...] = ()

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
        lines += [f"split: {self.split}"] * bool(self.split)
        lines += [f"gathers {name}: {cause}" for name, cause in self.gathered]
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


def _sharding(argument: Any) -> NamedSharding | None:
    """A tracer shows only its Explicit axes."""
    is_traced = isinstance(argument, jax.core.Tracer)
    sharding = getattr(jax.typeof(argument) if is_traced else argument, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and any(sharding.spec) else None


def _arrival(
    given: Mapping[str, Any], operands: Operands, reduced: Operands
) -> tuple[SplitsOf, dict[str, int]]:
    """How the operands that come from sharded arguments are split, and the sizes of those axes."""
    fields = {name: getattr(operands, name) for name in ("query", "key", "value", "bias", "mask")}
    fields |= {"dropout_mask": operands.dropout_mask}
    fields |= {"key_pages": operands.key, "value_pages": operands.value}
    splits, mesh_shape = dict[int, Any](), dict[str, int]()
    for name, array in fields.items():
        if array is not None and (sharding := _sharding(given.get(name))):
            own = splits_under(sharding, given[name].ndim)
            if name.startswith(("key", "value")) and isinstance(reduced.key, AsGiven):
                own = [own[axis] for axis in reduced.key.permutation]
            splits[id(array)] = [*[()] * array.ndim, *own][len(own) :]
            mesh_shape |= {axis: sharding.mesh.shape[axis] for axes in own for axis in axes}
    return lambda array: splits.get(id(array), [()] * array.ndim), mesh_shape


def _of_a_call(platform: str, reduced: attention.Reduced, given: Mapping[str, Any]) -> Explanation:
    config, operands, sinks, with_lse = reduced
    stored = with_dropout_keys(attention.prepared(config, operands))
    operands = stored if no_derivatives(stored) else dequantised(stored)
    splits_of, mesh_shape = _arrival(given, operands, reduced.operands)

    def route(config: Config, *rest: Any, read: Operands = operands) -> Route:
        if rest and (cause := no_derivatives(stored)):
            return Route("none", cause)
        call = Call(platform, config, read, *rest)
        layout = choose_layout(call.pass_name, config, operands, splits_of, mesh_shape)
        layouts.append(layout)
        return route_on_a_shard(call, layout, mesh_shape)

    layouts, traced = list[Layout](), config.score_mod.traced if config.score_mod else ()
    training = for_derivatives(for_gradients(config, operands, True, traced, True), operands)
    outputs = blank_outputs(operands, training)
    cotangents = Cotangents(outputs.out, outputs.lse if with_lse or sinks is not None else None)
    forward = route(config.for_forward().replace(stands_alone=True), read=stored)
    backward = route(training, outputs, cotangents)
    found = [x for layout in layouts for x in gathers.gathered(layout, operands, splits_of)]
    try:
        tangent = route(training, outputs, differentiated(training, operands))
    except UnsupportedError as refusal:
        tangent = Route("none", str(refusal))
    return Explanation(
        forward,
        backward,
        tangent,
        training_forward=None if no_derivatives(stored) else route(training.for_forward()),
        split=str(layouts[0]),
        gathered=tuple(dict.fromkeys(x[:2] for x in found)),
    )


def _in_context(platform: str, arguments: Mapping[str, Any]) -> Explanation:
    def attend(tokens: Any) -> Any:
        return context_parallel_attention(**{**arguments, **tokens})

    def train() -> Any:
        tokens = {name: arguments[name] for name in ("query", "key", "value")}
        tokens = {name: jnp.asarray(x) for name, x in tokens.items() if x is not None}
        results, pull_back = jax.vjp(attend, tokens)
        return pull_back(results)

    alone, training = slowest_routes(platform, lambda: attend({})), slowest_routes(platform, train)
    split = f'tokens along {arguments["axis_name"]}, by "{arguments["strategy"]}"'
    routes = alone["forward"], training["backward"]
    return Explanation(*routes, training_forward=training["forward"], split=split)


def _unbound_axes(given: Mapping[str, Any]) -> list[tuple[Any, int]]:
    """Outside `shard_map`, `axis_name` is an axis of the query's mesh or of the current one."""
    sharding, name = _sharding(given["query"]), given.get("axis_name")
    mesh = sharding.mesh if sharding else jax.sharding.get_abstract_mesh()
    names = name if isinstance(name, tuple) else (name,)
    return [(x, mesh.shape[x]) for x in names if x in mesh.axis_names and x not in mesh.manual_axes]


_Function = TypeVar("_Function", bound=Callable[..., Explanation])


def _with_paged_mask(function: _Function) -> _Function:
    """A paged call's fifth argument would collide with its `mask=`, so such calls go by name."""

    @functools.wraps(function)
    def wrapper(*given: Any, **options: Any) -> Explanation:
        of = options.get("of")
        if "mask" not in options or of not in (
            paged.paged_attention,
            ragged.ragged_paged_attention,
        ):
            return function(*given, **options)
        named = inspect.signature(of).bind_partial(*given).arguments
        return function(*given[:3], **dict([*named.items()][3:]), **options)

    return cast(_Function, wrapper)


@_with_paged_mask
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

    `of` is `dot_product_attention`, `fp8_attention`, `paged_attention`, `ragged_paged_attention` or
    `context_parallel_attention`. Pass that function's own arguments, at least the first three by
    position. Arrays may be given as `jax.ShapeDtypeStruct`. With a `NamedSharding` they are whole,
    and the report is about one device's part. Without one, they are that part.

    The backward pass is the one in which everything is differentiated, the bias, a returned
    logsumexp and any tracers that `score_mod` closes over included. Where "flash" or "cudnn"
    is asked for and would raise, this reports the blockwise backend with the cause.

    With `gpu="sm80"` or the like, it reports what would run there, on any machine.
    """
    functions = *_REDUCERS, context_parallel_attention
    if not callable(of) or of not in functions:
        names = ", ".join(function.__name__ for function in functions)
        raise ValueError(f"of must be one of the functions {names}; got {of!r}.")
    if isinstance(mask, KeySelection):
        mask, options = None, options | {"mask": mask}
    more = [bias, mask] if mask is not None else [bias] * (bias is not None)
    bound = inspect.signature(of).bind(query, key, value, *more, *rest, **options)
    bound.apply_defaults()
    given, absent = dict(bound.arguments), None if gpu is None else _absent_gpu(gpu)
    platform, axes = _platform(query) if gpu is None else "cuda", _unbound_axes(given)
    (leaves, tree), found = jax.tree.flatten(given), list[Explanation]()

    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = _sharding(leaf) if axes else None
        shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def trace(abstract: dict[int, jax.Array]) -> None:
        arguments = jax.tree.unflatten(tree, [abstract.get(*x) for x in enumerate(leaves)])
        if of is context_parallel_attention:
            found.append(_in_context(platform, arguments))
        else:
            found.append(_of_a_call(platform, _REDUCERS[of](arguments), given))

    types = {
        i: type_of(x)
        for i, x in enumerate(leaves)
        if isinstance(x, jax.ShapeDtypeStruct) or _sharding(x)
    }
    with gpus.standing_in(absent), without_mesh() if axes else contextlib.nullcontext():
        jax.make_jaxpr(trace, axis_env=axes)(types)
    unchecked = absent and (
        f"without an SM{absent.sm} here, whether cuDNN has an engine for each graph, and the sizes "
        "of workspaces. Where it has none, the pass goes to flash or to the blockwise backend"
    )
    return dataclasses.replace(found[0], unchecked=unchecked)
