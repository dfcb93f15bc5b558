"""The flash kernels against the oracle, at the edges of their tiles and schedules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from benchmarks.ranks import on_emulated_ranks
from jax_cudnn_fmha._backends.flash.schedule import key_blocks
from tests.api.test_attention import BANDS, BOTTOM_RIGHT, label
from tests.ops.test_sharding import manual, mapped, scanned, sharded
from tests.support import compare
from tests.support.compare import check_inference, normal
from tests.support.jaxprs import training_step

pytestmark = pytest.mark.flash

draw = functools.partial(compare.draw, d=128)
check = functools.partial(compare.check, implementation="flash")
CAUSAL = {"is_causal": True}


@pytest.mark.parametrize("t", [1, 63, 64, 65, 127, 128, 129, 400])
@pytest.mark.parametrize("band", [{}, CAUSAL, CAUSAL | BOTTOM_RIGHT], ids=label)
def test_lengths_at_the_edges_of_tiles(t, band, parts):
    for s in 1, 65, 127, 128, 129, 400:
        arrays = draw(b=1, t=t, s=s, n=4, k=2, d=128 if s % 2 else 64)
        check(*arrays, **band, return_residual=True, more_grids=True)


@pytest.mark.emulated("*-150-470-*=70*")
@pytest.mark.sanitized
@pytest.mark.parametrize("band", BANDS, ids=label)
@pytest.mark.parametrize(("t", "s"), [(150, 470), (470, 100), (700, 800)])
def test_bands(band, t, s, parts):
    check(*draw(b=1, t=t, s=s, n=2, k=1), **band, return_residual=True)


@pytest.mark.emulated("apart--bfloat16", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("options", [{}, {"logits_soft_cap": 2.0}], ids=label)
def test_more_tiles_than_sms_in_several_sections(dtype, options, parts, monkeypatch):
    monkeypatch.setattr("jax_cudnn_fmha._backends.flash.launch.common._LAST_SECTION_BYTES", 2**18)
    check(*draw(b=5, t=129, n=15, k=5, dtype=dtype), **CAUSAL, **options)


@pytest.mark.emulated("summed-True-2", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("splits", [1, 2, 6])
@pytest.mark.parametrize("folded", [False, True])
def test_any_sharing_of_the_keys_among_blocks(splits, folded, parts, monkeypatch):
    monkeypatch.setattr(
        key_blocks, "choose_key_work", lambda *_, **__: key_blocks.KeyWork(splits, folded)
    )
    jax.clear_caches()
    check(*draw(b=1, t=300, n=12, k=2), **CAUSAL, return_residual=True)
    check(*draw(b=1, t=500, n=6, k=1), local_window_size=(70, 30))


@pytest.mark.emulated("a narrow head-is_causal=True-*", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("parts", ["summed"], indirect=True)
@pytest.mark.parametrize("band", [{}, CAUSAL, CAUSAL | BOTTOM_RIGHT], ids=label)
@pytest.mark.parametrize(
    "sizes",
    [
        {"b": 1, "t": 1, "s": 300, "n": 1, "k": 1},
        {"b": 1, "t": 700, "s": 257, "n": 6, "k": 2, "d": 40},
        {"b": 9, "t": 260, "s": 600, "n": 8, "k": 4, "d": 80},
    ],
    ids=["one query", "a narrow head", "more tiles than SMs"],
)
def test_blocks_that_take_turns(sizes, band, parts):
    check(*draw(**sizes), **band, deterministic_grad=True, more_grids=True)


# Each width of a last panel, each way to share out the gradients, and sizes that need padding.
HEAD_SIZES = [(8, 8), (24, 56), (40, 40), (64, 128), (72, 72), (96, 32), (112, 120), (160, 160)]
HEAD_SIZES += [(192, 128), (192, 192), (64, 256), (256, 16), (232, 248), (256, 256), (5, 77)]


@pytest.mark.long("*-40-40", "*-112-120", "*-192-192", "*-256-256")
@pytest.mark.emulated("summed-*", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize(("d", "dv"), HEAD_SIZES)
def test_head_sizes(d, dv, parts):
    arrays = draw(t=330, s=400, k=2, d=d, dv=dv)
    check(*arrays, **CAUSAL, **BOTTOM_RIGHT, return_residual=True)
    route = fmha.explain(*arrays, implementation="flash").backward
    assert bool(route.adapters) == bool(d % 8)


@pytest.mark.parametrize("scale", [1.0, 1e-3, -0.2, 0.0])
def test_scale(scale):
    check(*draw(t=200), scale=scale, **CAUSAL, more_grids=True)


def test_a_cap_beside_sinks_and_a_window():
    query, key, value = draw(t=400, k=2)
    options = {"logits_soft_cap": 50, "sinks": np.float32([50, -1, np.inf, -np.inf])}
    check(query * 30, key, value, **options, local_window_size=(150, 0), more_grids=True)


def test_very_negative_logits_in_a_partial_tile():
    query, key, value = draw(t=65, s=65)
    query[..., 0], key[..., 0] = 40, -40
    check(query, key, value, more_grids=True)


@pytest.mark.parametrize("size", [2.0**4, 2.0**9, 2.0**16, 2.0**40])
def test_the_output_is_right_for_huge_logits(size):
    """These logits are exact, and tie often."""
    query, key, value = draw(t=300, k=2)
    large = ((np.sign(x) * size).astype(x.dtype) for x in (query, key))
    check_inference(*large, value, **CAUSAL, return_residual=True, implementation="flash")


def test_nan_stays_in_its_own_row_head_and_example():
    query, key, value = draw(t=200)
    query[0, 7, 1], key[1, 199, 2] = np.nan, np.nan
    out = fmha.dot_product_attention(query, key, value, **CAUSAL, implementation="flash")
    assert np.argwhere(np.isnan(out).any(axis=-1)).tolist() == [[0, 7, 1], [1, 199, 2]]


def test_rows_without_keys_give_zeros_whatever_their_cotangent(parts):
    arrays = draw(t=300, s=100)
    step = training_step(**CAUSAL, **BOTTOM_RIGHT, implementation="flash")
    d_out = normal(arrays[0].shape)
    expected = step(arrays, d_out)
    d_out[:, :200] = np.nan
    out, d_query, *rest = map(np.float32, step(arrays, d_out))
    assert not out[:, :200].any() and not d_query[:, :200].any()
    np.testing.assert_array_equal(rest, np.float32(expected[2:]))


@pytest.mark.parametrize("function", [scanned, mapped])
def test_transformations(function):
    check(*draw(b=(3, 2), t=200, k=2), attention=function, **CAUSAL, return_residual=True)


def test_vmap_over_shared_keys():
    query, key, value = draw(b=(3, 2), t=200, k=2)
    attention = jax.vmap(compare.attention_with("flash", **CAUSAL), (0, None, None))

    def plain_form(query, key, value):
        return query, jnp.stack([key] * 3), jnp.stack([value] * 3)

    compare.check_function(attention, (query, key[0], value[0]), CAUSAL, plain_form=plain_form)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_on_a_mesh_of_all_gpus(kind):
    count, spec = jax.device_count(), P("data", None, "model")
    function = fmha.dot_product_attention
    if kind == AxisType.Manual:
        kind, function = AxisType.Explicit, manual({"data", "model"}, spec, spec)
    with jax.set_mesh(mesh := jax.make_mesh((1, count), ("data", "model"), (kind,) * 2)):
        attention = sharded(mesh, [spec] * 3, function)
        check(*draw(t=200, n=2 * count, k=count), attention=attention, **CAUSAL)


@pytest.mark.emulated("is_causal=True", slow=True)
@pytest.mark.parametrize(
    "options",
    [{}, CAUSAL, CAUSAL | {"strategy": "all_gather"}, {"local_window_size": (150, 9)}],
    ids=label,
)
def test_context_parallelism(options):
    ids = np.arange(804)[None] // 250 - 1
    for more in {}, {"segment_ids": ids, "key_value_seq_lengths": np.int32([700])}:
        arrays = draw(b=1, t=804, k=2)
        check(*arrays, attention=on_emulated_ranks(4), **options, **more, return_residual=True)
