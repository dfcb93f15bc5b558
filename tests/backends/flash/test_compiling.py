"""What ptxas makes of the kernels, and whether the launches fit their kernels. Needs no GPU."""

import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_fmha import key_selection, score_mods
from jax_cudnn_fmha._api import paged, ragged
from jax_cudnn_fmha._api.attention import DEFAULTS, reduce_arguments
from jax_cudnn_fmha._api.layouts import arranged
from jax_cudnn_fmha._api.masks import with_examined_array
from jax_cudnn_fmha._backends.flash.features import float32, masks
from jax_cudnn_fmha._backends.flash.heuristics.choice import decode_kernel
from jax_cudnn_fmha._backends.flash.heuristics.small import small_kernel
from jax_cudnn_fmha._backends.flash.launch import (
    backward,
    by_query,
    decode,
    decode_plan,
    forward,
    small,
    sparse_backward,
    sparse_forward,
    tangent,
    weights,
)
from jax_cudnn_fmha._core.dropout import with_dropout_keys
from jax_cudnn_fmha._core.precision import for_derivatives
from jax_cudnn_fmha._core.problem import (
    Cotangents,
    MaskSource,
    Normaliser,
    blank_outputs,
    differentiated,
    for_gradients,
)
from jax_cudnn_fmha._ops.sharding.positions import at_corner
from jax_cudnn_fmha._runtime import extension, launches, nvrtc
from tests.support.cards import OTHER_SMS
from tests.support.compile_logs import complaints
from tests.support.jaxprs import shapes
from tests.support.machine_code import overwritten_operands
from tests.support.predicates import COMPILED


def plans_of(gpu, t=4096, d=128, dv=None, dtype=jnp.bfloat16, has_ids=False, mask=None, **options):
    """Of both passes. `mask` is the shape of one. A bias and a modifier's arrays are learned."""
    plans, sizes = [], {name: options.pop(name) for name in ("b", "n", "k") if name in options}
    arrays = {name: x for name, x in options.items() if isinstance(x, jax.ShapeDtypeStruct)}
    learns, has_tangent = options.pop("learns", True), options.pop("has_tangent", False)
    is_fp8, is_a_shard = options.pop("is_fp8", False), options.pop("is_a_shard", False)

    def trace(qkv, arrays):
        given = dict(zip(("query", "key", "value"), qkv, strict=True)) | arrays
        given["segment_ids"] = jnp.zeros((1, t), jnp.int32) if has_ids else None
        given["mask"] = mask and jnp.ones(mask, bool)
        config, operands, *_ = reduce_arguments(DEFAULTS | options | given)
        operands = with_dropout_keys(with_examined_array(config, operands))
        if is_a_shard:
            row = jnp.int32(t)
            config, operands = at_corner(
                config, operands, operands.sizes._replace(t=2 * t), row, row
            )
        config = for_gradients(
            config, operands, learns, range(len(operands.captures) * learns), learns
        )
        if is_fp8:
            return plans.append(forward.plan(gpu, config.replace(fp8=True), operands))
        config = for_derivatives(config, operands).replace(rounds_lse=not has_ids)
        outputs = blank_outputs(operands, config)
        plans.append(forward.plan(gpu, config, operands))
        plans.extend(backward.plans(gpu, config, operands, outputs, Cotangents(*outputs[:2])))
        if has_tangent:
            plans.append(
                tangent.plan(gpu, config, operands, outputs, differentiated(config, operands))
            )
        if dtype == jnp.float32:
            plans.append(float32.plan(operands.query, 1 if config.tf32 else 2))
        if mask:
            plans.append(masks.packing_plan(operands.mask))
        if config.mask_mod:
            plans.append(
                masks.classifying_plan(
                    gpu, config.mask_mod, MaskSource(mask_mod=operands.mask_mod), (t, t)
                )
            )

    jax.eval_shape(trace, shapes(t=t, d=d, dv=dv, dtype=dtype, **{"n": 32} | sizes), arrays)
    return plans


