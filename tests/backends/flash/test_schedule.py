"""The band, the order of work and the tables of tiles, as Python and XLA work them out."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_fmha._api.attention import DEFAULTS, reduce_arguments
from jax_cudnn_fmha._api.masks import with_examined_array
from jax_cudnn_fmha._backends.flash.heuristics.choice import backward_kernels, forward_kernel
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.key_blocks import choose_key_work
from jax_cudnn_fmha._backends.flash.schedule.order import Band, Schedule, band_of
from jax_cudnn_fmha._backends.flash.tiling import Tile
from jax_cudnn_fmha._core.problem import Config, Lengths, MaskBlocks, Operands, Sizes
from tests.backends.flash.test_masks import patchy
from tests.support.cards import A100, H100
from tests.support.compare import draw
from tests.support.jaxprs import shapes
from tests.support.oracle import keep_mask


def kept(band):
    distance = np.arange(band.columns) - np.arange(band.rows)[:, None]
    return (band.low <= distance) & (distance <= band.high)


def tiles_of(mask, tile):
    """[row tiles, column tiles, entries]."""
    mask = np.pad(mask, [(0, -size % x) for size, x in zip(mask.shape, tile, strict=True)])
    mask = mask.reshape(-1, tile.rows, mask.shape[1] // tile.columns, tile.columns)
    return mask.swapaxes(1, 2).reshape(len(mask), mask.shape[2], -1)


@pytest.mark.parametrize(("t", "s"), [(1, 9), (9, 1), (13, 30), (30, 13), (16, 16)])
@pytest.mark.parametrize("alignment", ["top_left", "bottom_right"])
def test_the_band_keeps_what_the_oracle_does_and_counts_its_tiles(t, s, alignment):
    for window in itertools.product([None, 0, 5, 100], repeat=2):
        config = Config(1.0, *window, bottom_right=alignment == "bottom_right")
        band = band_of(config, Sizes(1, t, s, 1, 1, 8, 8))
        options = {"local_window_size": window, "causal_alignment": alignment}
        expected = keep_mask((), t, s, options).reshape(t, s)
        for own, mask in (band, expected), (band.transposed(), expected.T):
            np.testing.assert_array_equal(kept(own), mask)
            seen = tiles_of(mask, Tile(4, 3)).any(axis=-1).sum(axis=1)
            np.testing.assert_array_equal(own.tile_counts(Tile(4, 3)), seen)


def built(options, tile, owns_keys, members=1, **sizes):
    @jax.jit
    def build(arrays, run_time):
        given = dict(zip(("query", "key", "value"), arrays, strict=True), **run_time)
        config, operands, *_ = reduce_arguments(DEFAULTS | options | given)
        operands, band = with_examined_array(config, operands), band_of(config, operands.sizes)
        band, heads = band.transposed() if owns_keys else band, operands.sizes.n // members
        schedule = Schedule(band, tile, operands.sizes.b, heads, 1, 1, members=members)
        return tables.build(8, config, operands, schedule, owns_keys)

    run_time = {name: options[name] for name in ("segment_ids", "mask") if name in options}
    return jax.device_get(build(draw(**sizes, d=1), run_time))


def unpacked(words, count):
    """The three flags, each [..., count]."""
    columns = np.arange(count)
    return np.moveaxis(np.int64(words[..., columns // 32, :]) >> columns[:, None] % 32 & 1, -1, 0)


@pytest.mark.parametrize(("owns_keys", "dtype"), [(False, "i1"), (True, "i4"), (False, "u4")])
def test_the_tables_skip_no_score_and_trust_no_mixed_tile(owns_keys, dtype):
    ids = np.stack([np.arange(130) // 17, np.arange(130) % 7 - 1, 5 - np.arange(130) // 20])
    ids, tile = ids.astype(dtype), Tile(4, 2)
    options = {
        "segment_ids": (ids[:, :90], ids),
        "query_seq_lengths": np.int32([90, 55, 90]),
        "local_window_size": (50, 3),
    }
    found = built(options, tile, owns_keys, b=3, t=90, s=130, n=1)
    masks = keep_mask((3,), 90, 130, options)[:, 0]
    for example, mask in enumerate(masks.swapaxes(1, 2) if owns_keys else masks):
        needed = tiles_of(mask, tile).any(axis=-1)
        visited, mixed, padded = unpacked(found["bits"][example, 0], needed.shape[1])
        assert (visited >= needed).all() and (example > 0 or visited.sum() <= needed.sum() + 9)
        np.testing.assert_array_equal(visited.sum(axis=1), found["counts"][example, 0])

        row_ids, column_ids = (found[x][example] for x in ("row_ids", "column_ids"))
        same = row_ids.reshape(-1, 1) == column_ids.ravel()
        np.testing.assert_array_equal(mixed, ~tiles_of(same, tile).all(axis=-1))
        if owns_keys:
            assert (padded >= (row_ids < 0).any(axis=1, keepdims=True)).all()
        else:
            np.testing.assert_array_equal(padded[0], (column_ids < 0).any(axis=1))
        _, _, low, high = found["bands"][example]
        in_band = kept(Band(*same.shape, low, high))
        np.testing.assert_array_equal((same & in_band)[: len(mask), : mask.shape[1]], mask)

    assert sorted(found["ranked"]) == [*range(found["counts"].size)]
    counts = np.maximum(found["counts"].ravel()[found["ranked"]], 8)
    assert (counts < 2 * np.minimum.accumulate(counts)).all()


@pytest.mark.parametrize(
    ("owns_keys", "members", "tile"), [(False, 1, Tile(192, 128)), (True, 2, Tile(128, 32))]
)
def test_the_tables_visit_what_a_mask_keeps(owns_keys, members, tile):
    mask = patchy((2, 4, 700, 640))
    found = built({"mask": mask}, tile, owns_keys, members, b=2, t=700, s=640, n=4)
    for example, head in np.ndindex(2, 4):
        own = mask[example, head].T if owns_keys else mask[example, head]
        keeps, hides = (tiles_of(x, tile).any(axis=-1) for x in (own, ~own))
        flags = unpacked(found["bits"][example, head // members], keeps.shape[1] * members)
        visited, mixed, _ = flags[..., head % members :: members]
        # Half a cell counts as the whole.
        assert (visited >= keeps).all() and visited.sum() <= keeps.sum() * 1.2**owns_keys
        assert (mixed >= hides).all() and mixed.sum() <= hides.sum() * 1.2**owns_keys
        assert (flags[0].sum(axis=1) == found["counts"][example, head // members]).all()


def ranked(counts, **options):
    batch, heads, rows = counts.shape
    schedule = Schedule(Band(rows, 1, 0, 0), Tile(1, 1), batch, heads, 1, 1, **options)
    return np.array(tables._by_deadline(jnp.asarray(counts), schedule, sms=8))


def test_short_rows_stay_beside_their_neighbours_until_the_last_waves():
    counts = jnp.int32([2, 9, 40, 1, 5, 16, 1, 3, 12, 6])
    assert tables._by_length(counts, rows_at_once=1).tolist() == [2, 5, 0, 1, 3, 4, 8, 9, 7, 6]


def test_heads_stay_together_but_long_tasks_start_in_time():
    counts = np.ones((1, 40, 10), np.int32)
    counts[..., 0] = 30
    order = ranked(counts, may_fold=True) / 2
    assert order[:200].tolist() == [*range(200)] and sorted(order) == [*range(400)]
    ends = np.zeros(8)
    for task in np.int32(order):
        ends[ends.argmin()] += counts.ravel()[task] + 1
    assert np.ptp(ends) <= 2


@pytest.mark.parametrize("owns_keys", [False, True])
def test_many_short_pieces_stay_in_their_order(owns_keys):
    options = {"mask": patchy((600, 1, 1, 128))}
    found = built(options, Tile(64, 64), owns_keys, b=600, t=128, s=128, n=2)
    # Key-stationary blocks rank each head, in even entries.
    assert found["ranked"].tolist() == [*(range(0, 4800, 2) if owns_keys else range(1200))]


def test_only_heads_whose_rows_form_a_ramp_are_folded():
    counts = np.int32([[[9, 7, 5, 3, 1], [4, 4, 4, 4, 4], [9, 1, 1, 1, 1]]])
    entries = ranked(counts, may_fold=True)
    assert sorted(entries[:-2]) == [1, 3, 5, *range(10, 30, 2)] and (entries[-2:] == -1).all()
    assert sorted(ranked(counts)) == [*range(0, 30, 2)]


@pytest.mark.parametrize("section_heads", [1, 4, 20])
@pytest.mark.parametrize("last_heads", [0, 7, 1000])
def test_the_last_section_is_never_empty(section_heads, last_heads):
    schedule = Schedule(Band(64, 64, 0, 0), Tile(1, 1), 3, 20, section_heads, last_heads)
    assert 0 <= schedule.last_section * section_heads < 3 * 20


def blocks(key_heads, group, tokens, left):
    counts = Band(tokens, tokens, -left, 0).transposed().tile_counts(Tile(128, 64))
    return choose_key_work(key_heads, group, counts, sms=132, may_fold=True)


def test_a_group_is_split_only_where_sms_would_idle():
    assert blocks(16, 4, 8192, 8192).splits == blocks(1, 1, 8192, 8192).splits == 1
    assert blocks(1, 16, 8192, 8192).splits >= 4


def test_causal_rows_are_paired_where_they_fill_the_gpu():
    assert blocks(16, 4, 8192, 8192).folded
    assert not blocks(16, 4, 8192, 1023).folded and not blocks(2, 1, 1024, 1024).folded


@pytest.mark.parametrize(
    ("options", "has_lengths", "uses_semaphore"),
    [
        ({}, False, True),
        ({"right": 0}, False, True),
        ({"left": 8191}, False, True),
        ({"left": 8190}, False, False),
        ({}, True, False),
    ],
)
def test_sums_are_deterministic_only_under_a_semaphore(options, has_lengths, uses_semaphore):
    lengths = Lengths(np.int32([9]), np.int32([9])) if has_lengths else None
    operands = Operands(*shapes(b=1, t=8192), lengths=lengths)
    first, *rest = backward_kernels(H100, Config(0.1, deterministic=True, **options), operands)
    assert first.spec.uses_semaphore == uses_semaphore == (not rest)


@pytest.mark.parametrize("gpu", [H100, A100], ids=["hopper", "portable"])
@pytest.mark.parametrize("has_bits", [False, True])
def test_every_chosen_kernel_fits_shared_memory(has_bits, gpu):
    block_mask = MaskBlocks(*np.zeros((3, 1, 1, 1, 1))) if has_bits else None
    for d, dv, t in itertools.product(
        [16, 64, 128, 192, 256], [16, 64, 128, 192, 256], [192, 4096]
    ):
        problem = gpu, Config(0.1), Operands(*shapes(t=t, d=d, dv=dv), block_mask=block_mask)
        for *_, spec, tiling in forward_kernel(*problem), *backward_kernels(*problem):
            if gpu is A100:
                assert tiling.shared_bytes <= 99 * 1024
            else:
                assert tiling.stages >= 2
                assert tiling.staging_panels == 2 or not spec.sums_dq
