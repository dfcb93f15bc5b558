"""On a GPU, the real kernels run. Elsewhere cuDNN has a test double, and flash is only compiled."""

import contextlib
import importlib.metadata
import os
from pathlib import Path

from jax_cudnn_fmha._runtime import extension, gpus

# Several workers share one GPU and the cores, which makes autotuning very slow.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_CUDNN_FMHA_CACHE", str(Path(__file__).parents[1] / "build/kernels"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    # Where XLA still has its older code generator, that saves a quarter of the time on the CPU.
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)

import jax
import pytest

from jax_cudnn_fmha import FallbackWarning, UnsupportedError
from jax_cudnn_fmha._backends.blockwise.gemms import Gemms
from jax_cudnn_fmha._backends.cudnn import library
from jax_cudnn_fmha._backends.flash.heuristics import choice, sm80
from jax_cudnn_fmha._ops import on_device
from tests.support import deviceless, double
from tests.support.cards import H100

jax.config.update("jax_num_cpu_devices", 8)
# Users may set these, and whatever works under them works without.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
ON_GPU = bool(gpus.nvidia_gpus())
REAL_FIND = library.find
IS_PORTABLE = ON_GPU and sm80.serves(gpus.find("cuda", "these tests"))

# On the CPU the tests spend most of their time compiling.
jax.config.update("jax_disable_most_optimizations", not ON_GPU)


def pytest_addoption(parser):
    parser.addoption(
        "--cudnn-wheels",
        type=lambda path: Path(path).resolve(),
        help="where `make test` unpacked the cuDNN releases that check descriptions without a GPU",
    )
    parser.addoption(
        "--newest-cudnn", action="store_true", help="let the newest check them instead"
    )
    parser.addoption("--long", action="store_true", help="draw many more random cases")


def pytest_report_header(config):
    if ON_GPU:
        family = "portable" if IS_PORTABLE else "Hopper's"
        return f"flash: {family} kernels; cuDNN route: the real ones, {REAL_FIND('cuda').target}"
    checked = "checked by real cuDNN" if config.option.cudnn_wheels else "unchecked"
    return f"cuDNN route: the test double, with descriptions {checked}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # These repeat a test on the blockwise backend, which has enough quick ones elsewhere.
        is_repeat = item.nodeid.startswith(("tests/api", "tests/backends/cudnn"))
        if is_repeat and "xla" in item.name and item.originalname != "test_shapes":
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow_on_cpu") and not ON_GPU:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("hopper") and IS_PORTABLE:
            item.add_marker(pytest.mark.skip(reason="needs Hopper's kernels"))


@pytest.fixture(scope="session")
def support_check(request, tmp_path_factory):
    wheels = request.config.option.cudnn_wheels
    if ON_GPU or wheels is None:
        yield None
        return
    releases = deviceless.NEWEST if request.config.option.newest_cudnn else deviceless.RELEASES
    with deviceless.support_check(wheels, tmp_path_factory.mktemp("driver"), releases) as check:
        yield check


@pytest.fixture(scope="session", autouse=True)
def _cudnn(support_check):
    with pytest.MonkeyPatch.context() as patch:
        if ON_GPU:
            extension.native.set_poison(True)
        else:
            stand_in = double.cudnn(library.Target(90, 91900), support_check)
            patch.setattr(library, "find", lambda platform: stand_in)
        yield


@pytest.fixture(params=[*["flash"] * ON_GPU, "cudnn", "xla"])
def implementation(request):
    """Under flash, a test that it refuses is skipped."""
    return request.param


def exceeds_portable_kernels(error):
    return IS_PORTABLE and "off Hopper, flash takes head sizes up to" in str(error)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (UnsupportedError, FallbackWarning) as refusal:
        asks = isinstance(refusal, UnsupportedError) and item.funcargs.get("implementation")
        if (asks == "flash" and "flash takes" in str(refusal)) or exceeds_portable_kernels(refusal):
            pytest.skip(str(refusal))
        raise


@pytest.fixture(params=[pytest.param("flash", marks=pytest.mark.gpu), "xla"])
def own(request):
    """The backends that have what cuDNN lacks: forward mode, float32 and more."""
    return request.param


@pytest.fixture(params=["flash", "cudnn"])
def fused(request):
    """For tests on a GPU that both must pass."""
    return request.param


@pytest.fixture(params=["summed", "apart"])
def parts(request, monkeypatch):
    """Flash sums dQ in memory wherever it can, or gives it a launch of its own."""
    monkeypatch.setattr(choice, "sums_pay", lambda *_: request.param == "summed")
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def compiler(request):
    """An H100 to compile for, which need not be there."""
    if ON_GPU:
        return gpus.find("cuda", "this test")._replace(imitates=None)
    if (wheels := request.config.option.cudnn_wheels) is None:
        pytest.skip("needs a GPU or --cudnn-wheels")
    deviceless.load_nvrtc(wheels)
    return H100


@pytest.fixture(scope="session")
def cuda_12_compiler(request):
    """The same with CUDA 12's NVRTC."""
    if (wheels := request.config.option.cudnn_wheels) is None:
        pytest.skip("needs --cudnn-wheels")
    deviceless.load_nvrtc(wheels, cuda=12)
    return H100._replace(cuda=12)


@pytest.fixture
def hopper(compiler, monkeypatch):
    """Lets flash make offers, and lower them, for that GPU."""
    gpu = compiler._replace(sm=90)
    monkeypatch.setattr(gpus, "find", lambda *_: gpu)
    yield gpu
    jax.clear_caches()


@pytest.fixture
def rounding_as_on_a_gpu(monkeypatch):
    """On the CPU, the blockwise products would not round their operands."""
    if not ON_GPU:
        monkeypatch.setattr(
            Gemms, "rounds", property(lambda x: x.operands.query.dtype.itemsize == 2)
        )
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def full_precision():
    """For references in plain JAX, whose float32 products a GPU would round to 10 bits."""
    with jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def finding(find):
    """Replaces the search for cuDNN, and forgets what was lowered or warned about before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "find", find)
        patch.setattr(on_device, "_warned_causes", set())
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


@contextlib.contextmanager
def routed_for(sm, version=91900, support_check=None):
    """Takes cuDNN's route for that GPU, over the kernels at hand. Flash refuses every call."""
    target = library.Target(sm, version)

    def find(platform):
        if ON_GPU:
            return REAL_FIND(platform)._replace(target=target)
        return double.cudnn(target, support_check)

    with finding(find), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sm80, "OLDEST_SM", 1000)
        yield
