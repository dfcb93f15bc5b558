"""The NVIDIA GPU that kernels are chosen and compiled for."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jax_cudnn_fmha._core.errors import UnsupportedError

INSTALL = 'pip install --upgrade "jax[cuda13]" nvidia-cudnn-cu13 (on CUDA 12: cuda12 and cu12)'


class Gpu(NamedTuple):
    name: str
    sm: int  # compute capability: 90 is Hopper
    sms: int  # streaming multiprocessors
    cuda: int  # the major version that JAX was built for
    ordinal: int | None  # None for an absent GPU, for which nothing is compiled or planned
    # For tests and `--verify`: if set, Hopper runs the kernels and tiles of the GPU with this `sm`.
    imitates: int | None = None


_STAND_IN = contextvars.ContextVar[Gpu | None]("stand_in", default=None)


@contextlib.contextmanager
def standing_in(gpu: Gpu | None) -> Iterator[None]:
    """Has `find` give this GPU within the context. None changes nothing.

    The stand-in is in no key of JAX's caches, so lower new functions under it.
    """
    token = _STAND_IN.set(gpu or _STAND_IN.get())
    try:
        yield
    finally:
        _STAND_IN.reset(token)


def nvidia_gpus() -> Sequence[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def find(platform: str, needed_by: str) -> Gpu:
    """This process's first NVIDIA GPU, or UnsupportedError. It starts JAX's backend."""
    if platform != "cuda":
        raise UnsupportedError(f"{needed_by} needs an NVIDIA GPU, and this call runs on {platform}")
    if stand_in := _STAND_IN.get():
        return stand_in
    if not (devices := nvidia_gpus()):
        raise UnsupportedError(
            "JAX sees no NVIDIA GPU to plan the kernels for. Lower or export on a machine with one"
        )
    device = devices[0]
    return Gpu(
        device.device_kind,
        int(device.compute_capability.replace(".", "")),
        device.core_count,
        # The platform's version ends like "cuda 13000".
        int(device.client.platform_version.split()[-1]) // 1000,
        device.local_hardware_id,
        int(os.environ.get("_JAX_CUDNN_FMHA_IMITATE") or 0) or None,
    )