def cache_plans_of(gpu, t=1, d=128, page_size=16, sequences=None, mask=None, **options):
    """Dense without a page size, and ragged with `sequences`."""
    plans, sizes = [], {x: options.pop(x, usual) for x, usual in (("n", 32), ("k", 8))}
    stored, by_token = options.pop("stored", None), options.pop("by_token", None)
    usual = paged.paged_attention.__kwdefaults__ if page_size else {}
    options = usual | dict.fromkeys(("key_scale", "value_scale", "value_size")) | options

    def trace(query, key, value):
        key, value = (x.astype(stored or x.dtype) for x in (key, value))
        given = DEFAULTS | options | {"query": query, "key_value_seq_lengths": 9}
        if by_token:
            names = ["key_scale", "value_scale"][: 1 if options["value_size"] else 2]
            given |= dict.fromkeys(names, jnp.ones(key.shape[:-1], by_token))
        if page_size:
            has_one_pool = options["value_size"] or options["interleaved"]
            given |= {"key_pages": key, "value_pages": None if has_one_pool else value}
            given["page_table"] = jnp.zeros((sequences or 1, 64), jnp.int32)
        if sequences:
            given |= {"query": query[0], "query_offsets": jnp.zeros(sequences + 1, jnp.int32)}
        given |= {"key": key, "value": value, "mask": mask and jnp.ones(mask, bool)}
        api = ragged if sequences else paged
        config, operands, *_ = (api.reduce_arguments if page_size else reduce_arguments)(given)
        operands = with_examined_array(config, arranged(operands))
        plans.append(decode.plan(gpu, config, operands))
        plans.append(decode_plan.plan(decode_kernel(gpu, config, operands)))

    jax.eval_shape(trace, *shapes(t=t, s=page_size or 4096, d=d, **sizes))
    return plans


def small_plans_of(gpu, t=1, s=2048, d=128, dtype=jnp.bfloat16, mask=None, **options):
    """Of each pass that the kernels for small calls can run. It needs the marker `small`."""
    plans, sizes = [], {x: options.pop(x, usual) for x, usual in (("b", 1), ("n", 8), ("k", 4))}

    def trace(query, key, value):
        given = {"query": query, "key": key, "value": value, "mask": mask and jnp.ones(mask, bool)}
        config, operands, *_ = reduce_arguments(DEFAULTS | options | given)
        operands = with_examined_array(config, operands)
        config = for_derivatives(config, operands)
        alone = config.replace(stands_alone=True)
        plans.append(small.forward_plan(small_kernel(gpu, alone, operands, is_backward=False)))
        if kernel := small_kernel(gpu, config, operands, is_backward=True):
            outputs = blank_outputs(operands, config)
            plans.append(small.backward_plan(kernel, outputs, Cotangents(*outputs[:2])))

    jax.eval_shape(trace, *shapes(t=t, s=s, d=d, dtype=dtype, **sizes))
    return plans


def sparse_plans_of(gpu, block_size=128, groups=4, has_ids=False, trains=True, **options):
    """Of the kernels that go by keys."""
    plans, sizes = [], {x: options.pop(x) for x in ("n", "k", "d", "dv", "dtype") if x in options}

    def trace(query, key, value):
        given = {"query": query, "key": key, "value": value}
        given["mask"] = key_selection(jnp.zeros((8192, groups, 16), int), block_size=block_size)
        given["segment_ids"] = jnp.zeros((1, 8192), jnp.int32) if has_ids else None
        config, operands, *_ = reduce_arguments(DEFAULTS | options | given)
        config = for_derivatives(config, operands) if trains else config
        plans.append(sparse_forward.plan(gpu, config, operands))
        if trains:
            outputs = blank_outputs(operands, config)
            cotangents = Cotangents(*outputs[:2])
            plans.extend(sparse_backward.plans(gpu, config, operands, outputs, cotangents))

    jax.eval_shape(trace, *shapes(t=8192, **{"n": 64, "k": 4, "d": 128} | sizes))
    return plans


