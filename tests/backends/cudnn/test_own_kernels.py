"""The kernels that the extension runs around cuDNN compile, without a GPU too."""

import pytest

from jax_cudnn_fmha._runtime import nvrtc
from tests.support.compile_logs import warnings
from tests.support.processes import ROOT

native = pytest.importorskip("jax_cudnn_fmha._native")

SOURCES = {path.name: path.read_text() for path in (ROOT / "ffi/cudnn/kernels").iterdir()}
SWITCHES = "FLOAT16", "FLOAT32_BIAS", "FLOAT32_RESULT", "LENGTHS", "MASK", "DROPOUT"


@pytest.mark.parametrize("on", [0, 1], ids=["switches off", "switches on"])
@pytest.mark.parametrize(
    ("file", "sm"),
    [
        ("gaps.cuh", 90),
        ("split_kv.cuh", 80),
        ("split_kv.cuh", 90),
        ("bias_gradient.cuh", 90),
    ],
)
@pytest.mark.parametrize("which", ["compiler", "cuda_12_compiler"])
def test_it_compiles_without_a_warning(request, which, file, sm, on):
    compiler = request.getfixturevalue(which)
    options = nvrtc.options(compiler._replace(sm=sm))
    options += [f"-DFMHA_{name}={on}" for name in SWITCHES]
    _, log = native.compile(compiler.cuda, f'#include "{file}"', SOURCES, options)
    assert not warnings(log)
