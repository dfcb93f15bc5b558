"""Times functions against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

# Long enough that starting and ending a sample does not show.
_SAMPLE_SECONDS = 0.03


def _seconds_per_call(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def race(functions: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median milliseconds a call.

    A GPU slows as it heats, and each function inherits the state that the last one left. So every
    round runs them all, in a new order.
    """
    calls = {}
    for name, function in functions.items():
        jax.block_until_ready(function())
        calls[name] = max(1, round(_SAMPLE_SECONDS / _seconds_per_call(function, 2)))
    samples: dict[str, list[float]] = {name: [] for name in functions}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(functions), len(functions)):
            samples[name].append(_seconds_per_call(functions[name], calls[name]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}
