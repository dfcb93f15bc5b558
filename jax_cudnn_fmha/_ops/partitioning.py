"""Lowers a pass so that each device runs its own examples and heads.

This happens in the lowering, below vmap, where the number of devices is known. Explicit mesh axes
show in the types, so `shard_map` serves. Auto axes are settled only inside XLA, which asks through
`custom_partitioning`; that is kept for them alone, because it defeats export and the cache.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_cudnn_fmha._core.jaxprs import without_mesh
from jax_cudnn_fmha._core.problem import Operands, map_arrays
from jax_cudnn_fmha._dispatch import library_versions
from jax_cudnn_fmha._ops.layout import Layout, MeshAxes, choose_layout, on_shard


class Pass(NamedTuple):
    # Runs the pass on one device. It takes the operands or a MaskSource, then any other groups.
    run: Callable[..., Any]
    # The types of the groups that `run` takes, and of its result.
    groups: Sequence[Any]
    result: Any
    platform: str
    # What `run` depends on besides its arguments and that platform's libraries, as text that is the
    # same in every process.
    identity: str
    # Passes with the same token get the same layout, so that cuDNN draws the same dropout mask.
    token: Hashable | None = None


def _flat(call: Pass, function: Callable[..., Any]) -> Callable[..., list[Array]]:
    tree = jax.tree.structure(call.groups)
    return lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(tree, arrays)))


def lower_plain(
    context: mlir.LoweringRuleContext, function: Callable[..., Any], values: Sequence[Any]
) -> Any:
    def plain(avals: Sequence[Any]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    # Adapters and backends know nothing of meshes, so their arrays' types must not name one.
    context = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    with without_mesh():
        return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _mesh_of(call: Pass) -> Any:
    meshes = [aval.sharding.mesh for aval in jax.tree.leaves(call.groups)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _explicit_layout(call: Pass, mesh: Any) -> Layout:
    def splits(aval: ShapedArray) -> list[MeshAxes]:
        spec = aval.sharding.spec
        return [axes if isinstance(axes, tuple) else (axes,) * (axes is not None) for axes in spec]

    return choose_layout(call.groups[0], splits, mesh.shape)


def _lower_explicit(
    context: mlir.LoweringRuleContext,
    call: Pass,
    layout: Layout,
    run: Callable[..., Any],
    values: Sequence[Any],
) -> Any:
    mesh = _mesh_of(call)
    in_specs = tuple(layout.specs(group) for group in call.groups)
    mapped = jax.shard_map(
        functools.partial(on_shard, layout, call.groups[0], run),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=layout.specs(call.result),
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )

    def divided(*groups: Any) -> Any:
        result = mapped(*jax.sharding.reshard(groups, in_specs))
        return jax.sharding.reshard(result, jax.tree.map(lambda x: x.sharding.spec, call.result))

    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(_flat(call, divided), multiple_results=True)(context, *values)


def _primes(number: int) -> list[int]:
    factor = next((f for f in range(2, number + 1) if number % f == 0), None)
    return [] if factor is None else [factor, *_primes(number // factor)]


def _finest_mesh(devices: Sequence[jax.Device], known: Any) -> Mesh:
    """A mesh of prime axes, which can also express a split over part of a user's axis."""
    sizes = known.axis_sizes if known.size == len(devices) else (len(devices),)
    primes = [prime for size in sizes for prime in _primes(size)]
    return Mesh(np.reshape(np.array(devices), primes), tuple(map(str, range(len(primes)))))


def _splits_on(mesh: Mesh, array: jax.ShapeDtypeStruct) -> list[MeshAxes]:
    """Reads XLA's sharding off the slice that each device holds."""
    # Ask about a shape that the mesh divides, since XLA's shardings need not divide the real one.
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    neighbours = mesh.devices[tuple(np.eye(len(mesh.shape), dtype=int))]

    def split(dimension: int) -> MeshAxes:
        starts = (slices[device][dimension].start for device in neighbours)
        moving = [(start, name) for start, name in zip(starts, mesh.shape, strict=True) if start]
        return tuple(name for _, name in sorted(moving, reverse=True))

    return [split(dimension) for dimension in range(array.ndim)]


def _sharding_rule(call: Pass) -> tuple[str, tuple[str, ...]]:
    """Tells Shardy which dimensions go together, and which it should not try to split."""
    first = call.groups[0]
    is_mha = isinstance(first, Operands) and first.sizes.k == first.sizes.n
    counter = itertools.count()

    def factors(array: ShapedArray, axes: str) -> str:
        batch = [f"b{i}" for i in range(array.ndim - len(axes) + 1)]
        # With fewer key/value heads than devices, the two kinds of head are split differently.
        heads = {"n": "n", "k": "n" if is_mha else "k"}
        names = [*batch, *map(heads.get, axes[1:].lower())]
        for dimension, size in enumerate(array.shape):
            if names[dimension] is None or size == 1:
                names[dimension] = f"x{next(counter)}"
        return " ".join(map(str, names))

    def whole(array: Any) -> str:
        """Gives an array without axes factors of its own. `factors` has named the others."""
        if isinstance(array, str):
            return array
        return " ".join(f"w{next(counter)}" for _ in array.shape)

    sides = (
        ", ".join(map(whole, jax.tree.leaves([map_arrays(factors, group) for group in groups])))
        for groups in (call.groups, [call.result])
    )
    rule = ", fingerprint -> ".join(sides)
    # Shardy needs the unsplit factors in the order in which the rule has them.
    return rule, tuple(re.findall(r"x\d+", rule))


