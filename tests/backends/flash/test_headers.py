"""The kernels' headers name one another rightly, and none relies on the order of includes."""

import itertools
import re

import jax.numpy as jnp
import pytest

from jax_cudnn_fmha._backends.flash.codegen.source import KERNELS
from jax_cudnn_fmha._runtime import nvrtc
from tests.backends.flash.test_compiling import (
    BIAS,
    by_query_plans_of,
    cache_plans_of,
    plans_of,
    small_plans_of,
    sparse_plans_of,
)

HEADERS = {x.relative_to(KERNELS).as_posix(): x.read_text() for x in KERNELS.rglob("*.cuh")}


def includes(text):
    return re.findall(r'^#include "(.*)"', text, re.MULTILINE)


def reached_from(text):
    found, pending = set(), includes(text)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += includes(HEADERS[name])
    return found


def test_no_path_is_the_ending_of_another():
    assert not [(x, y) for x, y in itertools.permutations(HEADERS, 2) if x.endswith(y)]


def test_every_include_names_a_header():
    assert {name for text in HEADERS.values() for name in includes(text)} - {*HEADERS} == set()


@pytest.mark.slow
@pytest.mark.small
def test_each_header_compiles_first_after_a_generated_prefix(compiler):
    # The prefix includes ptx/ itself, and chooses among its files by family.
    left = {name for name in HEADERS if not name.startswith("ptx/")}
    problems = {"d": 64, "has_tangent": True}, {"dtype": jnp.float32, "mask": (4096,), "bias": BIAS}
    for gpu in compiler, compiler._replace(sm=80):
        plans = [plan for x in problems for plan in plans_of(gpu, **x)] + cache_plans_of(gpu)
        plans += cache_plans_of(gpu, page_size=None, mask=(4096,))[1:] + small_plans_of(gpu)
        plans += plans_of(gpu, d=320) + by_query_plans_of(gpu) if gpu.sm == 90 else []
        plans += sparse_plans_of(gpu)
        for program in (plan.program for plan in plans):
            prefix = program.source.rpartition("\n")[0]
            unfit = "sm80/" if gpu.sm == 90 else "sm90/", *["sparse/"] * ("GATHERS" not in prefix)
            unfit += ("by_query/loader", "by_query/schedule") * ("BY_QUERY" not in prefix)
            names = {x for x in reached_from(program.source) & left if not x.startswith(unfit)}
            names -= set() if "FMHA_WIDE" in prefix else {"sm90/wide_attention.cuh"}
            for name in sorted(names):
                nvrtc.compile_with_log(program._replace(source=f'{prefix}\n#include "{name}"'), gpu)
            left -= names
    assert not left
