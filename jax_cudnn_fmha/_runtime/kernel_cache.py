"""Compiled kernels on disk. A damaged, full or read-only cache only costs a compile."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("JAX_CUDNN_FMHA_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax_cudnn_fmha"


def _seal(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest()


def read(key: str) -> bytes | None:
    # `Path.home` raises RuntimeError for an account without a home folder.
    with contextlib.suppress(OSError, RuntimeError):
        stored = (folder() / key).read_bytes()
        seal, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return cubin if seal == _seal(key, cubin) else None
    return None


def write(key: str, cubin: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder().mkdir(parents=True, exist_ok=True)
        # Write and then rename, so that other processes see the whole file or none.
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(_seal(key, cubin) + cubin)
            draft.replace(folder() / key)