class _Layouts(dict[Hashable, Layout]):
    """The layouts that one program's passes with a token have been given."""


def _layouts_of(module: mlir.ModuleContext) -> _Layouts:
    if not any(isinstance(kept, _Layouts) for kept in module.keepalives):
        module.add_keepalive(_Layouts())
    return next(kept for kept in module.keepalives if isinstance(kept, _Layouts))


@functools.cache
def _source_digest() -> bytes:
    package = Path(__file__).parents[1]
    files = sorted([*package.rglob("*.py"), *package.rglob("*.cuh")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


def _fingerprint(call: Pass) -> np.ndarray:
    """A digest of what runs on a shard, as an operand: the compilation cache sees none of that."""
    identity = f"{call.identity} {library_versions(call.platform)}"
    return np.frombuffer(hashlib.sha256(_source_digest() + identity.encode()).digest(), "u4")


def _lower_auto(
    context: mlir.LoweringRuleContext,
    call: Pass,
    devices: Sequence[jax.Device],
    values: Sequence[Any],
) -> Any:
    mesh = _finest_mesh(devices, _mesh_of(call))
    layouts = _layouts_of(context.module_context)

    def partition(_: Any, arrays: Sequence[jax.ShapeDtypeStruct], __: Any) -> Any:
        first, *_ = jax.tree.unflatten(jax.tree.structure(call.groups), arrays[:-1])
        layout = choose_layout(first, functools.partial(_splits_on, mesh), mesh.shape)
        if call.token is not None:
            layout = layouts.setdefault((call.token, mesh), layout)

        def body(*groups: Any) -> Any:
            with without_mesh():
                return on_shard(layout, call.groups[0], call.run, *groups)

        def shardings(*groups: Any) -> list[NamedSharding]:
            specs = jax.tree.leaves([layout.specs(group) for group in groups])
            return [NamedSharding(mesh, spec) for spec in specs]

        return (
            mesh,
            lambda *arrays: _flat(call, body)(*arrays[:-1]),
            shardings(call.result),
            (*shardings(*call.groups), NamedSharding(mesh, PartitionSpec())),
        )

    # Only the types of `blank` are used: `partition` supplies the computation.
    def blank(*_: Array) -> list[Array]:
        return [jax.numpy.zeros(x.shape, x.dtype) for x in jax.tree.leaves(call.result)]

    rule, unsplit = _sharding_rule(call)
    divided = custom_partitioning(blank)
    divided.def_partition(
        partition,
        lambda *arguments: partition(*arguments)[2],
        decode_shardings=False,
        sharding_rule=rule,
        need_replication_factors=unsplit,
    )
    # JAX names devices only to lowerings on a private list. Any will do, since XLA's shardings
    # count positions in the program's device assignment.
    module = context.module_context.replace(
        axis_context=mlir.ShardingContext(len(devices), tuple(devices))
    )
    context = context.replace(module_context=module)
    return lower_plain(context, lambda *arrays: divided(*arrays, _fingerprint(call)), values)


def _devices_for_auto(module: mlir.ModuleContext) -> Sequence[jax.Device]:
    """As many devices as XLA will divide the program among, or none if it cannot ask us how."""
    if not isinstance(module.axis_context, mlir.ShardingContext):
        return ()  # Inside a partial shard_map, XLA aborts on a custom partitioning.
    count = module.axis_context.num_devices
    if count == 1 or module.lowering_parameters.for_export or module.backend is None:
        return ()
    devices = module.backend.devices()[:count]
    return devices if len(devices) == count else ()


def lower(
    context: mlir.LoweringRuleContext, call: Pass, bind: Callable[..., Any], values: Sequence[Any]
) -> Any:
    """Lowers a pass. `bind` binds its primitive, which comes back here for any mesh axes left."""
    mesh = _mesh_of(call)
    has_auto = mesh.empty or any(mesh.shape[a] > 1 for a in mesh.auto_axes)
    if has_auto and (devices := _devices_for_auto(context.module_context)):
        return _lower_auto(context, call, devices, values)
    if (layout := _explicit_layout(call, mesh)).mesh_axes:
        return _lower_explicit(context, call, layout, bind, values)
    return lower_plain(context, _flat(call, call.run), values)
