"""Splits a function's time on the GPU by kernel."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

_CALLS = 5
# What the names of generated and templated kernels have in common.
_NOISE = r"void |cudnn(_generated_fort_native_|::fusion::)|cutlass::\w+<|flash::(enable\w+<)?"


class Kernel(NamedTuple):
    """What one call spends on a kernel."""

    launches: float
    milliseconds: float


def _launches(function: Callable[[], Any]) -> dict[str, list[float]]:
    """The milliseconds of each launch in a few calls. Empty without a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([function() for _ in range(_CALLS)])
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times = defaultdict(list)
    streams = (x for plane in profile.planes if "GPU" in plane.name for x in plane.lines)
    for event in (
        event for stream in streams if "Stream" in stream.name for event in stream.events
    ):
        name = re.split(r"[<(]|_wgmma|_wmma", re.sub(_NOISE, "", event.name))[0]
        times[name].append(event.duration_ns / 1e6)
    return times


def kernels(function: Callable[[], Any]) -> dict[str, Kernel]:
    """By name, longest first."""
    found = {
        name: Kernel(len(times) / _CALLS, sum(times) / _CALLS)
        for name, times in _launches(function).items()
    }
    return dict(sorted(found.items(), key=lambda x: -x[1].milliseconds))


def kernel_milliseconds(function: Callable[[], Any]) -> dict[str, float]:
    return {name: kernel.milliseconds for name, kernel in kernels(function).items()}
