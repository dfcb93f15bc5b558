"""What runs on GPUs other than Hopper. Real cuDNN releases judge its graphs, without a device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods, score_mods
from jax_cudnn_fmha._backends.cudnn import library
from jax_cudnn_fmha._backends.cudnn import offer as cudnn_offer
from jax_cudnn_fmha._backends.flash import offer as flash
from jax_cudnn_fmha._runtime import gpus
from jax_cudnn_fmha._verify.cases import all_cases
from tests.api.test_random import drawn
from tests.conftest import ON_GPU, REAL_FIND, finding, routed_for
from tests.support import double
from tests.support.cards import OTHER_SMS
from tests.support.compare import check, draw
from tests.support.jaxprs import shapes

ARRAYS = shapes(b=2, t=512, n=4, k=2, d=128)
IDS, KEPT = np.arange(512) // 100, jax.ShapeDtypeStruct((512, 512), bool)
BIAS = jax.ShapeDtypeStruct((4, 512, 512), jnp.bfloat16)
DRAWN = {"dropout_rate": 0.5, "dropout_rng": np.uint32([0, 1])}
CUDNN, FLASH, MIXED = ("cudnn", "cudnn"), ("flash", "flash"), ("cudnn", "flash")


@pytest.fixture
def explain_on(support_check):
    """As `explain(gpu=...)`, with cuDNN's own verdicts."""

    def explain(sm, version, *arrays, **options):
        stand_in = double.cudnn(library.Target(sm, version), support_check)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library, "find", lambda _: stand_in)
            return fmha.explain(*arrays, **options, gpu=f"sm{sm}")

    return explain


def implementations(explanation):
    return explanation.forward.implementation, explanation.backward.implementation


@pytest.mark.parametrize(
    ("options", "on_ampere", "on_blackwell"),
    [
        ({"is_causal": True, "local_window_size": 99}, CUDNN, CUDNN),
        ({"key_value_seq_lengths": [9, 9], "sinks": np.zeros(4)}, CUDNN, CUDNN),
        ({"bias": BIAS}, CUDNN, CUDNN),
        (DRAWN, FLASH, FLASH),
        ({"segment_ids": IDS}, MIXED, CUDNN),
        ({"bias": BIAS, "key_value_seq_lengths": [9, 9]}, FLASH, FLASH),
        ({"scale": jax.ShapeDtypeStruct((), jnp.float32)}, FLASH, FLASH),
        ({"deterministic_grad": True}, MIXED, CUDNN),
        ({"segment_ids": IDS, "bias": BIAS}, FLASH, FLASH),
        ({"logits_soft_cap": 30.0}, MIXED, MIXED),
        ({"mask": KEPT}, FLASH, FLASH),
        ({"mask_mod": mask_mods.chunked(64)}, FLASH, FLASH),
        ({"local_window_size": jax.ShapeDtypeStruct((), jnp.int32)}, FLASH, FLASH),
        ({"score_mod": score_mods.alibi(np.ones(4, "f"))}, FLASH, FLASH),
        ({"bias": np.zeros((2, 1, 1, 512), "f")}, FLASH, FLASH),
        ({"dropout_rate": 0.5, "dropout_mask": KEPT}, FLASH, FLASH),
    ],
    ids=lambda x: ", ".join(x) if isinstance(x, dict) else "",
)
def test_cudnn_keeps_what_it_does_natively(explain_on, options, on_ampere, on_blackwell):
    for sm, expected in (80, on_ampere), (100, on_blackwell):
        explanation = explain_on(sm, 92700, *ARRAYS, **options)
        assert implementations(explanation) == expected, str(explanation)
        assert "flash" not in expected or "not cudnn: " in str(explanation)
        assert explanation.training_forward.implementation == "flash"
        assert ("forward in training: flash" in str(explanation)) == (expected != FLASH)


NEWEST = {"is_causal": True, "causal_alignment": "bottom_right"}


@pytest.mark.parametrize(
    ("sizes", "options", "route", "distrusted", "trusted"),
    [
        ({"t": 1, "s": 512}, NEWEST, "forward", (89, 92700), (80, 92700)),
        ({"t": 200, "s": 4096}, NEWEST, "forward", (120, 92700), (100, 92700)),
        ({}, {"deterministic_grad": True}, "backward", (120, 92700), (100, 92700)),
        ({"d": 256}, {"local_window_size": 99}, "forward", (100, 92700), (80, 92700)),
        ({"t": 1, "s": 512, "k": 4}, {}, "forward", (100, 92000), (100, 92700)),
        ({"t": 1, "s": 512}, {}, "forward", (100, 92500), (100, 92501)),
    ],
)
def test_what_others_distrust_takes_flash(explain_on, sizes, options, route, distrusted, trusted):
    arrays = shapes(**{"t": 512, "n": 8} | sizes)
    found = (getattr(explain_on(*gpu, *arrays, **options), route) for gpu in (distrusted, trusted))
    assert [x.implementation for x in found] == ["flash", "cudnn"]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [({"dtype": jnp.float16}, MIXED), ({"t": 2**17}, MIXED), ({"t": 2**19}, FLASH)],
    ids=str,
)
def test_so_does_what_would_underflow_or_fade(explain_on, sizes, expected):
    arrays = shapes(**{"b": 1, "t": 512, "n": 4, "k": 1} | sizes)
    assert implementations(explain_on(80, 92700, *arrays)) == expected


