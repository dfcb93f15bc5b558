"""Splits a function's time on the GPU by kernel."""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_CALLS = 5
# What the names of generated and templated kernels have in common.
_NOISE = r"void |cudnn(_generated_fort_native_|::fusion::)|cutlass::\w+<|flash::(enable\w+<)?"


def kernel_milliseconds(function: Callable[[], Any]) -> dict[str, float]:
    """For one call, longest first. Empty without a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([function() for _ in range(_CALLS)])
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: dict[str, float] = defaultdict(float)
    streams = (x for plane in profile.planes if "GPU" in plane.name for x in plane.lines)
    for event in (
        event for stream in streams if "Stream" in stream.name for event in stream.events
    ):
        name = re.split(r"[<(]|_wgmma|_wmma", re.sub(_NOISE, "", event.name))[0]
        times[name] += event.duration_ns / 1e6 / _CALLS
    return dict(Counter(times).most_common())
