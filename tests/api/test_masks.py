"""`mask_mod`, `block_mask` and mask arrays under each implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha._api.attention import run
from jax_cudnn_fmha._ops.examination import kinds_under
from tests.conftest import FLASH
from tests.support.compare import check, check_function, draw, normal, random_mask
from tests.support.jaxprs import equations, shapes, total_bytes, training_step
from tests.support.modifiers import all_indices
from tests.support.oracle import kept_by
from tests.support.predicates import COMPILED, NOT_COMPILED

SIZES = {"t": 150, "s": 270, "n": 3, "k": 1, "d": 16}
SHAPE = 2, 3, 150, 270
BY_HEAD, CAUSAL = COMPILED["a table"], COMPILED["causal"]
# cuDNN makes an array of every form, which a few tests show well enough.
SKIPPING = pytest.mark.parametrize("implementation", [FLASH, "xla"])


def through(make):
    """The oracle sees the dense `mask`, and the call gets `make()`."""

    def attention(*primals, mask, **options):
        return fmha.dot_product_attention(*primals, mask=make(), **options)

    return attention


def spread(blocks, size, t, s):
    return np.repeat(np.repeat(blocks, size[0], axis=-2), size[1], axis=-1)[..., :t, :s]


@pytest.mark.slow_on_cpu("cudnn-queries alone", "cudnn-a table", "cudnn-spans")
@pytest.mark.parametrize("name", ["all", "keys alone", "queries alone", "a table", "spans"])
def test_a_predicate(name, implementation):
    options = {"mask_mod": COMPILED[name], "return_residual": True, "more_grids": True}
    check(*draw(**SIZES), **options, implementation=implementation)


@pytest.mark.sampled(2)
@pytest.mark.emulated
def test_a_predicate_beside_every_other_mask(implementation):
    options = {
        "mask": random_mask((2, 1, 150, 270), 0.9),
        "segment_ids": (np.arange(150) // 100, np.arange(270) // 160),
        "key_value_seq_lengths": np.int32([270, 200]),
        "local_window_size": (100, 130),
        "logits_soft_cap": 3.0,
        "sinks": np.float32([0, 1, 2]),
    }
    predicate = COMPILED["dilated by head"]
    check(*draw(**SIZES), mask_mod=predicate, **options, implementation=implementation)


@pytest.mark.sampled(2)
def test_a_predicate_beside_a_score_mod_and_a_bias(implementation):
    arrays = *draw(**SIZES), normal((3, 150, 270))
    check(*arrays, mask_mod=BY_HEAD, score_mod=all_indices, implementation=implementation)


@pytest.mark.sampled(2)
def test_a_predicate_that_cannot_be_compiled(implementation):
    check(*draw(**SIZES), mask_mod=NOT_COMPILED["while"], implementation=implementation)


@pytest.mark.emulated("*-blocks", slow=True)
@pytest.mark.parametrize("kind", ["array", "predicate", "blocks", "blocks of 64 for one example"])
@SKIPPING
def test_a_block_mask_alone_and_beside_a_predicate(kind, implementation):
    size = (40, 100) if kind == "blocks" else (64, 64)
    blocks = random_mask((2, 1, 4, 3) if kind == "blocks" else (3, 3, 5))
    mask = spread(blocks, size, 150, 270) if "blocks" in kind else kept_by(BY_HEAD, SHAPE)
    make = {
        "array": lambda: fmha.block_mask(mask),
        "predicate": lambda: fmha.block_mask(BY_HEAD, shape=SHAPE),
    }.get(kind, lambda: fmha.block_mask(blocks, shape=SHAPE, block_size=size))
    for predicate in None, COMPILED["by distance"]:
        options = {"mask": mask, "mask_mod": predicate, "implementation": implementation}
        check(*draw(**SIZES), attention=through(make), **options, more_grids=True)


def test_blocks_shared_along_one_of_two_batch_dimensions(implementation):
    blocks = random_mask((2, 1, 1, 3, 3))
    make = functools.partial(fmha.block_mask, blocks, block_size=8)
    options = {"mask": spread(blocks, (8, 8), 24, 24), "implementation": implementation}
    check(*draw(b=(2, 3), t=24, n=1, d=16), attention=through(make), **options)


@pytest.mark.parametrize("form", ["mask_mod", "BlockMask", "array", "blocks"])
@SKIPPING
def test_vmap_over_the_mask_under_scan_and_checkpoint(form, implementation):
    reach = np.int32([3, 70, 140])
    blocks = np.arange(19)[:, None] - np.arange(19) <= reach[:, None, None] // 8

    def one(query, key, value, reach, blocks):
        def keeps(b, h, q, kv):
            return q // 8 - kv // 8 <= reach // 8

        options = {
            "mask_mod": lambda: {"mask_mod": keeps},
            "BlockMask": lambda: {"mask": fmha.block_mask(keeps, shape=(1, 1, 150, 150))},
            "array": lambda: {"mask": keeps(0, 0, *jnp.indices((150, 150)))},
            "blocks": lambda: {"mask": fmha.block_mask(blocks, shape=(150, 150), block_size=8)},
        }[form]()

        @jax.checkpoint
        def layer(*_):
            options["implementation"] = implementation
            return None, fmha.dot_product_attention(query, key, value, **options)

        return jax.lax.scan(layer, None, length=2)[1][1]

    mask = spread(blocks, (8, 8), 150, 150)[:, None, None]
    arrays = draw(b=(3, 2), t=150, n=2, k=1, d=16)
    check_function(lambda *xs: jax.vmap(one)(*xs, reach, blocks), arrays, {"mask": mask})


@pytest.mark.parametrize("form", ["mask", "mask_mod"])
@SKIPPING
def test_nan_in_a_key_stays_out_of_the_rows_that_hide_it(form, implementation):
    query, key, value = draw(**SIZES)
    options = {form: CAUSAL if form == "mask_mod" else jnp.tri(150, 270, dtype=bool)}
    attention = functools.partial(fmha.dot_product_attention, implementation=implementation)
    expected = np.float32(attention(query, key, value, **options))
    key[:, 100], expected[:, 100:] = np.nan, np.nan
    np.testing.assert_array_equal(np.float32(attention(query, key, value, **options)), expected)


def test_blockwise_skips_empty_tiles():
    """A weight of zero would not keep NaN in a value out."""
    query, key, value = draw(b=1, t=2048, n=1, d=8)
    value[:, 1024:] = np.nan
    options = {"mask_mod": mask_mods.chunked(512), "implementation": "xla"}
    is_nan = np.isnan(fmha.dot_product_attention(query, key, value, **options)).any(axis=(0, 2, 3))
    np.testing.assert_array_equal(is_nan, np.arange(2048) >= 1024)


def test_blockwise_makes_no_array_of_a_predicate():
    arrays = shapes(t=2**16, n=1, d=8)
    step = training_step(mask_mod=CAUSAL, implementation="xla").lower(arrays, arrays[0])
    assert total_bytes(step.compile()) < 2**32 / 10


def test_new_values_do_not_recompile():
    arrays = jax.device_put(draw(t=16, d=8))

    def attend(ids):
        options = {"mask_mod": mask_mods.shared_prefix(ids), "implementation": "xla"}
        return fmha.dot_product_attention(*arrays, **options)

    first = attend(np.arange(16) // 4)
    programs = run._cache_size(), kinds_under._cache_size()
    assert not jnp.array_equal(attend(np.arange(16) // 8), first)
    assert (run._cache_size(), kinds_under._cache_size()) == programs


def test_a_differentiated_scan_examines_its_mask_once():
    def loss(x, mask):
        def layer(x, _):
            return fmha.dot_product_attention(x, x, x, mask=mask, mask_mod=CAUSAL), None

        return jax.lax.scan(layer, x, length=3)[0].sum()

    found = equations(jax.grad(loss), shapes()[0], jax.ShapeDtypeStruct((128, 128), bool))
    names = [x.primitive.name for x in found]
    assert names.count("fmha_examine") == names[: names.index("scan")].count("fmha_examine") == 2


def test_floats_that_a_predicate_reads_get_a_gradient_of_zero():
    x = draw(t=8, d=8, dtype="f")[0]

    def loss(gates):
        options = {"mask_mod": lambda b, h, q, kv: gates[q] >= gates[kv], "implementation": "xla"}
        return fmha.dot_product_attention(x, x, x, **options).sum()

    assert not jax.grad(loss)(jnp.arange(8.0)).any()


@pytest.mark.parametrize("sizes", [{"b": 0}, {"t": 0}, {"t": 5, "s": 0}], ids=str)
def test_empty_arrays(sizes):
    query, key, value = draw(**{"t": 8, "d": 8} | sizes)
    shape = len(query), 4, query.shape[1], key.shape[1]
    masks = fmha.block_mask(np.ones(shape, bool)), fmha.block_mask(BY_HEAD, shape=shape)
    for mask in masks:
        out = fmha.dot_product_attention(query, key, value, mask=mask, mask_mod=BY_HEAD)
        assert out.shape == query.shape and not out.any() and "density" in str(mask)


def test_density_and_picture():
    dense = np.tri(200, 190, dtype=bool)
    for mask in fmha.block_mask(dense), fmha.block_mask(CAUSAL, shape=np.array([200, 190])):
        assert mask.density == 9 / 12
        assert str(mask).splitlines()[:5] == [
            "BlockMask(shape=(1, 200, 190)), density 75.0%",
            "░░· ·",
            "██░░·",
            "████░░",
            "██████",
        ]
    assert (
        jax.jit(lambda x: fmha.block_mask(x, block_size=128).density)(jnp.eye(4, dtype=bool))
        == 0.25
    )
    assert len(str(fmha.block_mask(np.eye(100, dtype=bool), block_size=512)).splitlines()) == 34


def attend(**options):
    return fmha.dot_product_attention(*draw(t=64, d=8), implementation="xla", **options)


ERRORS = {
    "as a boolean. This one returns int32": lambda: attend(mask_mod=lambda b, h, q, kv: q - kv),
    "as a boolean. This one returns None": lambda: attend(mask_mod=lambda b, h, q, kv: None),
    r"This one returns bool\[2\]": lambda: attend(mask_mod=lambda *x: jnp.array(x[2:]) > 0),
    "with &, | and ~": lambda: attend(mask_mod=lambda b, h, q, kv: q > kv and kv > 0),
    "gets four integers": lambda: attend(mask_mod=lambda score, b, h, q, kv: q > kv),
    "make it a jax.numpy array": lambda: attend(mask_mod=lambda *x: np.ones(64, bool)[x[3]]),
    "mask_mod must be a function": lambda: attend(mask_mod=np.tri(64, dtype=bool)),
    "Pass a function as mask_mod": lambda: attend(mask=CAUSAL),
    r"made for shape \(1, 64, 60\)": lambda: attend(mask=fmha.block_mask(np.ones((64, 60), bool))),
    r"made for shape \(3, 1, 64": lambda: attend(
        mask=fmha.block_mask(CAUSAL, shape=(3, 1, 64, 64))
    ),
    "reads batch": lambda: attend(mask=fmha.block_mask(BY_HEAD, shape=(1, 4, 64, 64))),
    "reads head": lambda: attend(mask=fmha.block_mask(BY_HEAD, shape=(2, 1, 64, 64))),
    "reads q_index": lambda: attend(mask=fmha.block_mask(CAUSAL, shape=(1, 64))),
    "inside the vmap": lambda: attend(
        mask=jax.vmap(lambda x: fmha.block_mask(lambda *i: i[3] < x, shape=(64, 64)))(jnp.arange(2))
    ),
    "needs shape=": lambda: fmha.block_mask(CAUSAL),
    "block_size is for arrays": lambda: fmha.block_mask(CAUSAL, shape=(8, 8), block_size=2),
    r"must broadcast to \(1, 3, 3\)": lambda: fmha.block_mask(
        np.ones((2, 2), bool), shape=(9, 9), block_size=4
    ),
    "no number below 1": lambda: fmha.block_mask(np.ones((2, 2), bool), block_size=0),
    "must be an int or a pair": lambda: fmha.block_mask(np.ones((2, 2), bool), block_size=1.5),
    "mask must be boolean": lambda: fmha.block_mask(np.ones((2, 2))),
    "comes from": fmha.BlockMask,
    "dropout_mask must be boolean": lambda: attend(dropout_mask=fmha.block_mask([[True]])),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=message.replace("|", r"\|")):
        ERRORS[message]()
