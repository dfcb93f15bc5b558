"""Checks the copy of the package that is installed in this Python's environment."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import _native

DISTRIBUTION = importlib.metadata.distribution("jax_cudnn_fmha")


def check_files() -> None:
    for module in fmha, _native:
        assert Path(module.__file__).is_relative_to(sys.prefix), module.__file__
    metadata = f"jax_cudnn_fmha-{fmha.__version__}.dist-info"
    files = {str(file) for file in DISTRIBUTION.files}
    folders = {file.split("/")[0] for file in files}
    assert folders == {"jax_cudnn_fmha", metadata}, folders
    assert {"jax_cudnn_fmha/py.typed", "jax_cudnn_fmha/_native.pyi"} <= files
    kernels = "jax_cudnn_fmha/_backends/flash/kernels"
    assert {f"{kernels}/sm90/forward.cuh", f"{kernels}/ptx/wgmma.cuh"} <= files
    tag = "cp312-abi3" if sys.version_info >= (3, 12) else "cp311-cp311"
    assert f"Tag: {tag}-" in (DISTRIBUTION.read_text("WHEEL") or "")
    assert DISTRIBUTION.metadata["License-Expression"] == "Apache-2.0"
    assert "Apache License" in (DISTRIBUTION.read_text("licenses/LICENSE") or "")


def check_links() -> None:
    """A linked CUDA library would stop the import wherever that release is absent."""
    command = ["readelf", "--dynamic", _native.__file__]
    section = subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"})
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", section)
    assert "libc.so.6" in needed, section
    assert not [name for name in needed if name.startswith(("libcu", "libnv"))], needed
    print("links:         ", *needed)


def check_training() -> None:
    """Trains an attention layer to imitate another."""
    keys = jax.random.split(jax.random.key(0), 3)
    tokens = jax.random.normal(keys[0], (2, 64, 16))
    student, teacher = (jax.random.normal(key, (3, 16, 2, 32)) / 4 for key in keys[1:])

    def layer(weights: jax.Array) -> jax.Array:
        projections = jnp.einsum("btc,pcnd->pbtnd", tokens, weights).astype(jnp.bfloat16)
        return fmha.dot_product_attention(*projections, is_causal=True).astype(jnp.float32)

    @jax.jit
    def step(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, slope = jax.value_and_grad(lambda w: jnp.mean((layer(w) - target) ** 2))(weights)
        return weights - 30 * slope, loss

    target, losses = jax.jit(layer)(teacher), []
    for _ in range(30):
        student, loss = step(student)
        losses.append(float(loss))
    assert np.isfinite(losses).all() and losses[-1] < losses[0] / 2, losses
    print(f"training:       loss {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} jitted steps")


if __name__ == "__main__":
    check_files()
    check_links()
    check_training()
