"""Generated code against JAX. The host's compiler builds it, and traps on undefined behaviour."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_fmha._backends.flash.codegen import scalars, terms
from jax_cudnn_fmha._backends.flash.codegen.mask_mod import generate, obstacle, term_arrays
from jax_cudnn_fmha._backends.flash.codegen.mask_mod import lines as mask_mod_lines
from jax_cudnn_fmha._backends.flash.codegen.source import KERNELS
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.modifiers.grid import modifier_inputs
from jax_cudnn_fmha._core.modifiers.tracing import trace_mask_mod
from jax_cudnn_fmha._core.problem import Modifier
from jax_cudnn_fmha._runtime import nvrtc
from tests.api.test_random import Dice
from tests.support import host
from tests.support.machine_code import disassemble
from tests.support.oracle import kept_by
from tests.support.predicates import COMPILED, NOT_COMPILED, drawn_predicate


def on_the_host(folder, traced, shape):
    """For each (modifier, captures), its values over [B, N, T, S]."""
    lines = []
    dtypes = [scalars.held_as(x.jaxpr.outvars[0].aval.dtype) for x, _ in traced]
    for i, ((modifier, _), dtype) in enumerate(zip(traced, dtypes, strict=True)):
        lines += [
            f'extern "C" void f{i}(Term* all, int* shape, {scalars.type_name(dtype)}* results) {{',
            f"over_grid([](const Term* terms, Position at) {{ {generate(modifier).body} }},",
            "all, shape, results); }",
        ]
    library = host.build(folder, lines)

    @jax.jit
    def all_terms(all_captures):
        return [
            term_arrays(modifier, modifier_inputs(shape, captures), shape[2:])
            for (modifier, _), captures in zip(traced, all_captures, strict=True)
        ]

    for i, arrays in enumerate(jax.device_get(all_terms([x for _, x in traced]))):
        # A pytree sorts its keys.
        arrays = {
            f"terms[{j}]": np.ascontiguousarray(arrays[f"terms[{j}]"]) for j in range(len(arrays))
        }
        given = host.terms(terms.arguments("terms", arrays), arrays)
        results = np.empty(shape, dtypes[i])
        library[f"f{i}"](given, np.int32(shape).ctypes, results.ctypes)
        yield results


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("kind", ["written", pytest.param("drawn", marks=pytest.mark.slow)])
def test_predicates(kind, tmp_path):
    drawn = {i: drawn_predicate(Dice(i)) for i in range(30)}
    predicates, shape = COMPILED if kind == "written" else drawn, (2, 3, 150, 210)
    results = on_the_host(tmp_path, [*map(trace_mask_mod, predicates.values())], shape)
    for (name, predicate), actual in zip(predicates.items(), results, strict=True):
        np.testing.assert_array_equal(actual, kept_by(predicate, shape), name)


def edge_values(dtype):
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array([0, -0.0, 0.5, -1.5, 2.5, 1, 7, -0.3, 3e4, np.inf, -np.inf, np.nan], dtype)
    if dtype == "bool":
        return np.arange(12) % 2 == 0
    limits = np.iinfo(dtype)
    small = np.array([0, 1, -1, 2, -7, 7, 8, 31, 32, 64]).astype(dtype)
    return np.append(small, np.array([limits.min, limits.max], dtype))


def unary(function):
    return lambda x, y: function(lax.select(x == y, y, x))


def operations(dtype):
    """Each takes a value of the query's and one of the key's, so that it is generated."""
    table = scalars._table(jnp.dtype(dtype))
    names = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not"}
    for name, form in table.items():
        function = getattr(lax, names.get(name, name), None)
        if name == "clamp":
            yield name, lambda x, y: lax.clamp(x, y, jnp.ones_like(x))
        elif function is None or name in ("copy", "stop_gradient", "igamma", "igammac"):
            continue
        elif not (name == "abs" and dtype.startswith("u")):
            yield name, function if form.count("{}") == 2 else unary(function)
    for new in "bool", "int8", "uint16", "int32", "uint64", "float32", "float64":
        yield f"to {new}", unary(functools.partial(lax.convert_element_type, new_dtype=new))
    if "mul" in table:
        yield "cube", unary(lambda x: lax.integer_pow(x, 3))
        yield "floor division", operator_of(jnp.floor_divide, dtype)
        yield "modulo", operator_of(jnp.remainder, dtype)
        yield "bits", unary(lambda x: lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}"))
    if dtype in ("float32", "float64"):
        yield "integer power", lambda x, y: lax.pow(x, jnp.int32(y > 1) * 3)
        yield "to 16 bits", unary(lambda x: lax.reduce_precision(x, 5, 10))
        yield "to 8 bits", unary(lambda x: lax.reduce_precision(x * 1.125, 4, 2))
        yield "inverse square", unary(lambda x: lax.integer_pow(x, -2))
        yield from {"round": unary(lax.round), "round to even": unary(jnp.round)}.items()


def operator_of(function, dtype):
    return lambda x, y: function(x, y).astype(dtype)


@pytest.mark.slow_on_cpu("float32")
@pytest.mark.parametrize(
    "dtype",
    [
        "int32",
        "float32",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("bool", "int8", "uint32", "int64", "bfloat16", "float64")
        ),
    ],
)
def test_each_operation_at_the_edges(dtype, tmp_path, compiler):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        values, named = jnp.asarray(edge_values(dtype)), dict(operations(dtype))

        def traced(function):
            def at(*inputs):
                pair = jax.make_jaxpr(function)(values[0], values[0])
                operands = values[inputs[3]], values[inputs[4]]
                return jaxprs.simplified(pair, operands, jaxprs.ALL_CALLS, None)[0]

            jaxpr, captures = jaxprs.trace_without_constants(at, *[jnp.int32(0)] * 5)
            return Modifier(jaxpr, str(jaxpr)), captures

        modifiers = [*map(traced, named.values())]
        results = [*on_the_host(tmp_path, modifiers, (1, 1, 12, 12))]
        pairs = jnp.meshgrid(values, values, indexing="ij")
        expected = jax.jit(lambda *xs: [jnp.vectorize(f)(*xs) for f in named.values()])(*pairs)
    for name, actual, wanted in zip(named, results, expected, strict=True):
        wanted = np.asarray(wanted).astype(actual.dtype)
        if name in ("lgamma", "digamma", "zeta", "polygamma"):
            # XLA's lgamma(1) is 5e-7, and its values at the poles differ among releases.
            is_regular = np.isfinite(wanted)
            np.testing.assert_allclose(
                actual[0, 0][is_regular], wanted[is_regular], 2e-6, 1e-6, err_msg=name
            )
        elif actual.dtype.kind == "f":
            np.testing.assert_allclose(actual[0, 0], wanted, 2e-6, 1e-30, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[0, 0], wanted, name)

    bodies = (generate(modifier).body for modifier, _ in modifiers)
    calls = "".join(f"*to++ = [&] {{ {body} }}();" for body in bodies)
    kernel = f"__global__ void all(const Term* terms, Position at, double* to) {{ {calls} }}"
    source = "\n".join(['#define FMHA_ELEMENT "bf16"', *mask_mod_lines(None), kernel])
    assert nvrtc.compile_with_log(nvrtc.Program(source, KERNELS), compiler)[0]


def machine_code_of(predicate, gpu, old="", new=""):
    kernel = "__global__ void f(Term* x, Position at, bool* to) { *to = mask_mod(x, at); }"
    lines = '#define FMHA_ELEMENT "bf16"', *mask_mod_lines(trace_mask_mod(predicate)[0]), kernel
    program = nvrtc.Program("\n".join(lines).replace(old, new), KERNELS)
    return disassemble(nvrtc.compile_with_log(program, gpu)[0])


def test_ptxas_fuses_no_maxima(compiler):
    predicate = COMPILED["negated maxima"]
    assert "VIMNMX3" not in machine_code_of(predicate, compiler)
    assert "VIMNMX3" in machine_code_of(predicate, compiler, "maximum(", "max(")


@pytest.mark.parametrize("cause", NOT_COMPILED)
def test_what_cannot_be_compiled_is_named(cause):
    assert obstacle(trace_mask_mod(NOT_COMPILED[cause])[0]) == cause


def test_only_what_reads_both_sides_is_generated():
    function = generate(trace_mask_mod(COMPILED["a search on each side"])[0])
    assert len(function.terms) == 2 and len(function.body.splitlines()) == 4


def test_only_a_divisor_that_is_not_constant_takes_a_reciprocal(compiler):
    assert "MUFU.RCP" not in machine_code_of(COMPILED["floor division"], compiler)
    assert "MUFU.RCP" in machine_code_of(COMPILED["dilated by head"], compiler)
