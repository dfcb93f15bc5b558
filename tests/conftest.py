"""On a GPU, the real kernels run. Elsewhere cuDNN has a test double, and flash has an emulator.

pyproject.toml says what each marker means.
"""

import collections
import contextlib
import gc
import importlib.metadata
import os
import random
import sys
from fnmatch import fnmatchcase
from pathlib import Path

# Several workers share one GPU and the cores, which makes autotuning very slow.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_CUDNN_FMHA_CACHE", str(Path(__file__).parents[1] / "build/kernels"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    # The workers already fill the cores, so splitting a program's compilation only adds work.
    " --xla_cpu_parallel_codegen_split_count=1"
    # Where XLA still has its older code generator, that saves a quarter of the time on the CPU.
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)

import jax
import pytest

from jax_cudnn_fmha import FallbackWarning, UnsupportedError
from jax_cudnn_fmha._backends.blockwise.gemms import Gemms
from jax_cudnn_fmha._backends.cudnn import library
from jax_cudnn_fmha._backends.flash.heuristics import choice, sm80, small
from jax_cudnn_fmha._ops import on_device
from jax_cudnn_fmha._runtime import extension, gpus, nvrtc
from tests.emulator.launching import emulating
from tests.support import deviceless, double
from tests.support.absent_gpus import compiling
from tests.support.cards import H100

jax.config.update("jax_num_cpu_devices", 8)
# Users may set these, and whatever works under them works without.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
ON_GPU = bool(gpus.nvidia_gpus())
REAL_FIND, REAL_PAYS = library.find, small.pays
# Part of the key of JAX's caches, so that no program crosses between the two kinds of test.
_TAKES_SMALL = jax.make_user_context(default_value=False)
# Whether flash runs its portable kernels here, as it always does on the emulator.
IS_PORTABLE = not ON_GPU or sm80.serves(gpus.find("cuda", "these tests"))
EMULATED_SM = int(os.environ.get("_JAX_CUDNN_FMHA_IMITATE") or 89)
FLASH = pytest.param("flash", marks=pytest.mark.flash)
# Marks the cases, given as globs, whose heads only Hopper's kernels take.
TOO_WIDE = pytest.mark.refused(because="off Hopper, flash takes head sizes up to")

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
    parser.addoption("--newest-nvrtc", action="store_true", help="compile with it, not with 13.0")
    parser.addoption(
        "--small", action="store_true", help="run every test as if it had the marker `small`"
    )
    parser.addoption(
        "--long",
        action="store_true",
        help="draw many more random cases, and run those that `long` and `crossed` leave out",
    )
    parser.addoption(
        "--emulate-all",
        action="store_true",
        help="without a GPU, run every test of flash on the emulator, not only those so marked",
    )


def pytest_report_header(config):
    if ON_GPU:
        family = "portable" if IS_PORTABLE else "Hopper's"
        return f"flash: {family} kernels; cuDNN route: the real ones, {REAL_FIND('cuda').target}"
    checked = "checked by real cuDNN" if config.option.cudnn_wheels else "unchecked"
    return f"flash: emulated SM{EMULATED_SM}; cuDNN route: the double, with descriptions {checked}"


def _marks(item, name):
    """The markers of that name that cover this case. Their arguments are globs of cases' ids."""
    case = item.callspec.id if hasattr(item, "callspec") else ""
    marks = item.iter_markers(name)
    return [x for x in marks if any(fnmatchcase(case, glob) for glob in x.args or ["*"])]


def _check_globs(items):
    """A glob that matches no case would silently change which tests run."""
    takes_globs = "emulated", "refused", "slow_on_cpu", "long"
    cases = collections.defaultdict(list)
    for item in items:
        for mark in item.iter_markers():
            for glob in mark.args if mark.name in takes_globs else ():
                cases[item.nodeid.partition("[")[0], glob].append(item.callspec.id)
    for (test, glob), ids in cases.items():
        if not any(fnmatchcase(x, glob) for x in ids):
            raise pytest.UsageError(f"{test} has no case that matches {glob!r}")


def _is_emulated(item):
    return not ON_GPU and item.get_closest_marker("flash") is not None