def by_query_plans_of(gpu, d=576, value_size=512, stored=None, **options):
    """Of the kernels that go by queries. An 8-bit cache has only the forward pass."""
    plans, sizes = [], {x: options.pop(x) for x in ("n", "k", "dtype") if x in options}

    def trace(query, key, value):
        given = {"query": query, "key": key.astype(stored or key.dtype), "value_size": value_size}
        given |= {"value": None if value_size else value, "key_scale": stored and 1}
        given |= {"value_scale": None, "mask": key_selection(jnp.zeros((8192, 1, 2048), int))}
        config, operands, *_ = reduce_arguments(DEFAULTS | options | given)
        config = config if stored else for_derivatives(config, operands)
        plans.extend(by_query.forward_plans(gpu, config, arranged(operands)))
        if not stored:
            outputs = blank_outputs(operands, config)
            cotangents = Cotangents(*outputs[:2])
            plans.append(by_query.backward_plans(gpu, config, operands, outputs, cotangents)[1])
            plans.append(weights.plan(gpu, config, operands, Normaliser(*outputs[1:3])))

    jax.eval_shape(trace, *shapes(t=8192, d=d, **{"n": 64, "k": 1} | sizes))
    return plans


def with_layout_checks(plan, gpu):
    """Appends assertions that each kernel's struct has its members where the launcher puts them."""
    if "query" in plan.inputs and "stats" not in plan.outputs:
        plan = plan._replace(inputs={**plan.inputs, "stats": plan.inputs["query"]})
    description = launches.describe("forward", plan, b"cubin", gpu.sm)
    lines, all_places = [], extension.native.check_launches(description, b"cubin", gpu.sm)
    for launch, places in zip(plan.launches, all_places, strict=True):
        kernel = launch.kernel.removeprefix("flash_")
        kernel = "survey" if kernel == "list" else kernel
        struct = f"{kernel.title().replace('_', '')}Arguments"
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


def check_compiling(plans, gpu):
    for plan in plans:
        cubin, log = nvrtc.compile_with_log(with_layout_checks(plan, gpu), gpu)
        assert not complaints(log)
        if gpu.sm != 90:
            assert max(launch.shared_bytes for launch in plan.launches) <= 99 * 1024
        elif "query" in plan.inputs and "FMHA_PORTABLE" not in plan.program.source:
            assert not overwritten_operands(cubin)


BIAS = jax.ShapeDtypeStruct((32, 4096, 4096), jnp.bfloat16)
# Each feature, each way to share out the gradients, and those that are shortest of registers.
COVER = [
    {},
    {"has_ids": True, "logits_soft_cap": 30.0, "dtype": jnp.float16},
    {"d": 64, "deterministic_grad": True},
    {"d": 64, "t": 192, "has_tangent": True},
    {"d": 64, "dtype": jnp.float32, "has_tangent": True},
    {"accurate_grad": True},
    {"t": 2**17, "has_tangent": True},
    {"scale": jax.ShapeDtypeStruct((), jnp.float32), "dtype": jnp.float16, "has_tangent": True},
    {"d": 192, "dv": 128, "has_ids": True},
    {"d": 256},
    {"d": 320, "has_ids": True},
    {"is_fp8": True},
    {"mask": (32, 4096, 4096), "mask_mod": COMPILED["a table"]},
    {"bias": BIAS, "dropout_rate": 0.1, "dropout_rng": np.uint32([0, 1])},
    {"is_a_shard": True, "is_causal": True, "dropout_rate": 0.1, "dropout_rng": np.uint32([0, 1])},
    {"d": 64, "score_mod": score_mods.t5_relative_bias(np.zeros((32, 32), "f"))},
]


def slow_after_the_first(problems):
    return [problems[0], *(pytest.param(x, marks=pytest.mark.slow) for x in problems[1:])]


