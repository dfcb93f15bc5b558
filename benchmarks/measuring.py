"""Compiles every contender for every workload, and then runs them one workload at a time."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks import contenders
from benchmarks.profile import kernel_milliseconds
from benchmarks.results import Result
from benchmarks.timing import race
from benchmarks.workloads import (
    COPY,
    OURS,
    OURS_ON_CUDNN,
    PLAIN,
    Workload,
    computes_the_same,
    draw_inputs,
    in_a_row,
    inputs,
    scan_layers,
)
from jax_cudnn_fmha._runtime import gpus


class Program(NamedTuple):
    """A compiled step, its run-time arrays, and what is known of it before it runs."""

    step: Any
    arrays: dict[str, Array]
    result: Result


# A contender has a program, or the result that says why not.
Programs = dict[str, Program | Result]


@jax.jit
def _difference(results: list[Array], references: list[Array]) -> Array:
    def relative(a: Array, b: Array) -> Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        # Latents leave the values unused, so their gradient is 0.
        return jnp.where((a == b).all(), 0, jnp.sqrt(((a - b) ** 2).sum() / (b**2).sum()))

    # Ours may give the largest logits too.
    return jnp.stack([*map(relative, results, references)]).max()


def _refusal(error: Exception) -> Result:
    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    return Result(
        refusal=f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:120]}",
        # How the libraries decline a call. One written for another JAX fails in other ways.
        lacks_option=isinstance(cause, NotImplementedError | ValueError),
    )


def _chain(function: Any, primals: list[Array], workload: Workload, is_copy: bool) -> list[Array]:
    """Each call takes the one before as its query, or copies it. Gives the first and last."""
    primals, results = [*primals], []
    for _ in range(workload.chained):
        results.append(function(*primals))
        last = jax.lax.optimization_barrier(results[-1]) if is_copy else results[-1]
        # Latent values are narrower than the query.
        primals[is_copy] = (
            primals[0].at[..., : last.shape[-1]].set(last) if workload.latent else last
        )
    return [results[0], *results[1:][-1:]]


def _stand_in(name: str, workload: Workload) -> gpus.Gpu | None:
    if not (workload.portable and name == OURS and gpus.nvidia_gpus()):
        return None
    return gpus.find("cuda", "this row")._replace(imitates=80)


def _lower(name: str, workload: Workload) -> Program:
    attention, arrays = (contenders.CONTENDERS | contenders.YARDSTICKS)[name](workload)
    function = functools.partial(scan_layers, attention) if workload.layers else attention
    if workload.checkpointed:
        function = functools.partial(in_a_row, attention, workload.checkpointed, name != PLAIN)
    has_logits = workload.flag == "return_max_logits" and name in (OURS, OURS_ON_CUDNN)

    def step(primals: list[Array], d_out: Array, arrays: dict[str, Array]) -> list[Array]:
        if workload.inference:
            return _chain(functools.partial(function, **arrays), primals, workload, name == COPY)
        if workload.forward_mode:
            return [*jax.jvp(functools.partial(function, **arrays), primals[:3], primals[3:])]
        call: Any = functools.partial(function, **arrays)
        out, pull_back, *logits = jax.vjp(call, *primals, has_aux=has_logits)
        return [out, *pull_back(d_out), *logits]

    with gpus.standing_in(_stand_in(name, workload)):
        lowered = jax.jit(step).lower(*draw_inputs.eval_shape(workload, 0), arrays)
        return Program(lowered, arrays, contenders.what_runs(name, workload))


def _compile(program: Program) -> Program:
    return program._replace(step=program.step.compile())


def _start(name: str, workload: Workload, pool: ThreadPoolExecutor) -> Future[Program] | Result:
    # Lowering ours builds kernels without the GIL. Lowering a peer holds it.
    if name in contenders.OWN:
        return pool.submit(lambda: _compile(_lower(name, workload)))
    try:
        return pool.submit(_compile, _lower(name, workload))
    except Exception as error:  # Each library refuses in its own way.
        return _refusal(error)


def _finish(started: Future[Program] | Result) -> Program | Result:
    try:
        return started.result() if isinstance(started, Future) else started
    except Exception as error:
        return _refusal(error)


def _compile_helpers(workload: Workload) -> None:
    """Fills JAX's cache, so that no workload starts by compiling these."""
    primals, d_out = draw_inputs.eval_shape(workload, 0)
    has_one_more = workload.chained > 1 or workload.forward_mode
    values = [d_out, *([d_out] if has_one_more else [] if workload.inference else primals)]
    draw_inputs.lower(workload, 0).compile()
    _difference.lower(values, values).compile()


def prepare(entries: Mapping[Workload, Sequence[str]]) -> dict[Workload, Programs]:
    """Returns once all is compiled, because a busy host would show in the times."""
    pairs = [(name, workload) for workload, names in entries.items() for name in names]
    with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as pool:
        warnings.simplefilter("error", fmha.FallbackWarning)
        started = {pair: _start(*pair, pool) for pair in pairs}
        list(pool.map(_compile_helpers, entries))
    return {w: {name: _finish(started[name, w]) for name in entries[w]} for w in entries}


def measure(
    workload: Workload, programs: Programs, rounds: int, profile: bool = False
) -> dict[str, Result]:
    """The first contender that runs gives the values with which the others are compared."""
    primals, d_out = inputs(workload)
    results: dict[str, Result] = {}
    functions: dict[str, Callable[[], Any]] = {}
    reference = None
    for name, program in programs.items():
        if isinstance(program, Result):
            results[name] = program
            continue
        function = functools.partial(program.step, primals, d_out, program.arrays)
        try:
            values = jax.block_until_ready(function())
        except Exception as error:
            # It took the call, so whatever went wrong is no missing option.
            results[name] = dataclasses.replace(_refusal(error), lacks_option=False)
            continue
        functions[name], reference = function, reference or values
        results[name] = dataclasses.replace(
            program.result,
            temporary_bytes=program.step.memory_analysis().temp_size_in_bytes,
            difference=float(_difference(values, reference))
            if computes_the_same(name, workload)
            else None,
        )
    for name, milliseconds in race(functions, rounds).items():
        kernels = kernel_milliseconds(functions[name]) if profile else {}
        results[name] = dataclasses.replace(
            results[name],
            milliseconds=milliseconds / workload.chained,
            kernels={kernel: x / workload.chained for kernel, x in kernels.items()},
        )
    return results
