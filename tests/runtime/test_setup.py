"""Importing, the self-test, and what a broken installation is told."""

import re
import sys

import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._runtime import gpus
from tests.backends.cudnn.test_route import lower_for_cuda
from tests.conftest import ON_GPU, REAL_FIND, finding
from tests.support.compare import check, draw
from tests.support.jaxprs import shapes
from tests.support.processes import compile_cpp, python

FIND_ON_AN_H100 = """
from jax_cudnn_fmha._backends.cudnn import library
from jax_cudnn_fmha._runtime import gpus
gpus.find = lambda *_: gpus.Gpu("NVIDIA H100", sm=90, sms=132, cuda=13, ordinal=0)
library.find("cuda")
"""


def test_importing_starts_no_backend_and_opens_no_cudnn():
    code = """
import os, sys, jax_cudnn_fmha
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert "flax" not in sys.modules
assert sys.platform != "linux" or "libcudnn" not in open("/proc/self/maps").read()
"""
    python("-c", code)


def test_the_self_test_reports_the_set_up():
    # Hiding nvidia-smi keeps the verdict independent of any driver on the machine.
    report = python("-m", "jax_cudnn_fmha", PATH="" if not ON_GPU else "/usr/bin").stdout
    assert re.findall(r"passed on (\w+)", report) == (["flash", "cudnn"] if ON_GPU else ["xla"])
    assert ("libcudnn.so" if ON_GPU else "there is no NVIDIA GPU") in report


def test_without_the_extension_the_package_runs_and_says_so():
    code = """
import runpy, sys
sys.modules["jax_cudnn_fmha._native"] = None
runpy.run_module("jax_cudnn_fmha", run_name="__main__")
"""
    report = python("-c", code, JAX_PLATFORMS="cpu", PATH="").stdout
    assert "reinstall jax_cudnn_fmha" in report
    assert "passed on xla" in report


@pytest.mark.slow_on_cpu("too old", "no NVRTC")
@pytest.mark.skipif(sys.platform != "linux", reason="the extension is built on Linux")
@pytest.mark.parametrize(
    ("version", "cuda", "cause"),
    [
        (None, None, "cuDNN 9 cannot be loaded"),
        (91200, 13000, "cuDNN 9.12.0 at"),
        (91900, 99000, "NVRTC, which compiles cuDNN's kernels, cannot be loaded (libnvrtc.so.99"),
    ],
    ids=["unloadable", "too old", "no NVRTC"],
)
def test_broken_libraries_give_cause_and_remedy(tmp_path, version, cuda, cause):
    library = tmp_path / "libcudnn.so.9"
    if version is None:
        library.write_text("not a library")
    else:
        source = f"""extern "C" long cudnnGetVersion() {{ return {version}; }}
                     extern "C" long cudnnGetCudartVersion() {{ return {cuda}; }}"""
        compile_cpp(source, library, "-shared", "-fPIC")
    error = python("-c", FIND_ON_AN_H100, succeeds=False, LD_LIBRARY_PATH=tmp_path).stderr
    assert f"UnsupportedError: {cause}" in error
    assert "pip install" in error


@pytest.mark.filterwarnings("ignore::jax_cudnn_fmha.FallbackWarning")
def test_an_unusable_gpu_gives_one_message_and_then_blockwise(monkeypatch):
    monkeypatch.setattr(gpus, "find", lambda *_: gpus.Gpu("Tesla T4", 75, 40, 13, 0))
    with finding(lambda platform: REAL_FIND("cuda")):
        with pytest.warns(fmha.FallbackWarning, match="Tesla T4.*Ampere or later") as caught:
            lower_for_cuda(shapes())
        assert len(caught) == 1
        check(*draw())
        with pytest.raises(fmha.UnsupportedError, match="Tesla T4"):
            lower_for_cuda(shapes(), implementation="cudnn")
