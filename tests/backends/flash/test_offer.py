"""Which calls go to flash, and what the user is told about the rest. Needs no GPU."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._runtime import gpus
from tests.support.compare import draw
from tests.support.jaxprs import shapes, training_step
from tests.support.modifiers import LEARNED
from tests.support.predicates import COMPILED, NOT_COMPILED

SIZES = {"b": 2, "t": 512, "n": 8, "k": 2, "d": 128}
IDS, KEPT = jax.ShapeDtypeStruct((2, 512), jnp.int32), jax.ShapeDtypeStruct((512, 512), bool)
DRAWN = {"dropout_rate": 0.5, "dropout_rng": np.uint32([0, 1])}


def implementations(explanation):
    return explanation.forward.implementation, explanation.backward.implementation


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "return_residual": True},
        {"local_window_size": (9, 3), "logits_soft_cap": 30.0, "sinks": np.zeros(8, "f")},
        {"mask": np.tri(512, dtype=bool)},
        {"segment_ids": IDS, "query_seq_lengths": [9, 9], "deterministic_grad": True},
        {"mask": KEPT, "mask_mod": COMPILED["spans"]},
        {"bias": KEPT.update(dtype=jnp.float32), "dropout_rate": 0.5, "dropout_mask": KEPT},
        {"score_mod": lambda score, *_: 2 * score, **DRAWN},
    ],
    ids=", ".join,
)
def test_it_is_the_default_where_it_serves(hopper, options):
    explanation = fmha.explain(*shapes(**SIZES), **options)
    assert explanation.implementation == "flash"
    assert str(explanation).startswith("forward: flash (our own kernels on SM90)")
    assert (
        fmha.explain(*shapes(**SIZES), **options, implementation="cudnn").implementation == "cudnn"
    )


def test_float32_and_forward_mode_run_on_flash(hopper):
    explanation = fmha.explain(*shapes(**SIZES, dtype=jnp.float32), mask=KEPT, **DRAWN)
    assert explanation.implementation == explanation.tangent.implementation == "flash"
    tangent = fmha.explain(*shapes(**SIZES), implementation="cudnn").tangent
    assert (tangent.implementation, tangent.reason) == ("xla", "cuDNN has no kernel for tangents")


def with_a_loop(score, b, h, q, kv):
    return score + jax.lax.while_loop(lambda x: x > 9, lambda x: x // 2, q + kv).astype(float)


REFUSED = {
    "cannot compile while in score_mod": ({}, {"score_mod": with_a_loop}, "xla"),
    "beyond 1.7e38": ({}, {"scale": 3e38}, "cudnn"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_rest_goes_elsewhere_with_the_reason(hopper, cause):
    sizes, options, expected = REFUSED[cause]
    explanation = fmha.explain(*shapes(**SIZES | sizes), **options)
    assert explanation.forward.implementation == expected
    assert re.search(f"(not flash: |forward: xla ).*{cause}", str(explanation))
    asked = fmha.explain(*shapes(**SIZES | sizes), **options, implementation="flash")
    assert asked.implementation == "xla" and cause in asked.forward.reason


@pytest.mark.parametrize(
    ("name", "options", "backward"),
    [
        ("slopes", {}, "flash"),
        ("a table by distance", {}, "cudnn"),
        ("a table by distance", DRAWN, "xla"),
    ],
)
def test_deterministic_gradients_of_what_a_modifier_reads(hopper, name, options, backward):
    @jax.jit
    def explained(learned):
        score_mod = LEARNED[name]["score_mod"](learned)
        found = fmha.explain(*shapes(), score_mod=score_mod, deterministic_grad=True, **options)
        assert implementations(found) == ("flash", backward)
        assert ("no fixed order" in str(found)) == (backward != "flash")

    explained(LEARNED[name]["learned"])


def test_a_warning_leads_with_the_cause_that_the_user_can_change(hopper):
    attention = jax.jit(functools.partial(fmha.dot_product_attention, score_mod=with_a_loop))
    with pytest.warns(fmha.FallbackWarning, match="backend: flash cannot compile while.*Not cudnn"):
        attention.trace(*shapes(**SIZES)).lower(lowering_platforms=("cuda",))


def test_cudnn_never_goes_first_under_dropout_rng(hopper):
    assert fmha.explain(*shapes(t=1, s=8192), **DRAWN).implementation == "flash"


def test_a_predicate_that_cannot_be_compiled_becomes_an_array_while_that_is_small(hopper):
    small, large = (
        fmha.explain(*shapes(t=t), mask_mod=NOT_COMPILED["cumsum"]) for t in (2**15, 2**16)
    )
    assert (small.implementation, large.implementation) == ("flash", "xla")
    assert "mask_mod_as_array: flash cannot compile cumsum in mask_mod" in str(small)
    assert "forward: xla (flash cannot compile cumsum in mask_mod, and as an array" in str(large)


@pytest.mark.filterwarnings("ignore::jax_cudnn_fmha.FallbackWarning")
def test_a_call_that_flash_refuses_holds_none_of_its_kernels(hopper):
    """Users export such calls without allowing our custom calls."""
    for d, implementation in (1032, None), (128, "xla"):
        step = training_step(implementation=implementation)
        arrays = shapes(**SIZES | {"d": d})
        assert "jax_cudnn_fmha_" not in step.lower(arrays, arrays[0], mask=KEPT).as_text()


@pytest.mark.slow_on_cpu("wide heads", "a modifier")
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dtype": jnp.float32}, {}),
        ({"d": 512}, {}),
        ({}, {"score_mod": lambda score, *_: jnp.sin(score), **DRAWN}),
    ],
    ids=["float32", "wide heads", "a modifier"],
)
def test_an_export_keeps_its_kernels(hopper, sizes, options):
    arrays = shapes(t=512, **sizes)

    def exported(**checks):
        export = jax.export.export(training_step(**options), platforms=["cuda"], **checks)
        return export(arrays, arrays[0], mask=KEPT).mlir_module()

    text = exported(disabled_checks=fmha.EXPORT_CHECKS)
    assert "@jax_cudnn_fmha_forward" in text and "@jax_cudnn_fmha_backward" in text
    assert "stablehlo.dot_general" not in text
    with pytest.raises(ValueError, match="jax_cudnn_fmha_forward"):
        exported()


def test_asking_for_it_raises_instead(hopper):
    refusal = r'"flash" cannot run the forward .* not float64'
    with jax.enable_x64(), pytest.raises(fmha.UnsupportedError, match=refusal):
        fmha.dot_product_attention(*draw(d=128, dtype="d"), implementation="flash")
    with pytest.raises(fmha.UnsupportedError, match="head sizes up to 1024, not 1032"):
        fmha.dot_product_attention(*draw(dv=1032), implementation="flash")
    query, key, value = draw(t=16, d=20)
    with pytest.raises(fmha.UnsupportedError, match="that fill multiples of 16 bytes"):
        fmha.paged_attention(query, key, value, [[0], [1]], [16, 16], implementation="flash")


@pytest.mark.parametrize(
    ("t", "s", "reads_cache"),
    [(1, 100, True), (4, 8192, True), (128, 4096, True), (128, 512, False)],
)
def test_few_queries_take_the_kernel_for_caches(hopper, t, s, reads_cache):
    route = fmha.explain(*shapes(**SIZES | {"t": t, "s": s})).forward
    assert (route.implementation, "for KV caches" in route.reason) == ("flash", reads_cache)


@pytest.mark.parametrize(
    ("sm", "cause"),
    [(75, "needs Ampere or later, and the NVIDIA X is SM75"), (990, "cannot compile for SM990")],
)
def test_gpus_that_are_too_old_or_too_new_are_refused(hopper, monkeypatch, sm, cause):
    monkeypatch.setattr(gpus, "find", lambda *_: hopper._replace(name="NVIDIA X", sm=sm))
    assert cause in fmha.explain(*shapes(**SIZES), implementation="flash").forward.reason


def test_the_cpu_is_refused():
    arrays = jax.device_put(draw(d=128), jax.devices("cpu")[0])
    with pytest.raises(fmha.UnsupportedError, match="flash needs an NVIDIA GPU"):
        fmha.dot_product_attention(*arrays, implementation="flash")


def test_each_shard_launches_the_kernels_on_its_own_heads(hopper):
    mesh = AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    layout = NamedSharding(mesh, P("data", None, "model"))
    arrays = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout) for x in shapes(**SIZES)]
    export = jax.export.export(
        training_step(), platforms=["cuda"], disabled_checks=fmha.EXPORT_CHECKS
    )
    program = export(arrays, arrays[0])
    texts = re.findall(r'description = "(.*?)"', program.mlir_module())
    descriptions = [json.loads(text.replace("\\22", '"')) for text in texts]
    assert {(x["version"], x["pass"]) for x in descriptions} == {(2, "forward"), (2, "backward")}
    assert all(x["input_bytes"][:2] == [512 * n * 128 * 2 for n in (4, 1)] for x in descriptions)
