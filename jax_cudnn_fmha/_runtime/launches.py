"""Calls our own kernels through description version 2. docs/description.md is its reference."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_cudnn_fmha._runtime import extension, nvrtc
from jax_cudnn_fmha._runtime.gpus import Gpu

VERSION = 2

Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Pointer(NamedTuple):
    buffer: str
    # From the buffer's start, in bytes.
    offset: int = 0


class TensorMap(NamedTuple):
    """A TMA descriptor of a whole buffer. The box has an extent for each of the buffer's axes."""

    buffer: str
    box: tuple[int, ...]
    swizzle_bytes: int
    # The order of the buffer's axes in the map and its box, if it differs. The last must stay last.
    axes: tuple[int, ...] | None = None
    # The size of an element, if the map reads the last axis in other elements than the buffer has.
    element_bytes: int | None = None


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    # The members of the kernel's one struct, in order: an int, a float, a Pointer or None for a
    # null one, a TensorMap, or a mapping for a nested struct.
    arguments: Mapping[str, Any]
    shared_bytes: int = 0


class Plan(NamedTuple):
    """One custom call. Its buffers have names, which the launches' arguments use."""

    program: nvrtc.Program
    inputs: Mapping[str, Array]
    outputs: Shapes
    workspaces: Shapes
    launches: Sequence[Launch]

    @property
    def workspace_bytes(self) -> int:
        return sum(map(_bytes, self.workspaces.values()))


def _bytes(array: Array | jax.ShapeDtypeStruct) -> int:
    return array.size * array.dtype.itemsize


def members(arguments: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from members(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _argument(value: Any, buffers: Mapping[str, Any]) -> dict[str, Any]:
    if value is None:
        return {"type": "int64", "value": 0}
    if isinstance(value, int):
        return {"type": "int32", "value": int(value)}
    if isinstance(value, float):
        return {"type": "float32", "value": value}
    place = {"buffer": list(buffers).index(value.buffer), "offset": 0}
    if isinstance(value, Pointer):
        return {"type": "pointer", **place, "offset": value.offset}
    (*shape, last), own_bytes = buffers[value.buffer].shape, buffers[value.buffer].dtype.itemsize
    element_bytes = value.element_bytes or own_bytes
    shape.append(last * own_bytes // element_bytes)
    # The description lists the innermost axis first.
    axes = (value.axes or range(len(shape)))[::-1]
    return {
        "type": "tensor_map",
        **place,
        "element_bytes": element_bytes,
        "swizzle_bytes": value.swizzle_bytes,
        "dims": [shape[axis] for axis in axes],
        "strides": [element_bytes * math.prod(shape[axis + 1 :]) for axis in axes[1:]],
        "box": value.box[::-1],
    }


def describe(pass_name: str, plan: Plan, cubin: bytes, sm: int) -> str:
    results = {**plan.outputs, **plan.workspaces}
    buffers = {**plan.inputs, **results}
    launches = [
        {
            "kernel": launch.kernel,
            "grid": [launch.blocks, 1, 1],
            "block": [launch.threads, 1, 1],
            "cluster": [1, 1, 1],
            "shared_bytes": launch.shared_bytes,
            "arguments": [_argument(value, buffers) for _, value in members(launch.arguments)],
        }
        for launch in plan.launches
    ]
    description = {
        "version": VERSION,
        "pass": pass_name,
        "sm": sm,
        "checksum": zlib.crc32(cubin),
        "input_bytes": [*map(_bytes, plan.inputs.values())],
        "result_bytes": [*map(_bytes, results.values())],
        "launches": launches,
    }
    return json.dumps(description, separators=(",", ":"))


def run(pass_name: str, plan: Plan, gpu: Gpu) -> Sequence[Array]:
    """Compiles the plan's program, makes its custom call, and returns its outputs."""
    cubin = b"" if gpu.ordinal is None else nvrtc.cubin(plan.program, gpu)
    return extension.call(
        pass_name,
        [*plan.inputs.values()],
        [*plan.outputs.values()],
        [*plan.workspaces.values()],
        description=describe(pass_name, plan, cubin, gpu.sm),
        cubin=cubin,
    )
