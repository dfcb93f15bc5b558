"""What ptxas makes of each variant, and whether the launches fit its kernels. Needs no GPU."""

import jax.numpy as jnp
import pytest

from jax_cudnn_fmha._backends.flash import backward, forward
from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, blank_outputs
from jax_cudnn_fmha._runtime import extension, launches, nvrtc
from tests.support.compile_logs import complaints
from tests.support.jaxprs import shapes


def plan_of(gpu, pass_name, dtype=jnp.bfloat16, soft_cap=None):
    config, operands = (
        Config(0.1, soft_cap=soft_cap),
        Operands(*shapes(t=600, n=32, d=128, dtype=dtype)),
    )
    if pass_name == "forward":
        return forward.plan(gpu, config, operands)
    outputs = blank_outputs(operands)
    return backward.plan(gpu, config, operands, outputs, Cotangents(outputs.out, outputs.lse))


def with_layout_checks(plan, gpu):
    """Appends assertions that each kernel's struct has its members where the launcher puts them."""
    description = launches.describe("forward", plan, b"cubin", gpu.sm)
    lines, all_places = [], extension.native.check_launches(description, b"cubin", gpu.sm)
    for launch, places in zip(plan.launches, all_places, strict=True):
        struct = f"{launch.kernel.removeprefix('flash_').title()}Arguments"
        for (name, value), place in zip(launches.members(launch.arguments), places, strict=True):
            member = f"((({struct}*)0)->{name})"
            kind = {int: "int", bool: "int", float: "float"}.get(type(value))
            lines.append(f"static_assert(__INTADDR__(&{member}) == {place});")
            lines += [f"{kind}* check{len(lines)}({struct}* a) {{ return &a->{name}; }}"] * bool(
                kind
            )
        end = f"{place} + sizeof{member}"
        lines.append(f"static_assert({end} + alignof({struct}) > sizeof({struct}));")
    lines = [x if x.startswith("static") else f"__device__ {x}" for x in lines]
    return plan.program._replace(source="\n".join([plan.program.source, *lines]))


@pytest.mark.parametrize("pass_name", ["forward", "backward"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_every_variant_compiles_well_and_takes_its_arguments(compiler, pass_name, dtype, soft_cap):
    program = with_layout_checks(plan_of(compiler, pass_name, dtype, soft_cap), compiler)
    assert not complaints(nvrtc.compile_with_log(program, compiler)[1])


def test_arguments_out_of_order_would_show(compiler):
    plan = plan_of(compiler, "forward")
    arguments = dict(plan.launches[-1].arguments)
    arguments["group"] = arguments.pop("group")
    swapped = plan._replace(launches=[plan.launches[-1]._replace(arguments=arguments)])
    with pytest.raises(RuntimeError, match="static assertion failed"):
        nvrtc.compile_with_log(with_layout_checks(swapped, compiler), compiler)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("mma_wait<kStillRunning>();", "", "C75"),
        ("grow_registers<240>", "grow_registers<176>", "spill"),
    ],
    ids=["a missing wait", "too few registers"],
)
def test_a_slow_kernel_would_show(compiler, old, new, complaint):
    program = plan_of(compiler, "forward").program
    kernel = (program.folder / "forward.cuh").read_text().replace(old, new)
    source = program.source.replace('#include "forward.cuh"', kernel)
    log = nvrtc.compile_with_log(program._replace(source=source), compiler)[1]
    assert any(complaint in line for line in complaints(log)), log
