class Refusal(RuntimeError):
    """cuDNN has no kernel for a well-formed description. A malformed one is a ValueError."""

def handlers() -> dict[str, object]:
    """The XLA FFI handlers by name, as `jax.ffi.register_ffi_target` takes them."""

def cudnn_version() -> int:
    """Opens cuDNN and returns its version, such as 91900. Raises RuntimeError if it fails."""

def cudnn_path() -> str: ...
def nvrtc_path() -> str:
    """Opens the NVRTC that cuDNN needs. Raises RuntimeError if it fails."""

def plan(description: str, device: int, /) -> tuple[int, int]:
    """Compiles and caches a plan. Returns its engine and its workspace in bytes."""

def check_support(description: str, device_json: str, /) -> int:
    """Returns the engine that cuDNN would choose on the given device, which may be absent."""

def plan_cache_info() -> tuple[int, int, int]:
    """Entries held, the most that are ever held, and plans built so far."""

def set_poison(enabled: bool, /) -> None:
    """For tests: fills outputs and workspace with NaN before each call."""
