"""Times functions against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

# Long enough that starting and ending a sample hardly shows, and short against the swings of a
# GPU's clock at its power limit.
_SAMPLE_SECONDS = 0.008


def _seconds_per_call(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def _calls_per_sample(seconds_per_call: float) -> int:
    return max(1, round(_SAMPLE_SECONDS / seconds_per_call))


def race(functions: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median milliseconds a call.

    A GPU slows as it heats, and each function inherits the state that the last one left. So the
    functions take turns, in a new order each round.
    """
    estimates = {}
    for name, function in functions.items():
        # The first calls also record CUDA graphs, one for each set of buffers. Counting that would
        # give a function fewer calls in a sample than its equals get.
        _seconds_per_call(function, 3)
        # So would the time to start and end a sample, if the estimate came from a few short calls.
        calls = _calls_per_sample(_seconds_per_call(function, 5))
        estimates[name] = statistics.median(_seconds_per_call(function, calls) for _ in range(3))
    samples: dict[str, list[float]] = {name: [] for name in functions}
    shuffler = random.Random(0)
    for index in range(rounds):
        for name in shuffler.sample(list(functions), len(functions)):
            # A very slow function sits out most rounds.
            if index % max(1, round(estimates[name] / _SAMPLE_SECONDS / 2)) == 0:
                calls = _calls_per_sample(estimates[name])
                samples[name].append(_seconds_per_call(functions[name], calls))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}
