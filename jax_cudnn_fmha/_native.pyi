from typing import Any

class Refusal(RuntimeError):
    """cuDNN has no kernel for a well-formed description. A malformed one is a ValueError."""

def state_type() -> Any:
    """The type of a call's state, as `jax.ffi.register_ffi_type` takes it."""

def handlers() -> dict[str, object]:
    """The XLA FFI handlers by name, as `jax.ffi.register_ffi_target` takes them."""

def cudnn_version() -> int:
    """Opens cuDNN and returns its version, such as 91900. Raises RuntimeError if it fails."""

def cudnn_path() -> str: ...
def cudnn_cuda() -> int:
    """The major version of the CUDA that cuDNN was built for."""

def nvrtc_path(cuda: int, /) -> str:
    """Opens the NVRTC of that major version. Raises RuntimeError if it fails."""

def nvrtc_version(cuda: int, /) -> tuple[int, int]: ...
def compile(
    cuda: int, source: str, headers: dict[str, str], options: list[str], /
) -> tuple[bytes, str]:
    """Returns the cubin and the log. Raises RuntimeError, with the log, if it does not compile."""

def check_launches(description: str, cubin: bytes, sm: int, /) -> list[list[int]]:
    """Reads a version 2 description as a GPU of that compute capability would, or raises
    ValueError. Returns, for each launch, where its arguments lie in the kernel's struct.
    """

def plan(description: str, device: int, /) -> tuple[int, int]:
    """Compiles and caches a plan. Returns its engine and its workspace in bytes."""

def check_support(description: str, device_json: str, /) -> int:
    """Returns the engine that cuDNN would choose on the given device, which may be absent."""

def plan_cache_info() -> tuple[int, int, int]:
    """Entries held, the most that are ever held, and plans built so far."""

def set_poison(enabled: bool, /) -> None:
    """For tests: fills outputs and workspace with NaN before each call."""
