"""Loads the compiled extension, registers its handlers, and calls them."""

from collections.abc import Sequence

import jax
from jax import Array

from jax_cudnn_fmha._core.errors import UnsupportedError

# Stored programs hold these names, so none may change or go. Nothing calls "with_bounds" but the
# programs that release 0.1.0 exported.
CALL_TARGETS = {name: f"jax_cudnn_fmha_{name}" for name in ("forward", "backward", "with_bounds")}
# For `jax.export.export(f, disabled_checks=EXPORT_CHECKS)`, which refuses unknown custom calls.
EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, CALL_TARGETS.values()))

REBUILD = "reinstall jax_cudnn_fmha on Linux with a C++ compiler"

try:
    import jax_cudnn_fmha._native as native
except ImportError as error:
    IMPORT_FAILURE: str | None = str(error)
else:
    IMPORT_FAILURE = None
    # Register at import, so that a deserialised program finds the handlers. It starts no backend.
    jax.ffi.register_ffi_type("jax_cudnn_fmha_call", native.state_type(), platform="CUDA")
    for name, handler in native.handlers().items():
        jax.ffi.register_ffi_target(CALL_TARGETS[name], handler, platform="CUDA")


def require() -> None:
    if IMPORT_FAILURE is not None:
        raise UnsupportedError(
            f"the compiled extension cannot be imported ({IMPORT_FAILURE}). To mend it, {REBUILD}"
        )


def call(
    handler: str,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    workspaces: Sequence[jax.ShapeDtypeStruct],
    **attributes: str | bytes,
) -> Sequence[Array]:
    """Makes one custom call, and returns its outputs without the workspaces."""
    results = jax.ffi.ffi_call(CALL_TARGETS[handler], [*outputs, *workspaces])(
        *inputs, **attributes
    )
    # Without the barrier, under `lax.scan` XLA would run the call once for the next layer and again
    # for the residuals.
    return jax.lax.optimization_barrier(results[: len(outputs)])
