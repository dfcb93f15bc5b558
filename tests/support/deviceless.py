"""Lets real cuDNN releases judge descriptions on a machine without a GPU.

A process can hold only one cuDNN, so each release answers from a process of its own, which is this
module run as a script.
"""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import threading

from tests.support.processes import ROOT, compile_cpp

DATA = ROOT / "tests/data"
# Where `make test` unpacks each release's libraries.
RELEASES = {"9.19": "cudnn-9.19/nvidia/cudnn_jit", "9.27": "headers/nvidia/cudnn_jit"}
# `make test-routes` fetches this one, which comes only as a large wheel.
NEWEST = {"newest": "cudnn-newest/nvidia/cudnn"}
NVRTC = {
    "12.9": "nvrtc-12/nvidia/cuda_nvrtc",
    "13.0": "headers/nvidia/cu13",
    "newest": "nvrtc-newest/nvidia/cu13",
}


def load_nvrtc(wheels, release="13.0"):
    """A process holds one NVRTC of each major version. On a GPU, JAX's plugin has loaded it."""
    for library in sorted(wheels.glob(f"{NVRTC[release]}/lib/libnvrtc*.so.*")):
        if ".alt." not in library.name:
            ctypes.CDLL(library)


def library_environment(wheels, release, scratch):
    """The variables under which a process opens that release, with a driver that has no device."""
    cuda = wheels / "headers/nvidia/cu13"
    driver = scratch / "libcuda.so.1"
    if not driver.exists():
        names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (cuda / "include/cuda.h").read_text())))
        stub_library_error = 34
        source = "".join(f'extern "C" int {f}() {{ return {stub_library_error}; }}' for f in names)
        compile_cpp(source, driver, "-shared", "-fPIC")
    folders = wheels / (RELEASES | NEWEST)[release] / "lib", cuda / "lib", scratch
    if release in NEWEST:
        folders += (folders[0].parents[1] / "cu13/lib",)
    only_jit = {"CUDNN_LIB_CONFIG": "GRAPH_JIT_ONLY"} if release in RELEASES else {}
    return {"LD_LIBRARY_PATH": ":".join(map(str, folders)), **only_jit}


@contextlib.contextmanager
def support_check(wheels, scratch, releases=RELEASES):
    """Yields a function of a description and an SM version. It returns each release's engine, or
    raises UnsupportedError if one refuses.
    """
    from jax_cudnn_fmha import UnsupportedError, _native
    from jax_cudnn_fmha._backends.cudnn.library import summary

    with contextlib.ExitStack() as stack:
        servers = {
            release: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", __name__, _native.__file__, release],
                    cwd=ROOT,
                    env=os.environ | library_environment(wheels, release, scratch),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for release in releases
        }
        # Callers may trace in threads, and an answer must reach the one that asked.
        turn = threading.Lock()

        @functools.cache
        def check(description, sm):
            engines = {}
            for release, server in servers.items():
                with turn:
                    print(json.dumps([description, sm]), file=server.stdin, flush=True)
                    answer = json.loads(server.stdout.readline())
                if isinstance(answer, str):
                    raise UnsupportedError(f"cuDNN {release} refuses it: {summary(answer)}")
                engines[release] = answer
            return engines

        yield check


def _serve(extension, release):
    # Loading the extension alone spares importing JAX.
    spec = importlib.util.spec_from_file_location("_native", extension)
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    version = native.cudnn_version() // 100
    assert version > 927 if release in NEWEST else version == int(release.replace(".", ""))
    # Later releases read 9.27's form of a device's properties.
    device = json.loads((DATA / f"h100-cudnn-9.{min(version, 927) % 100}.json").read_text())
    for line in sys.stdin:
        description, sm = json.loads(line)
        try:
            answer = native.check_support(description, json.dumps(device | {"deviceVer": sm * 10}))
        except (RuntimeError, ValueError) as refusal:
            answer = str(refusal)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
