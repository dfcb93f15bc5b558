"""Compiles the emulator's runtime and the kernels for the host, and keeps them in build/."""

import functools
import hashlib
import os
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


def _built(source, flags, folders, suffix=".so"):
    """The path of a shared library, which is built unless the cache has it.

    Without a source, it is a precompiled header of what the flags include.
    """
    inputs = source, _ALWAYS, flags, [*map(_contents, folders)], _compiler_version()
    path = CACHE / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Other workers see the whole file or none.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft, includes = Path(scratch, path.name), (f"-I{x}" for x in folders)
            given = ("-xc++", "-") if source else ("-xc++-header", os.devnull)
            command = CXX, *_ALWAYS, *flags, *includes, *given, "-o", draft
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{CXX} cannot build for the emulator:\n{done.stderr}")
            draft.replace(path)
    return path


def runtime():
    sources = (x.read_text() for x in sorted(FOLDER.glob("runtime/*.cc")))
    # The headers of the FFI come with jaxlib, so its version belongs in the cache's key.
    source = "\n".join([f"// jaxlib {jaxlib.__version__}", *sources])
    # With -O2, the matrix products take over twice as long.
    flags = "-O3", "-fno-semantic-interposition", "-isystem", jax.ffi.include_dir()
    return _built(source, flags, [FOLDER])


@functools.cache
def _standard_headers():
    """Flags that include them precompiled. Parsing them takes a fifth of a kernel's build."""
    flags = *_KERNEL_FLAGS, "-c", "-include", "math.h", "-include", "string.h"
    header = _built("", flags, [], ".h.gch").with_suffix("")
    # A compiler that cannot use the precompiled file reads this empty one, and `cuda.h` has them.
    header.touch()
    return "-include", str(header)


def kernels(program, names):
    """A library with these kernels of an `nvrtc.Program`."""
    exports = (f"EXPORT_KERNEL({name});" for name in sorted(set(names)))
    source = "\n".join(['#include "cuda.h"', program.source, *exports])
    return _built(source, (*_KERNEL_FLAGS, *_standard_headers()), [FOLDER, program.folder])
