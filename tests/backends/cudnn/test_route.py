"""What runs where, and what the user is told about it."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha._backends.cudnn import library
from tests.conftest import ON_GPU, REAL_FIND, finding, routed_for
from tests.support import double
from tests.support.compare import check, draw, normal, random_mask
from tests.support.jaxprs import explain_cudnn, shapes, training_step

AMPERE, ADA, HOPPER, BLACKWELL, CONSUMER_BLACKWELL = 80, 89, 90, 100, 120


def explain_for(sm, version, *arrays, **options):
    stand_in = double.cudnn(library.Target(sm, version))
    with finding(lambda platform: stand_in):
        return explain_cudnn(*arrays, **options)


def adapters(route):
    return set(dict(route.adapters))


def test_the_plain_case_needs_no_adapter():
    explanation = explain_cudnn(*shapes(t=1024, n=8, k=2), is_causal=True)
    assert explanation.implementation == "cudnn"
    assert explanation.forward.adapters == explanation.backward.adapters == ()


def test_the_report_names_backend_adapters_and_causes():
    report = str(explain_cudnn(*draw(d=20)))
    assert "forward: cudnn (cuDNN 9." in report
    assert "align_head_sizes: head sizes must be multiples of 8" in report
    assert "backward: xla (cuDNN's kernels take only" in str(explain_cudnn(*draw(dtype="f")))


def test_explain_takes_shapes_for_every_array():
    lengths = jax.ShapeDtypeStruct((1,), jnp.int32)
    scale = jax.ShapeDtypeStruct((), jnp.float32)
    explanation = explain_cudnn(*shapes(), query_seq_lengths=lengths, scale=scale)
    assert {"clear_padding", "traced_scale_into_query"} <= adapters(explanation.forward)


@pytest.mark.parametrize(
    ("options", "shifted"),
    [
        ({"local_window_size": (64, 64)}, True),
        ({"local_window_size": (64, 0)}, False),
        ({"is_causal": True, "causal_alignment": "bottom_right"}, False),
        ({"is_causal": True, "causal_alignment": "bottom_right", "query_seq_lengths": [9]}, True),
    ],
)
def test_bands_off_the_diagonal_are_shifted_onto_it(options, shifted):
    explanation = explain_cudnn(*shapes(t=2048), **options)
    assert ("shift_to_diagonal" in adapters(explanation.backward)) == shifted


@pytest.mark.parametrize(
    ("sm", "backward"),
    [
        (AMPERE, "xla"),
        (ADA, "xla"),
        (HOPPER, "cudnn"),
        (BLACKWELL, "cudnn"),
        (CONSUMER_BLACKWELL, "xla"),
    ],
)
def test_head_size_256_by_gpu(sm, backward):
    explanation = explain_for(sm, 92700, *shapes(d=256))
    assert (explanation.forward.implementation, explanation.backward.implementation) == (
        "cudnn",
        backward,
    )


@pytest.mark.parametrize(
    ("sm", "version", "affected"),
    [
        (BLACKWELL, 92300, False),
        (BLACKWELL, 92301, True),
        (103, 92800, True),
        (BLACKWELL, 92900, False),
        (HOPPER, 92700, False),
    ],
)
def test_wide_values_on_blackwell(sm, version, affected):
    route = explain_for(sm, version, *shapes(d=128, dv=256)).forward
    assert ("equalize_head_sizes" in adapters(route)) == affected


@pytest.mark.parametrize(
    ("sm", "version", "backend"),
    [(BLACKWELL, 92700, "cudnn"), (BLACKWELL, 92800, "xla"), (HOPPER, 92800, "cudnn")],
)
def test_float32_bias_on_blackwell(sm, version, backend):
    assert explain_for(sm, version, *shapes(), np.zeros((128, 128), "f")).implementation == backend


@pytest.mark.parametrize(
    ("sm", "scale", "bias_batch", "moved"),
    [
        (HOPPER, 0.1, 2, True),
        (HOPPER, 0.125, 2, False),
        (HOPPER, 0.1, 1, False),
        (AMPERE, 0.1, 2, False),
    ],
)
def test_the_scale_is_moved_only_where_that_saves_a_rounding(sm, scale, bias_batch, moved):
    bias = normal((bias_batch, 2, 64, 64))
    explanation = explain_for(
        sm, 91900, *draw(b=2, n=2), bias, scale=scale, deterministic_grad=True
    )
    assert explanation.backward.implementation == "cudnn"
    assert ("move_scale_into_program" in adapters(explanation.backward)) == moved


def test_one_causal_query_with_grouped_heads_is_padded():
    route = explain_cudnn(*shapes(t=1, s=128, k=2), is_causal=True).forward
    assert "align_sequences" in adapters(route)


@pytest.mark.parametrize("sm", [AMPERE, ADA, BLACKWELL, CONSUMER_BLACKWELL])
def test_other_gpus_routes_give_the_same_results(sm, support_check):
    """This runs their adapters, not their kernels."""
    mask, lengths = random_mask((2, 1, 33, 45)), np.int32([45, 20])
    mask[:, :, 4] = False
    band = {"is_causal": True, "causal_alignment": "bottom_right", "implementation": "cudnn"}
    arrays = draw(t=33, s=45, k=2)
    with routed_for(sm, 92700, support_check):
        check(*arrays, normal((4, 33, 45)), mask=mask, key_value_seq_lengths=lengths, **band)
        check(*arrays, mask=mask[:, :, :1], return_residual=True, implementation="cudnn")


def test_a_row_of_huge_biases_averages_the_values_on_other_gpus_too(support_check):
    query, key, value = draw()
    bias = np.where(np.arange(64)[:, None] == 3, jnp.finfo(jnp.float32).min, np.float32(0))
    with routed_for(AMPERE, support_check=support_check):
        out, *gradients = training_step(implementation="cudnn")(
            [query, key, value], query, bias=bias
        )
    np.testing.assert_allclose(np.float32(out[:, 3]), np.float32(value).mean(axis=1), atol=4e-3)
    assert all(np.isfinite(np.float32(gradient)).all() for gradient in gradients)


@pytest.mark.filterwarnings("ignore::jax_cudnn_fmha.FallbackWarning")
def test_the_passes_may_run_on_different_backends():
    arrays = *draw(d=256), normal((64, 64))
    with routed_for(AMPERE):
        assert explain_cudnn(*arrays).implementation == "mixed"
        check(*arrays, is_causal=True, return_residual=True)


def lower_for_cuda(arrays, **options):
    return training_step(**options).trace(arrays, arrays[0]).lower(lowering_platforms=("cuda",))


def test_a_fallback_on_a_gpu_warns_once_for_each_cause():
    with routed_for(HOPPER), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fmha.FallbackWarning)
        lower_for_cuda(shapes(dtype=jnp.float32), implementation="xla")
        assert not caught
        for sizes in ({"dtype": jnp.float32}, {"dtype": jnp.float32, "t": 64}, {"d": 512}):
            assert "jax_cudnn_fmha_" not in lower_for_cuda(shapes(**sizes)).as_text(
                debug_info=False
            )
    first, second = (str(warning.message) for warning in caught)
    assert "only bfloat16 and float16" in first
    assert "above 256" in second


def test_asking_for_cudnn_raises_instead():
    with pytest.raises(fmha.UnsupportedError, match="only bfloat16 and float16"):
        fmha.dot_product_attention(*draw(dtype=np.float32), implementation="cudnn")


def test_the_cpu_runs_blockwise_without_a_warning():
    with finding(REAL_FIND), jax.default_device(jax.devices("cpu")[0]):
        route = fmha.explain(*shapes()).forward
        assert route.implementation == "xla"
        assert route.reason == "flash needs an NVIDIA GPU, and this call runs on cpu"
        check(*draw())
        with pytest.raises(fmha.UnsupportedError, match="needs an NVIDIA GPU"):
            fmha.dot_product_attention(*draw(), implementation="cudnn")


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_lowering_for_an_absent_gpu_says_so():
    with finding(REAL_FIND), pytest.warns(fmha.FallbackWarning, match="sees no NVIDIA GPU"):
        lower_for_cuda(shapes())


@pytest.mark.filterwarnings("ignore::jax_cudnn_fmha.FallbackWarning")
def test_under_a_mask_mod_the_backward_pass_takes_another_backends_row_offset():
    options = {"mask_mod": mask_mods.chunked(16)}
    with routed_for(AMPERE):
        explanation = fmha.explain(*draw(), **options)
        assert explanation.training_forward.implementation == "xla"
        assert explanation.backward.implementation == "cudnn"
        check(*draw(), **options)