@pytest.mark.parametrize(
    ("sm", "version", "expected"),
    [(89, 91900, MIXED), (103, 91900, CUDNN), (120, 92500, FLASH), (120, 92600, MIXED)],
)
def test_the_ragged_layout_by_gpu_and_release(explain_on, sm, version, expected):
    explanation = explain_on(sm, version, *ARRAYS, segment_ids=IDS)
    assert implementations(explanation) == expected
    assert ("segments_as_varlen" in dict(explanation.forward.adapters)) == (expected != FLASH)


@pytest.mark.parametrize("sm", [80, 100])
def test_padding_between_segments_is_cleared_there(sm, support_check):
    ids = np.int32([-1, 0, -1, 1, 2, -1])[np.arange(96) // 16]
    with routed_for(sm, 92700, support_check):
        route = fmha.explain(*draw(t=96), segment_ids=ids).forward
        assert "clear_gaps" in dict(route.adapters)
        check(*draw(t=96), segment_ids=ids, is_causal=True, implementation="cudnn")


def test_a_float32_bias_that_the_newest_cudnn_may_crash_on_takes_flash(explain_on):
    bias = BIAS.update(dtype=jnp.float32)
    assert implementations(explain_on(100, 92900, *ARRAYS, bias)) == FLASH


def test_the_digest_under_auto_axes_holds_the_libraries_versions(monkeypatch):
    def lowered(cudnn, nvrtc):
        monkeypatch.setattr(flash, "version", lambda _: nvrtc)
        sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), "x"), PartitionSpec("x"))
        monkeypatch.setattr(cudnn_offer, "version", lambda _: cudnn)
        attention = functools.partial(fmha.dot_product_attention, implementation="xla")
        text = jax.jit(attention, in_shardings=(sharding,) * 3).lower(*ARRAYS).as_text()
        (digest,) = re.findall(r"dense<.*> : tensor<8xui32>", text)
        return digest

    versions = (91900, (13, 0)), (91900, (13, 0)), (92700, (13, 0)), (91900, (13, 1))
    assert len({lowered(*x) for x in versions}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("version", [91900, 92900])
@pytest.mark.parametrize("sm", OTHER_SMS)
def test_every_kind_of_call_is_fused(explain_on, sm, version):
    explain = functools.partial(explain_on, sm, version)
    for case in all_cases():
        more = [{}, DRAWN] if case.name in ("bias", "segment ids", "window", "D 256") else [{}]
        for options in more:
            found = explain(*case.primals, of=case.function, **case.options, **options)
            route = getattr(found, case.last_pass)
            is_fused = {found.forward.implementation, route.implementation} <= {"flash", "cudnn"}
            assert is_fused == (case.name not in ("D 512", "latent")), f"{case.name}: {found}"
            assert not options or found.implementation != "mixed"


@pytest.mark.slow
@pytest.mark.parametrize("sm", OTHER_SMS)
def test_drawn_calls_find_a_route_and_keep_to_one_dropout_mask(explain_on, sm):
    for index in range(12):
        sizes, options = drawn("cudnn", sm, index)
        options = {x: y for x, y in options.items() if x not in ("bias_grad", "dropout_mask")}
        found = explain_on(sm, 92900, *draw(**sizes), **options | DRAWN)
        assert implementations(found) == FLASH, str(found)


@pytest.mark.parametrize(
    ("sizes", "route", "cause"),
    [
        ({"d": 264}, "forward", "up to 256 for bfloat16"),
        ({"d": 136, "dtype": jnp.float32}, "forward", "up to 128 for float32"),
        ({"d": 136}, "tangent", "up to 128 for bfloat16 in forward mode"),
    ],
)
def test_what_the_portable_kernels_lack_is_named(sizes, route, cause):
    with finding(REAL_FIND):
        found = fmha.explain(*shapes(**sizes), implementation="flash", gpu="sm86")
    assert cause in getattr(found, route).reason


def test_explain_says_what_it_could_not_check():
    with finding(REAL_FIND):
        report = str(fmha.explain(*ARRAYS, logits_soft_cap=30.0, gpu="sm87"))
        for form in "SM_87", 87, "8.7", 8.7, " sm87 ":
            assert str(fmha.explain(*ARRAYS, logits_soft_cap=30.0, gpu=form)) == report
        assert "kernels on SM90" in str(hopper := fmha.explain(*ARRAYS, gpu="sm_90a"))
        assert (hopper.unchecked is None) == (ON_GPU and gpus.find("cuda", "this test").sm == 90)
        assert "Ampere or later" in fmha.explain(*ARRAYS, gpu="sm75").forward.reason
        assert fmha.explain(*ARRAYS).unchecked is None
    assert "forward: cudnn (cuDNN 9." in report
    assert "backward: flash (our own portable kernels on SM87)" in report
    assert "not checked: without an SM87 here, whether cuDNN has an engine" in report


@pytest.mark.parametrize("name", ["A100", "H100", "", "sm8", "sm"])
def test_a_gpu_is_named_by_its_compute_capability(name):
    with pytest.raises(ValueError, match='such as "sm80"'):
        fmha.explain(*ARRAYS, gpu=name)
