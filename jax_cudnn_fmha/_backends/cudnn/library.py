"""The bridge to the extension: finding a usable cuDNN, planning, and the custom calls."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.errors import UnsupportedError

# Exported programs hold these names. Only those of release 0.1.0 call the last.
CALL_TARGETS = {name: f"jax_cudnn_fmha_{name}" for name in ("forward", "backward", "with_bounds")}

OLDEST_CUDNN = 91900
OLDEST_SM = 80
INSTALL = 'pip install --upgrade "jax[cuda13]" nvidia-cudnn-cu13 (on CUDA 12: cuda12 and cu12)'
REBUILD = "reinstall jax_cudnn_fmha on Linux with a C++ compiler"

try:
    import jax_cudnn_fmha._native as native
except ImportError as error:
    IMPORT_FAILURE: str | None = str(error)
else:
    IMPORT_FAILURE = None
    # At import, so that a deserialised program finds the handlers. This starts no backend.
    jax.ffi.register_ffi_type("jax_cudnn_fmha_call", native.state_type(), platform="CUDA")
    for name, handler in native.handlers().items():
        jax.ffi.register_ffi_target(CALL_TARGETS[name], handler, platform="CUDA")


class Target(NamedTuple):
    """What the route needs to know about the machine."""

    sm: int  # compute capability: 90 is Hopper
    version: int  # of cuDNN: 91900 is 9.19.0
    processors: int = 132  # streaming multiprocessors

    def __str__(self) -> str:
        return f"cuDNN {version_text(self.version)} on SM{self.sm}"


class Plan(NamedTuple):
    engine: int
    workspace_bytes: int


class Cudnn(NamedTuple):
    """A cuDNN that works. `plan` raises UnsupportedError if it refuses a description."""

    target: Target
    plan: Callable[[str], Plan]
    run: Callable[[str, str, Sequence[Array], Sequence[jax.ShapeDtypeStruct]], Sequence[Array]]


def version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def nvidia_gpus() -> Sequence[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def find(platform: str) -> Cudnn:
    """Returns the cuDNN for a platform, or raises UnsupportedError with cause and remedy."""
    if platform != "cuda":
        raise UnsupportedError(f"cuDNN needs an NVIDIA GPU, and this call runs on {platform}")
    # This starts JAX's backend first, so that the cuDNN opened below is the one JAX has loaded.
    gpus = nvidia_gpus()
    if not gpus:
        raise UnsupportedError(
            "JAX sees no NVIDIA GPU to plan the kernels for. Lower or export on a machine with one"
        )
    sm = int(gpus[0].compute_capability.replace(".", ""))
    if sm < OLDEST_SM:
        raise UnsupportedError(
            f"the {gpus[0].device_kind} (SM{sm}) has no fused attention. Use an Ampere or later GPU"
        )
    plan = functools.partial(_plan, device=gpus[0].local_hardware_id)
    target = Target(sm, _open_libraries(), gpus[0].core_count)
    return Cudnn(target, plan, functools.partial(_run, plan))


def _open_libraries() -> int:
    if IMPORT_FAILURE is not None:
        raise UnsupportedError(
            f"the compiled extension cannot be imported ({IMPORT_FAILURE}). To mend it, {REBUILD}"
        )
    try:
        version = native.cudnn_version()
    except RuntimeError as error:
        raise UnsupportedError(f"cuDNN 9 cannot be loaded ({error}). Run: {INSTALL}") from None
    if version < OLDEST_CUDNN:
        raise UnsupportedError(
            f"cuDNN {version_text(version)} at {native.cudnn_path()} is older than "
            f"{version_text(OLDEST_CUDNN)}. Run: {INSTALL}"
        )
    try:
        native.nvrtc_path(native.cudnn_cuda())
    except RuntimeError as error:
        raise UnsupportedError(
            f"NVRTC, which compiles cuDNN's kernels, cannot be loaded ({error}). Run: {INSTALL}"
        ) from None
    return version


def summary(refusal: str) -> str:
    """When no engine fits, cuDNN lists pages of reasons, none of them specific."""
    if refusal.startswith("No valid engine configs"):
        return "no engine supports this combination of options"
    return refusal.strip().split("\n")[0].rstrip(".")


def _plan(description: str, device: int) -> Plan:
    try:
        return Plan(*native.plan(description, device))
    except native.Refusal as refusal:
        raise UnsupportedError(f"cuDNN refuses it: {summary(str(refusal))}") from refusal
    except RuntimeError as error:
        raise UnsupportedError(f"cuDNN does not start ({error}). Run: {INSTALL}") from error


def _run(
    plan: Callable[[str], Plan],
    handler: str,
    description: str,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[Array]:
    # With room to spare, a stored program also runs on a cuDNN that needs slightly more.
    spare = 2**16
    workspace = jax.ShapeDtypeStruct((plan(description).workspace_bytes + spare,), jnp.uint8)
    call = jax.ffi.ffi_call(CALL_TARGETS[handler], [*outputs, workspace])
    # Under `lax.scan`, XLA would run the call once for the next layer and again for the residuals.
    return jax.lax.optimization_barrier(call(*inputs, description=description)[:-1])