@pytest.mark.parametrize("problem", slow_after_the_first(COVER), ids=", ".join)
def test_kernels_compile_well_and_take_their_arguments(compiler, problem):
    check_compiling(plans_of(compiler, **problem), compiler)


CACHES = [
    {"t": 300, "sequences": 9, "score_mod": score_mods.alibi(np.ones(32, "f"))},
    {"t": 16, "page_size": 3, "draft_mask": np.tri(16, dtype=bool), "logits_soft_cap": 9.0},
    {"t": 40, "d": 256},
    {"d": 576, "n": 128, "k": 1, "value_size": 512},
    {"t": 40, "stored": jnp.float8_e4m3fn, "key_scale": 1, "value_scale": 1},
    {
        "page_size": None,
        "mask": (4096,),
        "mask_mod": COMPILED["a table"],
        "bias": np.ones(4096, "f"),
    },
    {"stored": np.int8, "by_token": jnp.bfloat16},
    {"t": 40, "d": 256, "stored": np.int8, "by_token": jnp.float16},
    {"t": 40, "d": 64, "stored": np.int8, "by_token": jnp.float16},
    {"t": 40, "by_token": np.float32},
    {"t": 40, "page_size": None, "stored": np.int8, "by_token": np.float32, "mask": (40, 4096)},
    {"t": 300, "sequences": 9, "interleaved": True, "mask_mod": COMPILED["a table"]},
    {"d": 576, "n": 128, "k": 1, "value_size": 512, "stored": np.int8, "by_token": np.float32},
]


@pytest.mark.parametrize("problem", slow_after_the_first(CACHES), ids=", ".join)
def test_those_for_caches_do_too(compiler, problem):
    check_compiling(cache_plans_of(compiler, **problem), compiler)


SMALL = [
    {"mask": (2048,), "key_value_seq_lengths": 9},
    {"t": 51, "d": 256, "mask": (51, 2048)},
    {
        "t": 8,
        "d": 72,
        "dtype": jnp.float16,
        "mask_mod": COMPILED["a table"],
        "bias": np.ones(2048, "f"),
    },
    {"t": 40, "d": 64, "dtype": jnp.float32, "logits_soft_cap": 9.0},
    {"t": 8, "dtype": jnp.float32},
    {"b": 4096, "s": 4, "d": 16, "score_mod": score_mods.alibi(np.ones(8, "f"))},
]


@pytest.mark.small
@pytest.mark.parametrize("problem", slow_after_the_first(SMALL), ids=", ".join)
def test_and_those_for_small_calls(compiler, problem):
    check_compiling(small_plans_of(compiler, **problem), compiler)


@pytest.mark.small
@pytest.mark.slow
def test_cuda_12_compiles_those_also_for_other_gpus(cuda_12_compiler):
    for gpu in cuda_12_compiler, cuda_12_compiler._replace(sm=80):
        check_compiling(small_plans_of(gpu, **SMALL[0]), gpu)


@pytest.mark.small
@pytest.mark.slow
def test_a_small_block_may_have_fewer_rows_than_a_mask_block(compiler):
    gpu = compiler._replace(sm=89)
    plan = small_plans_of(gpu, t=8, dtype=jnp.float32, mask=(2048,))[1]
    assert plan.launches[0].threads < 128
    check_compiling([plan], gpu)


SPARSE = [
    {},
    {"has_ids": True, "logits_soft_cap": 30.0, "dtype": jnp.float16},
    {"block_size": 512, "groups": 64},
    {"d": 256, "n": 24, "block_size": 100, "has_ids": True},
    {"d": 64, "block_size": 64, "trains": False},
]


@pytest.mark.slow
@pytest.mark.long("block_size, groups", "d, n, *")
@pytest.mark.parametrize("problem", SPARSE, ids=", ".join)
def test_and_those_that_go_by_keys(compiler, problem):
    check_compiling(sparse_plans_of(compiler, **problem), compiler)


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "problem"), [(90, SPARSE[0]), (80, SPARSE[1])], ids=["90", "80"])
def test_cuda_12_compiles_those_that_go_by_keys(cuda_12_compiler, sm, problem):
    gpu = cuda_12_compiler._replace(sm=sm)
    check_compiling(sparse_plans_of(gpu, **problem), gpu)


