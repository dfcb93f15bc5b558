"""Builds device code with the host's compiler, which traps on undefined behaviour."""

import ctypes

from jax_cudnn_fmha._backends.flash.codegen.source import KERNELS
from tests.emulator.building import FOLDER as EMULATOR
from tests.support.processes import ROOT, compile_cpp


class Term(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("batch", ctypes.c_int), ("head", ctypes.c_int)]


def build(folder, lines):
    source = "\n".join([f'#include "{ROOT}/tests/support/host.h"', *lines])
    checks = "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"
    includes = f"-I{EMULATOR}", f"-I{KERNELS}"
    compile_cpp(source, folder / "code.so", "-shared", "-fPIC", *checks, *includes)
    return ctypes.CDLL(folder / "code.so")


def terms(arguments, buffers):
    """An array of Term, from a launch's arguments and NumPy arrays for its buffers."""

    def term(data, batch_stride, head_stride):
        address = data and buffers[data.buffer].ctypes.data + data.offset
        return Term(address, batch_stride, head_stride)

    given = [term(**members) for members in arguments]
    return (Term * len(given))(*given)
