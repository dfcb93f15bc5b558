"""The flash kernels under mask arrays and predicates, and the kernels that examine those."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.blockwise.block_mask import examine
from jax_cudnn_fmha._backends.flash.features import masks
from jax_cudnn_fmha._backends.flash.schedule import key_blocks, tables
from jax_cudnn_fmha._core.problem import Config, MaskSource
from tests.api.test_attention import BOTTOM_RIGHT
from tests.backends.flash.test_kernels import CAUSAL, check, draw
from tests.support.compare import random_mask
from tests.support.jaxprs import shapes
from tests.support.oracle import kept_by
from tests.support.predicates import COMPILED

pytestmark = pytest.mark.flash


def patchy(shape, seed=0):
    """With empty, partial and full tiles, and with empty rows and columns."""
    generator = np.random.default_rng(seed)
    levels = generator.choice([0, 0, 0.5, 1, 1], (*shape[:-2], *(-(-x // 128) for x in shape[-2:])))
    levels = np.repeat(np.repeat(levels, 128, -2), 128, -1)[..., : shape[-2], : shape[-1]]
    mask = generator.random(shape) < levels
    mask[..., 5:70, :] = mask[..., 7:9] = False
    return mask


def in_plain_jax(mask):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(examine, static_argnums=(0, 2))(
            Config(1.0), MaskSource(mask), mask.shape[2:]
        )


@pytest.mark.emulated("257-333", "200-400")
@pytest.mark.sanitized
@pytest.mark.parametrize(("t", "s"), [(1, 1), (1, 320), (300, 1), (257, 333), (200, 400), (70, 16)])
def test_packing_gives_what_plain_jax_does(t, s, compiler):
    mask = patchy((2, 3, t, s))
    packed, expected = jax.jit(lambda x: masks.pack(compiler, x))(mask), in_plain_jax(mask)
    np.testing.assert_array_equal(packed.kinds, expected.kinds)
    # Past the end of an axis, bits mean nothing.
    whole = np.pad(np.ones_like(mask), [(0, 0), (0, 0), (0, -t % 64), (0, -s % 64)])
    for name in "query_bits", "key_bits":
        ours, theirs, counts = (
            np.array(getattr(x, name)) for x in (packed, expected, in_plain_jax(whole))
        )
        np.testing.assert_array_equal(ours & counts, theirs & counts)


@pytest.mark.parametrize("name", COMPILED)
def test_classifying_gives_what_plain_jax_does(name):
    shape = 2, 3, 333, 400
    examining = jax.jit(lambda: fmha.block_mask(COMPILED[name], shape=shape))
    assert "flash_classify" in examining.lower().as_text()
    expected = in_plain_jax(kept_by(COMPILED[name], shape)).kinds
    np.testing.assert_array_equal(
        np.broadcast_to(jax.tree.leaves(examining())[0], expected.shape), expected
    )


@pytest.mark.emulated("apart-mask_mod-128-128", slow=True)
@pytest.mark.emulated("summed-mask-64-64")
@pytest.mark.sanitized
@pytest.mark.parametrize(("d", "dv"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("form", ["mask", "mask_mod"])
def test_each_tile_size_with_a_mask_for_each_head_and_padding(form, d, dv, parts):
    options = {
        "query_seq_lengths": np.int32([333, 200]),
        "key_value_seq_lengths": np.int32([300, 450]),
    }
    options[form] = patchy((2, 4, 333, 450)) if form == "mask" else COMPILED["a table"]
    check(*draw(t=333, s=450, k=2, d=d, dv=dv), **options, more_grids=True)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    "shape", [(2, 1, 1, 400), (1, 4, 300, 1), (1, 1, 300, 400), (2, 4, 1, 1)], ids=str
)
def test_broadcast_shapes(shape):
    mask = patchy(shape, 3) if shape[2:] != (1, 1) else random_mask(shape)
    check(*draw(t=300, s=400, k=2), mask=mask, **CAUSAL, **BOTTOM_RIGHT, more_grids=True)


@pytest.mark.parametrize("place", [(0, 0), (63, 64), (127, 128), (299, 0), (0, 299), (200, 127)])
def test_a_mask_that_differs_from_a_band_in_one_entry(place):
    query, key, value = draw(b=1, t=300, n=1)
    # This entry then outweighs the rest of its row.
    query[0, place[0]] = key[0, place[1]] / 2
    mask = np.tri(300, dtype=bool)
    mask[place] ^= True
    check(query, key, value, mask=mask, more_grids=True)


@pytest.mark.parametrize("splits", [1, 2, 6])
def test_a_mask_for_each_head_of_a_split_group(splits, monkeypatch):
    monkeypatch.setattr(
        key_blocks, "choose_key_work", lambda *_, **__: key_blocks.KeyWork(splits, False)
    )
    jax.clear_caches()
    check(*draw(b=1, t=900, n=12, k=2), mask=patchy((12, 900, 900)), local_window_size=(600, 90))


@pytest.mark.emulated("summed-640-*", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("t", [640, 768, 4400])
def test_rows_that_are_folded_at_run_time(t, by_head, parts, monkeypatch):
    monkeypatch.setattr(key_blocks, "choose_key_work", lambda *_, **__: key_blocks.KeyWork(1, True))
    monkeypatch.setattr(tables, "_folds", lambda counts: jnp.arange(2).reshape(2, 1, 1) == 0)
    mask = patchy((2, 2 if by_head else 1, t, 300 if t > 1000 else t))
    check(*draw(t=t, s=mask.shape[-1], n=2, k=1, d=64), mask=mask, more_grids=True)


@pytest.mark.parametrize("name", ["dilated by head", "by distance", "chosen blocks", "points"])
def test_more_tasks_than_sms_and_more_tiles_than_a_word_has_bits(name, parts):
    options = {"mask_mod": COMPILED[name], "deterministic_grad": name == "points"}
    check(
        *draw(b=1, t=130, s=4500, n=4, k=4 if name == "points" else 2, d=64),
        **options,
        more_grids=True,
    )
    check(*draw(b=3, t=300, n=16, d=64), **options, more_grids=True)


def test_many_short_rows_that_are_not_ranked(parts):
    check(*draw(b=1100, t=70, n=1, d=32), mask=random_mask((1100, 1, 1, 70)), more_grids=True)


@pytest.mark.gpu
def test_layers_share_one_examination_and_have_no_branch():
    def loss(x, mask):
        for _ in range(3):
            x = fmha.dot_product_attention(x, x, x, mask=mask, mask_mod=COMPILED["by distance"])
        return x.sum(dtype=jnp.float32)

    arguments = shapes(t=512)[0], jax.ShapeDtypeStruct((512, 512), bool)
    text = jax.jit(jax.grad(loss)).lower(*arguments).compile().as_text()
    calls = [x for x in text.splitlines() if "custom_call_target" in x]
    for kernel, count in {"pack": 1, "classify": 1, "forward": 3}.items():
        assert sum(bool(re.search(f"22flash_{kernel}", x)) for x in calls) == count
    assert "conditional(" not in text and "while(" not in text


def test_the_rewriter_hides_nan_in_a_masked_key():
    def model(query, key, value, keep):
        scores = jnp.where(keep, jnp.einsum("btnd,bsnd->bnts", query, key) / 8, -1e9)
        return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), value)

    (query, key, value), keep = draw(d=64), np.arange(64) != 5
    key[:, 5] = np.nan
    actual, expected = (
        jax.jit(f)(query, key, value, keep) for f in (fmha.fuse_attention(model), model)
    )
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=0.03, equal_nan=False)