BY_QUERY = [
    {},
    {"d": 256, "value_size": None, "n": 12, "logits_soft_cap": 30.0, "dtype": jnp.float16},
    {"stored": jnp.float8_e4m3fn},
]


@pytest.mark.slow
@pytest.mark.parametrize("problem", BY_QUERY, ids=", ".join)
def test_and_those_that_go_by_queries(compiler, problem):
    check_compiling(by_query_plans_of(compiler, **problem), compiler)


@pytest.mark.slow
def test_cuda_12_compiles_those_that_go_by_queries(cuda_12_compiler):
    check_compiling(by_query_plans_of(cuda_12_compiler), cuda_12_compiler)


def all_plans_of(gpu, problem):
    return (cache_plans_of if any(problem is x for x in CACHES) else plans_of)(gpu, **problem)


# One GPU each, and all of them for the first.
PORTABLE = [
    *((sm, {}) for sm in OTHER_SMS),
    *(
        (OTHER_SMS[i % len(OTHER_SMS)], problem)
        for i, problem in enumerate(COVER[1:] + CACHES)
        if problem.get("d", 0) <= 256 and "is_fp8" not in problem
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "problem"), PORTABLE, ids=lambda x: ", ".join(x) if isinstance(x, dict) else f"sm_{x}"
)
def test_the_portable_ones_do_too(compiler, sm, problem):
    gpu = compiler._replace(sm=sm)
    check_compiling(all_plans_of(gpu, problem), gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "problem"),
    [*((90, problem) for problem in COVER + CACHES), (80, COVER[0]), (89, CACHES[0])],
    ids=lambda x: ", ".join(x) if isinstance(x, dict) else f"sm_{x}",
)
def test_cuda_12_compiles_them_as_well(cuda_12_compiler, sm, problem):
    gpu = cuda_12_compiler._replace(sm=sm)
    assert nvrtc.version(gpu) == (12, 9)
    check_compiling(all_plans_of(gpu, problem), gpu)


def test_arguments_out_of_order_would_show(compiler):
    plan = plans_of(compiler)[0]
    arguments = dict(plan.launches[-1].arguments)
    arguments["group"] = arguments.pop("group")
    swapped = plan._replace(launches=[plan.launches[-1]._replace(arguments=arguments)])
    with pytest.raises(RuntimeError, match="static assertion failed"):
        nvrtc.compile_with_log(with_layout_checks(swapped, compiler), compiler)


def compile_changed(program, gpu, old, new):
    """Replaces `old` in the generated prefix and in a copy of the headers."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(program.folder, Path(scratch, "kernels"))
        texts = {path: path.read_text() for path in folder.rglob("*.cuh")}
        assert any(old in text for text in (program.source, *texts.values()))
        for path, text in texts.items():
            path.write_text(text.replace(old, new))
        changed = nvrtc.Program(program.source.replace(old, new), folder)
        return nvrtc.compile_with_log(changed, gpu)


def test_an_overwritten_operand_would_show(compiler):
    if nvrtc.version(compiler) >= (13, 3):
        pytest.skip("this ptxas does not have the fault")
    program = plans_of(compiler, d=64, t=192)[-1].program
    cubin, _ = compile_changed(
        program, compiler, "let_go(a.schedule.members == 0)", "let_go(false)"
    )
    assert overwritten_operands(cubin)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("mma_wait<kStillRunning>();", "", "C75"), ("Registers = 240", "Registers = 176", "spill")],
    ids=["a missing wait", "too few registers"],
)
def test_a_slow_kernel_would_show(compiler, old, new, complaint):
    _, log = compile_changed(plans_of(compiler)[0].program, compiler, old, new)
    assert any(complaint in line for line in complaints(log)), log
