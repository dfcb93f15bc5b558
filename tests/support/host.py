"""Builds device code with the host's compiler, which traps on undefined behaviour."""

import ctypes
import subprocess

from jax_cudnn_fmha._backends.flash.codegen.source import KERNELS
from tests.support.processes import ROOT


class Term(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("batch", ctypes.c_int), ("head", ctypes.c_int)]


def build(folder, lines):
    (folder / "code.cc").write_text("\n".join([f'#include "{ROOT}/tests/support/host.h"', *lines]))
    checks = "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"
    command = "c++", "-std=c++17", "-shared", "-fPIC", *checks, f"-I{KERNELS}", "code.cc"
    subprocess.run([*command, "-o", "code.so"], cwd=folder, check=True)
    return ctypes.CDLL(folder / "code.so")


def terms(arguments, buffers):
    """An array of Term, from a launch's arguments and NumPy arrays for its buffers."""

    def term(data, batch_stride, head_stride):
        address = data and buffers[data.buffer].ctypes.data + data.offset
        return Term(address, batch_stride, head_stride)

    given = [term(**members) for members in arguments]
    return (Term * len(given))(*given)
