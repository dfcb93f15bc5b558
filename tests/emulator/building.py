"""Compiles the emulator's runtime and the kernels for the host, and keeps them in build/."""

import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from tests.support.processes import CXX, ROOT

FOLDER = Path(__file__).parent
CACHE = ROOT / "build/emulator"
_ALWAYS = "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-pipe"
_KERNEL_FLAGS = (
    # Compiling a kernel takes longer than running it on a test's arrays.
    "-Og",
    "-fwrapv",
    "-fno-exceptions",
    "-fvisibility=hidden",
    # Without the start files, a library's only mutable statics are its __shared__ arrays.
    "-nostartfiles",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
    # NVRTC accepts narrowing in braces, and its warnings are checked where it compiles.
    "-Wno-narrowing",
    "-w",
)


@functools.cache
def _compiler_version():
    return subprocess.run([CXX, "--version"], capture_output=True, text=True, check=True).stdout


@functools.cache
def _contents(folder):
    paths = sorted(x for x in folder.rglob("*") if x.suffix in (".h", ".cuh"))
    return [(str(x.relative_to(folder)), x.read_text()) for x in paths]


def _library(source, flags, folders):
    """The path of a shared library, which is built unless the cache has it."""
    inputs = source, _ALWAYS, flags, [*map(_contents, folders)], _compiler_version()
    path = CACHE / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Other workers see the whole file or none.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft, includes = Path(scratch, path.name), (f"-I{x}" for x in folders)
            command = CXX, *_ALWAYS, *flags, *includes, "-xc++", "-", "-o", draft
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{CXX} cannot build for the emulator:\n{done.stderr}")
            draft.replace(path)
    return path


def runtime():
    sources = (x.read_text() for x in sorted(FOLDER.glob("runtime/*.cc")))
    # The headers of the FFI come with jaxlib, so its version belongs in the cache's key.
    source = "\n".join([f"// jaxlib {jaxlib.__version__}", *sources])
    flags = "-O2", "-fno-semantic-interposition", "-isystem", jax.ffi.include_dir()
    return _library(source, flags, [FOLDER])


def kernels(program, names):
    """A library with these kernels of an `nvrtc.Program`."""
    exports = (f"EXPORT_KERNEL({name});" for name in sorted(set(names)))
    source = "\n".join(['#include "cuda.h"', program.source, *exports])
    return _library(source, _KERNEL_FLAGS, [FOLDER, program.folder])
