"""Runs code in a fresh process, where nothing is patched."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CXX = os.environ.get("CXX", "c++")
# For programs that spend most of their time compiling.
QUICK_ON_CPU = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": 1}


def python(*arguments, succeeds=True, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in environment.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result


def compile_cpp(source, output, *flags):
    command = [CXX, "-std=c++17", *flags, "-xc++", "-", "-o", output]
    subprocess.run(command, input=source, text=True, check=True)
