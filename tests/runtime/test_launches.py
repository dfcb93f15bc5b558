"""The extension's reading of description version 2."""

import json

import jax
import pytest

from jax_cudnn_fmha._backends.flash.launch import forward
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime import extension, launches, nvrtc
from tests.support.compare import check, draw
from tests.support.jaxprs import shapes

native = pytest.importorskip("jax_cudnn_fmha._native")


def described(gpu, *path, **changes):
    """A forward pass, with changes to the object at that path."""
    plan = forward.plan(gpu, Config(0.1), Operands(*shapes(d=128)))
    cubin = nvrtc.cubin(plan.program, gpu)
    part = description = json.loads(launches.describe("forward", plan, cubin, gpu.sm))
    for step in path:
        part = part[step]
    part.update(changes)
    return plan, json.dumps(description), cubin


LAUNCH = "launches", 0
MAP, POINTER, INTEGER, FLOAT = ((*LAUNCH, "arguments", index) for index in (0, 12, -4, -2))
MALFORMED = [
    ((), {"colour": "red"}, "unknown field 'colour'"),
    ((), {"launches": None}, "'launches' is missing"),
    ((), {"launches": [3]}, "a launch must be an object"),
    ((), {"input_bytes": [-1, 0, 0]}, "'input_bytes' is out of range"),
    ((), {"checksum": 1}, "does not match its 'checksum'"),
    ((), {"sm": 100}, "holds kernels for SM100, but this GPU is SM90"),
    (LAUNCH, {"grid": [0, 1, 1]}, "'grid' is out of range"),
    (LAUNCH, {"block": [384]}, "'block' needs three sizes"),
    (LAUNCH, {"shared_bytes": -1}, "'shared_bytes' is out of range"),
    (LAUNCH, {"arguments": [{"type": "int64", "value": 0}] * 513}, "too many arguments"),
    (INTEGER, {"value": 2**31}, "'value' is out of range"),
    (INTEGER, {"type": "complex"}, "unknown argument type 'complex'"),
    (FLOAT, {"value": 1e39}, "'value' is out of range"),
    (POINTER, {"buffer": 7}, "'buffer' is out of range"),
    (POINTER, {"offset": 2**20}, "'offset' is out of range"),
    (MAP, {"offset": 16}, "reaches past its buffer"),
    (MAP, {"dims": [128, 4, 129, 1]}, "reaches past its buffer"),
    (MAP, {"dims": [2**32] * 4, "strides": [2**39] * 3}, "reaches past its buffer"),
    (MAP, {"strides": [256, 1000, 0]}, "multiples of 16"),
    (MAP, {"box": [64, 1, 128]}, "as many in its 'box'"),
    (MAP, {"swizzle_bytes": 96}, "must be 0, 32, 64 or 128"),
    (MAP, {"element_bytes": 3}, "must be 1, 2 or 4"),
]


@pytest.mark.parametrize(("path", "changes", "cause"), MALFORMED, ids=[x[2] for x in MALFORMED])
def test_a_malformed_description_is_refused_by_name(compiler, path, changes, cause):
    _, description, cubin = described(compiler, *path, **changes)
    with pytest.raises(ValueError, match=cause):
        native.check_launches(description, cubin, 90)


def test_a_damaged_binary_never_reaches_the_driver(compiler):
    _, description, cubin = described(compiler)
    assert native.check_launches(description, cubin, 90)
    for damaged, cause in (cubin[:-1], "does not match"), (b"", "has no 'cubin'"):
        with pytest.raises(ValueError, match=cause):
            native.check_launches(description, damaged, 90)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "changes", "tokens", "cause"),
    [
        ((), {}, 64, "buffer 0 131072 bytes, but it holds 65536"),
        ((), {"result_bytes": [131072, 2048, 2048, 4, 4]}, 128, "not the described ones"),
        ((), {"pass": "backward"}, 128, "of the other pass"),
        ((), {"sm": 80}, 128, "Export it again on this kind of GPU"),
        (LAUNCH, {"kernel": "missing"}, 128, "no kernel 'missing'"),
        (LAUNCH, {"shared_bytes": 2**20}, 128, "bytes of shared memory"),
        (LAUNCH, {"block": [1024, 1, 1]}, 128, "cuLaunchKernelEx"),
        (MAP, {"box": [256, 1, 128, 1]}, 128, "cuTensorMapEncodeTiled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_handlers_refuse_a_bad_call_and_carry_on(compiler, path, changes, tokens, cause):
    plan, description, cubin = described(compiler, *path, **changes)
    results = [*plan.outputs.values()], [*plan.workspaces.values()]

    @jax.jit
    def call(*arrays):
        return extension.call("forward", arrays, *results, description=description, cubin=cubin)

    with pytest.raises(Exception, match=f"jax_cudnn_fmha: .*{cause}"):
        jax.block_until_ready(call(*draw(b=1, t=tokens, d=128)))
    check(*draw(d=128), implementation="flash")
