"""Runs the workloads beside whichever peers are installed.

Exits with 1 if a result differs from ours or a floor is missed.
"""

import argparse
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.contenders import CONTENDERS, OURS, YARDSTICKS
from benchmarks.profile import kernel_milliseconds
from benchmarks.timing import race
from benchmarks.workloads import BEST_PEER, COPY, WORKLOADS, Workload, flops, inputs

# Two right bfloat16 results differ by about a quarter of this.
TOLERANCE = 0.02
# The five roundings of an 8-bit forward pass add up to 0.06.
FP8_TOLERANCE = 0.075


@dataclasses.dataclass
class Result:
    refusal: str | None = None
    milliseconds: float = 0.0
    temporary_bytes: int = 0
    difference: float = 0.0
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)


def _prepare(
    name: str, workload: Workload, primals: list[Array], d_out: Array, pool: ThreadPoolExecutor
) -> tuple[Future[Any], tuple[Any, ...]]:
    attention, arrays = (CONTENDERS | YARDSTICKS)[name](workload)

    def step(primals: list[Array], d_out: Array, arrays: dict[str, Array]) -> list[Array]:
        if workload.inference:
            return [attention(*primals, **arrays)]
        out, pull_back = jax.vjp(functools.partial(attention, **arrays), *primals)
        return [out, *pull_back(d_out)]

    arguments = primals, d_out, arrays
    return pool.submit(jax.jit(step).lower(*arguments).compile), arguments


@jax.jit
def _difference(results: list[Array], references: list[Array]) -> Array:
    def relative(a: Array, b: Array) -> Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(((a - b) ** 2).sum() / (b**2).sum())

    return jnp.stack(jax.tree.map(relative, results, references)).max()


def _refusal(error: Exception) -> Result:
    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    return Result(f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:90]}")


def measure(
    workload: Workload, names: Iterable[str], rounds: int, profile: bool = False
) -> dict[str, Result]:
    primals, d_out = inputs(workload)
    results, prepared = dict.fromkeys(names, Result()), {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in results:
            try:
                prepared[name] = _prepare(name, workload, primals, d_out, pool)
            except Exception as error:  # Each library refuses in its own way.
                results[name] = _refusal(error)

    functions: dict[str, Callable[[], Any]] = {}
    reference = None
    for name, (compiling, arguments) in prepared.items():
        try:
            function = functools.partial(compiling.result(), *arguments)
            values = jax.block_until_ready(function())
        except Exception as error:
            results[name] = _refusal(error)
            continue
        functions[name], reference = function, reference or values
        results[name] = Result(
            temporary_bytes=compiling.result().memory_analysis().temp_size_in_bytes,
            difference=0.0 if name == COPY else float(_difference(values, reference)),
        )
    for name, milliseconds in race(functions, rounds).items():
        results[name].milliseconds = milliseconds
        results[name].kernels = kernel_milliseconds(functions[name]) if profile else {}
    return results


def report(workload: Workload, results: dict[str, Result], with_floors: bool) -> bool:
    """Prints one workload's table, and returns whether all is well."""
    w, passed = workload, True
    times = {name: r.milliseconds for name, r in results.items() if r.refusal is None}
    work = flops(workload)
    print(f"\n{w.name}: B={w.batch} T={w.queries} N/K={w.heads}/{w.kv_heads} D={w.head_size}")
    print(f"  {'':<15}{'ms':>9}{'TFLOP/s':>9}{'temp MB':>9}{'x ours':>8}{'differs':>9}")
    for name, r in results.items():
        if r.refusal:
            print(f"  {name:<15}{'-':>9}  {r.refusal}")
            continue
        ratio = f"{r.milliseconds / times[OURS]:.3f}" if OURS in times else "-"
        agrees = r.difference < (FP8_TOLERANCE if w.fp8 else TOLERANCE)
        passed &= agrees
        print(
            f"  {name:<15}{r.milliseconds:>9.3f}{work / r.milliseconds / 1e9:>9.0f}"
            f"{r.temporary_bytes / 1e6:>9.0f}{ratio:>8}{r.difference:>9.1e}"
            f"{'' if agrees else '  DISAGREES'}"
        )
        if r.kernels:
            print("    " + ", ".join(f"{name} {ms:.3f}" for name, ms in r.kernels.items()))
    if peers := [time for name, time in times.items() if name != OURS and name not in YARDSTICKS]:
        times[BEST_PEER] = min(peers)
    for peer, floor in w.floors.items() if with_floors else ():
        if peer not in times:
            verdict = "not measured, the peer did not run"
        else:
            speed_up = times[peer] / times[OURS] if OURS in times else 0.0
            passed &= speed_up >= floor
            verdict = f"{speed_up:.3f}x, {'reached' if speed_up >= floor else 'MISSED'}"
        print(f"  floor {floor}x {peer}: {verdict}", flush=True)
    return passed


def main() -> int:
    workloads = {workload.name: workload for workload in WORKLOADS}
    peers = [name for name in CONTENDERS if name != OURS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--profile", action="store_true", help="also list the time of each kernel")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()

    on_gpu = jax.default_backend() != "cpu"
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    if not on_gpu:
        print("There is no GPU: the workloads are shrunk, and the floors do not apply.")
    passed, record = True, {}
    for name in arguments.workloads:
        workload = workloads[name] if on_gpu else workloads[name].shrunk(64)
        yardsticks = [name for name in workload.floors if name in YARDSTICKS]
        results = measure(
            workload, [OURS, *yardsticks, *arguments.peers], arguments.rounds, arguments.profile
        )
        passed &= report(workload, results, with_floors=on_gpu)
        record[name] = {name: dataclasses.asdict(result) for name, result in results.items()}
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=1))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
