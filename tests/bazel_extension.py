"""The package over the extension that Bazel built. `bazel test //...` runs this file."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jax_cudnn_fmha import __main__ as self_test
from jax_cudnn_fmha import _native
from jax_cudnn_fmha._runtime import extension


def test_the_only_extension_loaded_is_the_one_that_bazel_built():
    loaded = str(Path(extension.native.__file__).resolve())
    assert loaded.endswith("/" + os.environ["EXTENSION"])
    mappings = Path("/proc/self/maps").read_text().splitlines()
    assert {m.split(maxsplit=5)[5] for m in mappings if "jax_cudnn_fmha/_native" in m} == {loaded}


def test_the_package_holds_the_kernels_sources():
    assert (Path(self_test.__file__).parent / "_backends/flash/kernels/ptx/wgmma.cuh").is_file()


@pytest.fixture(scope="module")
def _state_type():
    # The CPU client, unlike the CUDA plugin, would register waiting handlers before waiting types.
    jax.devices()
    jax.ffi.register_ffi_type("state", _native.state_type(), platform="cpu")


@pytest.mark.usefixtures("_state_type")
@pytest.mark.parametrize("name", extension.CALL_TARGETS)
def test_xla_registers_and_calls_the_handler(name):
    # The CPU client can get as far as the handler's own check of its arguments.
    jax.ffi.register_ffi_target(name, _native.handlers()[name], platform="cpu")
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((1,), jnp.uint8))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Wrong number of|Failed to decode"):
        call().block_until_ready()


@pytest.mark.parametrize(
    ("description", "cause"),
    [("{", "not JSON"), ("{}", "'version' is missing"), ('{"version": 99}', "99 is unknown")],
)
def test_a_malformed_description_is_refused_by_name(description, cause):
    with pytest.raises(ValueError, match=cause):
        _native.plan(description, 0)


def test_the_self_test_passes(capsys, monkeypatch):
    # Hiding nvidia-smi keeps the verdict independent of any driver on the machine.
    monkeypatch.setenv("PATH", "")
    assert self_test.main() == 0
    assert _native.__file__ in capsys.readouterr().out
