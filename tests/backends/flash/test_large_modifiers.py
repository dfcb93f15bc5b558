"""Long modifiers and those with many terms: how they are compiled, and where the limits are."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from benchmarks.patterns import PATTERNS
from jax_cudnn_fmha import mask_mods, score_mods
from jax_cudnn_fmha._backends.flash.codegen import mask_mod, packing, score_mod
from jax_cudnn_fmha._core.modifiers.tracing import trace_mask_mod, trace_score_mod
from jax_cudnn_fmha._runtime import nvrtc
from tests.backends.flash.test_compiling import cache_plans_of, plans_of, with_layout_checks
from tests.support.compare import check, draw, normal
from tests.support.compile_logs import warnings
from tests.support.jaxprs import shapes
from tests.support.machine_code import registers_at_calls
from tests.support.predicates import behind_no_edge


def cosines(count, factor=1 / 8):
    return lambda s, *_: s + sum(jnp.cos(s * n) * factor for n in range(1, count + 1))


def looking_up(count):
    """A score_mod and a mask_mod that each read so many arrays, which are too large to pack."""
    tables = [jnp.arange(20 + n) for n in range(count)]

    def total(q, kv):
        return sum(x[q + kv] for x in tables)

    return {
        "score_mod": lambda s, b, h, q, kv: s * jnp.float32(total(q, kv)),
        "mask_mod": lambda b, h, q, kv: total(q, kv) > 9,
    }


def function_of(modifier, capture_grads=None):
    return score_mod.generate(trace_score_mod(modifier, jnp.float32)[0], capture_grads)


def test_ordinary_modifiers_are_inlined():
    modifiers = [
        score_mods.alibi(np.ones(4, "f")),
        score_mods.t5_relative_bias(np.ones((32, 4), "f")),
        lambda s, *_: 50 * jnp.tanh(s / 50),
        cosines(1),
    ]
    assert {function_of(x, grads).qualifier for x in modifiers for grads in (None, ())} == {
        "DEVICE"
    }
    ids = jnp.zeros((1, 512), jnp.int32)
    predicates = [x.mask_mod(ids) for x in PATTERNS.values() if x.mask_mod]
    for predicate in *predicates, mask_mods.neighbourhood((8, 8, 8), 3):
        assert "OUTLINED" not in "".join(mask_mod.lines(trace_mask_mod(predicate)[0]))


def test_many_terms_share_few_arrays():
    function = mask_mod.generate(trace_mask_mod(behind_no_edge(64))[0])
    assert [(x.side, x.entries) for x in function.terms] == [("query", 64), ("key", 64)]


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    ("sm", "sizes"),
    [
        (90, {}),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [
                (90, {"d": 64, "t": 192, "has_tangent": True}),
                (90, {"d": 320}),
                (90, {"t": 64, "page_size": 16}),
                (80, {"has_tangent": True}),
                (80, {"page_size": 16}),
            ]
        ),
    ],
    ids=str,
)
def test_kernels_hold_one_copy_of_a_long_modifier(compiler, sm, sizes):
    """Inlined, either modifier takes over a megabyte, and half a minute to compile."""
    gpu, options = (
        compiler._replace(sm=sm),
        {"score_mod": cosines(6), "mask_mod": behind_no_edge(64)},
    )
    for plan in (cache_plans_of if "page_size" in sizes else plans_of)(gpu, **sizes, **options):
        cubin, log = nvrtc.compile_with_log(with_layout_checks(plan, gpu), gpu)
        assert len(cubin) < 300_000 and not warnings(log)
        if sm == 90 and "query" in plan.inputs:
            touched, busy = registers_at_calls(cubin, "score_mod")
            assert touched and touched.isdisjoint(busy)


@pytest.mark.slow
def test_the_most_terms_fit_the_kernels_arguments(compiler):
    options = looking_up(packing.MOST_TERMS) | {"bias": normal((32, 256, 256), np.float32)}
    for plan in plans_of(compiler, t=256, d=64, dtype=jnp.float32, has_tangent=True, **options):
        # This raises if the extension refuses the launches.
        assert "static_assert" in with_layout_checks(plan, compiler).source


def test_past_a_limit_a_score_mod_is_refused(hopper):
    causes = {
        "more than 16384 instructions for each score": cosines(140),
        "loads from more than 64 arrays": looking_up(65)["score_mod"],
    }
    for cause, modifier in causes.items():
        route = fmha.explain(*shapes(), score_mod=modifier, implementation="flash").forward
        assert route.reason == f"flash cannot compile {cause} in score_mod"


def test_past_a_limit_a_mask_mod_becomes_an_array(hopper):
    explanation = fmha.explain(*shapes(), mask_mod=looking_up(65)["mask_mod"])
    assert explanation.implementation == "flash"
    assert "mask_mod_as_array: flash cannot compile loads from more than 64" in str(explanation)


@pytest.mark.flash
@pytest.mark.parametrize("t", [300, 4], ids=["training", "few queries"])
def test_long_modifiers_give_the_right_results(t):
    options = {"score_mod": lambda w: cosines(6, w[0]), "learned": np.float32([1 / 32])}
    options |= {"mask_mod": behind_no_edge(256), "implementation": "flash"}
    check(*draw(b=1, t=t, s=520, n=2, d=64), **options, error_cap=0.02)
