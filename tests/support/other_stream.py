"""A kernel on another stream, to see whether some work waits for it or is changed by it."""

import ctypes
from pathlib import Path

from jax_cudnn_fmha._runtime import gpus, nvrtc

NON_BLOCKING, MAPPED = 1, 2


class OtherStream:
    def __init__(self):
        gpu, self.driver = gpus.find("cuda", "this test"), ctypes.CDLL("libcuda.so.1")
        cubin = nvrtc.cubin(nvrtc.Program('#include "spin.cuh"', Path(__file__).parent), gpu)
        self.call("cuCtxSetCurrent", self.create("cuDevicePrimaryCtxRetain", gpu.ordinal))
        module = self.create("cuModuleLoadData", cubin)
        self.kernel = self.create("cuModuleGetFunction", module, b"spin")
        self.stream = self.create("cuStreamCreate", NON_BLOCKING)
        self.flag = self.create("cuMemHostAlloc", ctypes.c_size_t(4), MAPPED)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def create(self, name, *arguments):
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle

    def _spin(self, blocks, threads, seconds):
        """Returns the flag that stops the kernel early."""
        stop, limit = ctypes.c_int.from_address(self.flag.value), ctypes.c_int64(int(seconds * 1e9))
        stop.value = 0
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, (self.flag, limit)))
        sizes = blocks, 1, 1, threads, 1, 1
        self.call("cuLaunchKernel", self.kernel, *sizes, 0, self.stream, arguments, None)
        return stop

    def occupy(self, blocks, seconds):
        """None of our blocks fits on an SM beside one of these."""
        self._spin(blocks, 1024, seconds)
        self.call("cuStreamSynchronize", self.stream)

    def holds_up(self, work, patience=20):
        """The other kernel ends once the work has, or else after that many seconds."""
        stop = self._spin(1, 1, patience)
        work()
        has_ended = self.driver.cuStreamQuery(self.stream) == 0
        stop.value = 1
        self.call("cuStreamSynchronize", self.stream)
        return has_ended
