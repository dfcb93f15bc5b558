"""Long rows, whose tables have a span or a few diagonals in place of every tile."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha._backends.flash.specs import features
from jax_cudnn_fmha._backends.flash.tiling import Tile
from jax_cudnn_fmha._core.block_mask import EMPTY, FULL, kinds_of
from jax_cudnn_fmha._ops import examination
from tests.backends.flash.test_compiling import check_compiling, plans_of
from tests.backends.flash.test_schedule import built, tiles_of
from tests.ops.test_sharded_sequence import SEQUENCE, check_on, documents
from tests.support.cards import H100
from tests.support.compare import check, draw, normal, random_mask
from tests.support.oracle import keep_mask, kept_by
from tests.support.smooth import check_derivative, jvp

# Part of the key of JAX's caches, so that no program crosses to other tests.
_ALL_ARE_LONG = jax.make_user_context(default_value=False)


@pytest.fixture
def long(monkeypatch):
    monkeypatch.setattr(features, "MANY_SCORES", 0)
    monkeypatch.setattr(examination, "_MANY_BLOCKS", 0)
    monkeypatch.setattr(examination, "_NARROW", 0.5)
    with _ALL_ARE_LONG(True):
        yield


def unruly_ids(t):
    """Documents in any numbering with padding between them, and ids that come back."""
    numbers = np.random.default_rng(0).permutation(t).astype(np.int32)
    ids = np.stack([numbers[np.arange(t) * 7 // (2 * t)], documents(t, t / 9)[0] % 4 - 1])
    ids[0, t // 2 :][: t // 9] = -1
    return ids


@pytest.mark.parametrize("owns_keys", [False, True])
def test_spans_hold_all_that_ids_keep_and_no_more_for_whole_documents(owns_keys, long):
    ids, tile = np.concatenate([unruly_ids(130), 99 - documents(130, 15)]), Tile(4, 2)
    options = {"segment_ids": (ids[:, :90], ids), "query_seq_lengths": np.int32([90, 55, 90])}
    found = built(options, tile, owns_keys, b=3, t=90, s=130, n=1)
    masks = keep_mask((3,), 90, 130, options)[:, 0]
    for example, mask in enumerate(masks.swapaxes(1, 2) if owns_keys else masks):
        first, tiles, first_full, full_tiles, has_padding = found["spans"][example].T[..., None]
        kept, is_padded = tiles_of(mask, tile), (found["column_ids"][example] < 0).any(axis=1)
        place = np.arange(kept.shape[1]) - first
        visited = (place >= 0) & (place < tiles)
        is_full = visited & (place >= first_full) & (place < first_full + full_tiles)
        assert (visited >= kept.any(axis=-1)).all() and (is_full <= kept.all(axis=-1)).all()
        of_keys = found["row_ids"][example] < 0 if owns_keys else visited & is_padded
        np.testing.assert_array_equal(has_padding[:, 0], of_keys.any(axis=1))
        if example == 2:
            np.testing.assert_array_equal(visited, kept.any(axis=-1))
            np.testing.assert_array_equal(is_full, kept.all(axis=-1))


def by_head(batch, head, q, kv):
    return (q + kv) % (head + 2) != batch


RULES = {
    "chunks": mask_mods.chunked(150),
    "line": mask_mods.neighbourhood(600, 65),
    "image": mask_mods.neighbourhood((20, 30), (5, 7)),
    "tiles": mask_mods.sliding_tile((10, 2), 2, 30),
    "either": mask_mods.any_of(mask_mods.chunked(7), mask_mods.neighbourhood(600, 129)),
    "both": mask_mods.all_of(by_head, mask_mods.chunked(200)),
}


@pytest.mark.parametrize("name", RULES)
def test_the_diagonals_hold_all_that_a_ready_made_mask_keeps(name, long):
    shape = 2, 2, 600, 600
    mask, kept = fmha.block_mask(RULES[name], shape=shape), kept_by(RULES[name], shape)
    # A grid's reach counts the whole of each line that its window touches.
    furthest = abs(np.subtract(*np.nonzero(kept)[2:])).max()
    assert furthest <= RULES[name].reach == (5 * 30 - 1 if name == "image" else furthest)
    blocks, expected = mask.tree_flatten()[0].blocks, np.array(kinds_of(kept, (1, 1), shape[2:]))
    assert blocks.diagonals.shape[-1] == 2 * math.ceil(RULES[name].reach / 64) + 3
    kinds = jax.jit(lambda x: x.at(*jnp.indices((10, 10))))(blocks)
    np.testing.assert_array_equal(np.broadcast_to(kinds, expected.shape), expected)
    assert mask.density == pytest.approx((expected != EMPTY).mean())


def test_the_picture_shows_the_diagonals(long):
    picture = str(fmha.block_mask(mask_mods.chunked(64), shape=(192, 192))).splitlines()
    assert picture[1:4] == ["██· ·", "· ██·", "· · ██"]


def test_diagonals_combine_with_other_block_masks(long):
    def blocks_of(rule):
        return fmha.block_mask(rule, shape=(512, 512)).tree_flatten()[0].blocks

    rules = mask_mods.chunked(256), mask_mods.chunked(128), lambda b, h, q, kv: kv // 64 <= q // 64
    wide, narrow, lower = map(blocks_of, rules)
    kinds = wide.within(lower).within(narrow).at(*jnp.indices((8, 8)))[0]
    np.testing.assert_array_equal(kinds, FULL * np.kron(np.eye(4), np.tri(2)))


LENGTHS = {"query_seq_lengths": np.int32([600, 430]), "key_value_seq_lengths": np.int32([590, 600])}
CASES = {
    "ids": {"segment_ids": unruly_ids(600)},
    "causal ids": {"segment_ids": unruly_ids(600), "is_causal": True, **LENGTHS},
    "chunks": {"mask_mod": RULES["chunks"], "is_causal": True},
    "everything": {
        "mask_mod": RULES["both"],
        "mask": random_mask((2, 1, 1, 600)),
        "segment_ids": unruly_ids(600),
        **LENGTHS,
    },
    "window": {"mask_mod": by_head, "local_window_size": (70, 3)},
    "moved window": {
        "mask_mod": by_head,
        "local_window_size": (70, 3),
        "causal_alignment": "bottom_right",
        **LENGTHS,
    },
}


@pytest.mark.flash
@pytest.mark.emulated("summed-64-causal ids", "apart-64-everything", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("d", [64, 128])
def test_the_kernels_walk_the_spans(d, name, parts, long):
    check(*draw(t=600, n=2, k=1, d=d), **CASES[name], implementation="flash", more_grids=True)


@pytest.mark.flash
@pytest.mark.parametrize("name", ["causal ids", "everything"])
@pytest.mark.parametrize(
    "kernel", ["bias", "tangent", pytest.param("wide", marks=pytest.mark.hopper)]
)
def test_so_do_the_other_kernels(kernel, name, long):
    arrays = draw(t=600, n=2, k=1, d=320 if kernel == "wide" else 64)
    options = CASES[name] | {"implementation": "flash"}
    if kernel == "tangent":
        check_derivative(jvp, *arrays, floor=0.05, **options)
    else:
        bias = normal((1, 2, 600, 600), jnp.bfloat16) if kernel == "bias" else None
        check(*arrays, bias, **options, more_grids=True)


@pytest.mark.flash
def test_a_rule_that_cuts_the_full_blocks_of_another(long):
    def attention(*arrays, mask_mod, **options):
        mask = fmha.block_mask(by_head, shape=(2, 2, 600, 600))
        return fmha.dot_product_attention(*arrays, mask=mask, mask_mod=RULES["chunks"], **options)

    both = mask_mods.all_of(by_head, RULES["chunks"])
    check(*draw(t=600, n=2, d=64), attention=attention, mask_mod=both, implementation="flash")


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(("kind", "is_causal"), [("explicit", True), ("auto", False)])
def test_each_shard_of_a_sequence_gets_its_part_of_the_diagonals(kind, is_causal, long):
    options = {"mask_mod": RULES["both"], "is_causal": is_causal}
    check_on(kind, {"x": 2}, (SEQUENCE, SEQUENCE), draw(b=1, t=1024, n=2, k=1, d=16), **options)


MILLION = 2**20
LONG = {
    "ids": {"has_ids": True, "d": 64},
    "chunks and ids": {"has_ids": True, "mask_mod": mask_mods.chunked(8192), "is_causal": True},
}


@pytest.mark.parametrize("name", LONG)
def test_the_tables_grow_with_the_length(name):
    def entries(tokens):
        plans = plans_of(H100, t=tokens, n=1, k=1, **LONG[name])[:2]
        return sum(x.size for plan in plans for x in plan.inputs.values())

    assert entries(16 * MILLION) <= 16.01 * entries(MILLION)


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG)
def test_their_kernels_compile_well(compiler, name):
    check_compiling(plans_of(compiler, t=MILLION, **LONG[name]), compiler)