def _reason_to_skip(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        return "needs an NVIDIA GPU"
    if item.get_closest_marker("hopper") and IS_PORTABLE and (ON_GPU or _is_emulated(item)):
        return "needs Hopper's kernels"
    if _is_emulated(item) and sys.platform != "linux":
        return "the emulator needs Linux"
    if _is_emulated(item) and not (_marks(item, "emulated") or item.config.option.emulate_all):
        return "needs an NVIDIA GPU, or --emulate-all"
    return None


def _is_slow(item):
    if _is_emulated(item) and (marks := _marks(item, "emulated")):
        return all(x.kwargs.get("slow") for x in marks)
    return not ON_GPU and bool(_marks(item, "slow_on_cpu"))


def _slow_on_blockwise(items):
    """Blockwise compiles slowly, so only every fifth of a test's cases on it counts as quick.

    The count starts at the last case, which tends to have the most options. With a GPU, the fused
    backends get that time instead.
    """
    by_test = collections.defaultdict(list)
    for item in items:
        has_many_cases = item.nodeid.startswith(("tests/api", "tests/backends/cudnn"))
        if has_many_cases and "xla" in item.name and item.originalname != "test_shapes":
            by_test[item.function].append(item)
    for cases in by_test.values():
        candidates = [x for x in cases if not x.get_closest_marker("slow")]
        yield from set(cases) - set([] if ON_GPU else candidates[::-5])


def _outside_the_sample(items):
    """The cases that a `sampled` marker leaves out. Its count starts at the last case too."""
    by_test = collections.defaultdict(list)
    for item in items:
        mark, left_out = item.get_closest_marker("sampled"), ("slow", "flash")
        if mark and not ON_GPU and not any(map(item.get_closest_marker, left_out)):
            by_test[item.function, *mark.args].append(item)
    for (_, stride), cases in by_test.items():
        yield from set(cases) - set(cases[::-stride])


def runs_a_sample(config):
    """Whether the cases that `long` and `crossed` leave out are skipped."""
    return not (ON_GPU or config.option.long or config.option.emulate_all)


def _values(item):
    """This case's row of each `parametrize` marker, and its fixtures' values, with its backend."""
    values = {name: id(value) for name, value in item.callspec.params.items()}
    backend = tuple(values.get(x) for x in ("implementation", "own", "fused"))
    rows = [x.args[0] for x in item.iter_markers("parametrize") if isinstance(x.args[0], tuple)]
    rows += [(name,) for name in values]
    return {(backend, names, *(values[x] for x in names)) for names in rows}


def _further_combinations(items):
    """The slow cases of `crossed` tests that only combine values which other cases have too."""
    by_test = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("crossed") and not item.get_closest_marker("skip"):
            by_test[item.function].append(item)
    for function, cases in by_test.items():
        spare = [x for x in cases if x.get_closest_marker("slow")]
        seen = set().union(*(_values(x) for x in cases if x not in spare))
        draw = random.Random(function.__name__).random
        spare.sort(key=lambda _: draw())
        while spare and _values(best := max(spare, key=lambda x: len(_values(x) - seen))) - seen:
            seen |= _values(best)
            spare.remove(best)
        yield from spare


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # With --last-failed, or a command line that names single cases, only those are collected.
    if not (config.getoption("lf", False) or any("[" in x for x in config.args)):
        _check_globs(items)
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))
        if _is_slow(item):
            item.add_marker(pytest.mark.slow)
    for select in _slow_on_blockwise, _outside_the_sample:
        for item in select(items):
            item.add_marker(pytest.mark.slow)
    if runs_a_sample(config):
        for item in [x for x in items if _marks(x, "long")] + [*_further_combinations(items)]:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, or --long"))


def pytest_collection_finish():
    """Spares the garbage collector from walking the modules and the cases again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test at a refusal that its `refused` marker names. Any other refusal fails it."""
    try:
        return (yield)
    except (UnsupportedError, FallbackWarning) as refusal:
        if any(x.kwargs["because"] in str(refusal) for x in _marks(item, "refused")):
            pytest.skip(str(refusal))
        raise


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


@pytest.fixture(autouse=True)
def _emulator(request):
    with emulating(EMULATED_SM) if _is_emulated(request.node) else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _kernel_size(request):
    """Nearly all test arrays are small, so by the rule few tests would reach large kernels."""
    takes_small = request.config.option.small or bool(_marks(request.node, "small"))
    with pytest.MonkeyPatch.context() as patch, _TAKES_SMALL(takes_small):
        patch.setattr(small, "pays", lambda *_: takes_small)
        yield


@pytest.fixture(params=[FLASH, "cudnn", "xla"])
def implementation(request):
    return request.param


def exceeds_portable_kernels(error):
    return IS_PORTABLE and TOO_WIDE.kwargs["because"] in str(error)


@pytest.fixture(params=[FLASH, "xla"])
def own(request):
    """The backends that have what cuDNN lacks: forward mode, float32 and more."""
    return request.param


@pytest.fixture(params=[FLASH, "cudnn"])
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
    is_newest = request.config.option.newest_nvrtc
    deviceless.load_nvrtc(wheels, "newest" if is_newest else "13.0")
    assert (nvrtc.version(H100) > (13, 0)) == is_newest
    return H100


@pytest.fixture(scope="session")
def cuda_12_compiler(request):
    """The same with CUDA 12's NVRTC."""
    if (wheels := request.config.option.cudnn_wheels) is None:
        pytest.skip("needs --cudnn-wheels")
    deviceless.load_nvrtc(wheels, "12.9")
    return H100._replace(cuda=12)


@pytest.fixture(scope="session")
def absent_gpus(request):
    """Compiles whole programs for H100s that are not there."""
    if (wheels := request.config.option.cudnn_wheels) is None and not ON_GPU:
        pytest.skip("needs JAX's CUDA plugin, from a GPU's install or --cudnn-wheels")
    with compiling(None if ON_GPU else wheels) as compiler:
        yield compiler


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
