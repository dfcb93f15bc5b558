"""The emulator shows the mistakes that it claims to, and stands in for a GPU in whole programs."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.flash.codegen.source import KERNELS
from jax_cudnn_fmha._runtime import gpus, launches, nvrtc
from tests.conftest import ON_GPU
from tests.emulator import building
from tests.ops.test_sharding import sharded
from tests.support.compare import check, check_inference, draw, normal
from tests.support.jaxprs import training_step
from tests.support.meshes import collectives, make_mesh

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="with a GPU, no test uses the emulator"),
    pytest.mark.flash,
    pytest.mark.emulated,
]

PROBES = nvrtc.Program('#define FMHA_ELEMENT "f16"\n#include "probes.cuh"', KERNELS)
DATA = normal((64, 4), np.float32)


def launch(kernel, arguments, inputs, outputs):
    plan = launches.Plan(
        PROBES, inputs, outputs, {}, [launches.Launch(kernel, 1, 64, arguments, DATA.nbytes)]
    )
    return jax.device_get([*launches.run("forward", plan, gpus.find("cuda", "this test")).values()])


def probe(kernel, is_faulty, **more):
    arguments = {"from": launches.Pointer("x"), "is_faulty": is_faulty, "to": launches.Pointer("y")}
    outputs = {"y": jax.ShapeDtypeStruct(DATA.shape, DATA.dtype)}
    return launch(kernel, arguments | more, {"x": DATA}, outputs)[0]


@pytest.mark.parametrize("kernel", ["no_store", "no_wait", "no_barrier"])
def test_memory_that_is_not_yet_written_reads_as_nan(kernel):
    np.testing.assert_array_equal(probe(kernel, False), DATA)
    assert np.isnan(probe(kernel, True)).any()


MESSAGES = {
    "deadlock": "deadlock",
    "divergence": "different collectives",
    "read_past_the_end": "thread 63: access out of range",
    "write_before_the_start": "write out of range",
    "shared_overrun": "outside the block's dynamic shared memory",
    "misalignment": "misaligned",
}


@pytest.mark.parametrize("kernel", MESSAGES)
def test_a_fault_raises_and_spoils_no_later_launch(kernel):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{kernel}: .*{MESSAGES[kernel]}"):
        probe(kernel, True)
    np.testing.assert_array_equal(probe(kernel, False), DATA)


def test_the_arguments_must_fill_the_kernels_struct():
    with pytest.raises(jax.errors.JaxRuntimeError, match="have 32 bytes, and the kernel takes 24"):
        probe("no_store", False, surplus=1)


def test_conversions_round_as_numpy_does():
    """Every float16 and bfloat16, the ties between them, and the floats next to those."""
    high_bits = np.arange(2**20, dtype=np.uint32) << 12
    wide = np.concatenate([high_bits - 1, high_bits, high_bits + 1]).view(np.float32)
    dtypes = {"to_bfloat16": jnp.bfloat16, "to_float16": np.float16, "from_float16": np.float32}
    outputs = {name: jax.ShapeDtypeStruct(wide.shape, x) for name, x in dtypes.items()}
    arguments = {"wide": launches.Pointer("wide"), "count": wide.size}
    arguments |= {name: launches.Pointer(name) for name in outputs}
    results = launch("convert", arguments, {"wide": wide}, outputs)
    with np.errstate(over="ignore", invalid="ignore"):
        for actual, dtype in zip(results, (jnp.bfloat16, np.float16, np.float16), strict=True):
            np.testing.assert_array_equal(np.float32(actual), np.float32(wide.astype(dtype)))


def test_each_ptx_wrapper_has_a_host_form():
    real, host = (
        re.findall(r"^DEVICE .*?(\w+)\(", (x / "ptx/sm80.cuh").read_text(), re.MULTILINE)
        for x in (KERNELS, building.FOLDER)
    )
    assert "warp_mma" in real and sorted(real) == sorted(host)


def test_a_fault_planted_in_a_kernel_is_caught(tmp_path, monkeypatch):
    """The row sums of the softmax then count half of the keys twice, and miss the others."""
    arrays, build = draw(b=1, t=128, n=1), building.kernels
    check_inference(*arrays, implementation="flash")

    header = shutil.copytree(KERNELS, tmp_path / "kernels") / "ptx/basics.cuh"
    right = "x + __shfl_xor_sync(kWholeWarp, x, 2)"
    header.write_text(header.read_text().replace(right, "x + x"))
    monkeypatch.setattr(
        building, "kernels", lambda x, names: build(x._replace(folder=header.parents[1]), names)
    )
    with pytest.raises(AssertionError, match="out: rms and max error"):
        check_inference(*arrays, implementation="flash")


def test_the_default_route_runs_flash():
    arrays = draw(t=128)
    text = training_step(is_causal=True).lower(arrays, arrays[0]).as_text()
    assert "flash_forward" in text and "flash_backward" in text
    check(*arrays, is_causal=True)


def test_a_fallback_warns_as_on_a_gpu():
    with pytest.warns(fmha.FallbackWarning, match="off Hopper, flash takes head sizes up to"):
        fmha.dot_product_attention(*draw(t=8, d=256, dtype=np.float32))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_default_route_on_a_mesh(kind):
    arrays, spec = draw(t=128), P("data", None, "model")
    with jax.set_mesh(mesh := make_mesh(kind, data=2, model=2)):
        placed = jax.device_put(arrays, spec)
        compiled = training_step(is_causal=True).lower(placed, placed[0]).compile()
        assert "flash_backward" in compiled.as_text() and not collectives(compiled)
        attention = sharded(mesh, [spec] * 3, fmha.dot_product_attention)
        check(*arrays, attention=attention, is_causal=True)
