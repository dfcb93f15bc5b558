"""Dense masks with structure: found on the device or at trace time, and never found wrongly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api import attention
from jax_cudnn_fmha._backends.cudnn import kernel
from jax_cudnn_fmha._backends.cudnn.adapters import masks
from tests.api.test_packing import FULL, MANY, PADDED, RETURNING, TINY
from tests.support import oracle
from tests.support.branches import watching_branches
from tests.support.compare import check, check_function, draw, normal, random_mask

T = 320


def made_of(t=T, s=T, **options):
    return oracle.keep_mask((2,), t, s, options)


def flipped(mask, *position):
    mask = mask.copy()
    mask[position] ^= True
    return mask


CAUSAL, WINDOW, BAND = (made_of(local_window_size=x) for x in ((None, 0), (40, 0), (5, 9)))
DOCUMENTS = made_of(segment_ids=FULL)
LEFT = (np.arange(T) >= np.array([[0], [77]]))[:, None, None, :]
RIGHT = (np.arange(T) < np.array([[200], [T]]))[:, None, None, :]

STRUCTURED = {
    "all true": (made_of(), "ragged"),
    "causal": (CAUSAL, "band"),
    "window": (WINDOW, "bias"),
    "left bound alone": (made_of(local_window_size=(17, None)), "bias"),
    "two-sided window": (BAND, "bias"),
    "all false": (~made_of(), "ragged"),
    "left padding": (made_of() & LEFT, "ragged"),
    "right padding": (made_of() & RIGHT & RIGHT.mT, "ragged"),
    "causal, left padding": (CAUSAL & LEFT, "ragged"),
    "window, right padding": (WINDOW & RIGHT, "bias"),
    "two-sided window, padding": (BAND & LEFT & LEFT.mT & RIGHT, "bias"),
    "documents": (DOCUMENTS, "ragged"),
    "causal documents": (CAUSAL & made_of(segment_ids=MANY), "ragged"),
    "everything": (WINDOW & made_of(segment_ids=PADDED) & RIGHT, "bias"),
    "tiny documents": (made_of(segment_ids=TINY), "bias"),
    "returning documents": (made_of(segment_ids=RETURNING), "bias"),
    "random": (random_mask((2, 1, T, T)), "bias"),
    "a hole": (flipped(CAUSAL, 1, 0, 200, 50), "bias"),
    "one key of the future": (flipped(CAUSAL, 0, 0, 100, 101), "bias"),
    "no diagonal in one row": (flipped(CAUSAL, 1, 0, 9, 9), "bias"),
    "a window one key wider": (flipped(WINDOW, 1, 0, 300, 259), "bias"),
    "a window one key narrower": (flipped(WINDOW, 0, 0, 300, 260), "bias"),
    "a key of the next document": (flipped(DOCUMENTS, 1, 0, 191, 192), "bias"),
    "a key of the last document": (flipped(DOCUMENTS, 1, 0, 192, 191), "bias"),
    "an empty row": (CAUSAL & (np.arange(T) != 50)[:, None], "bias"),
    "two windows": (np.stack([WINDOW[0], CAUSAL[0]]), "bias"),
}


def both_passes(branch):
    return {"ragged", branch} if branch == "spread" else {branch}


@pytest.fixture(autouse=True)
def _examine_small_masks(monkeypatch):
    monkeypatch.setattr(masks, "FEWEST_SCORES", 0)


@pytest.mark.sanitized
def test_one_program_takes_the_right_branch_for_each_mask():
    arrays, options = draw(t=T, k=2), {"return_residual": True, "implementation": "cudnn"}
    function = functools.partial(fmha.dot_product_attention, **options)
    with watching_branches() as taken:
        for name, (mask, branch) in STRUCTURED.items():
            check_function(function, arrays, options | {"mask": mask}, {"mask": mask})
            jax.effects_barrier()
            assert set(taken) == both_passes(branch), name
            taken.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "options", "branch"),
    [
        (LEFT, {"is_causal": True}, "ragged"),
        (CAUSAL[0, 0], {"key_value_seq_lengths": np.int32([0, 99])}, "ragged"),
        (DOCUMENTS, {"query_seq_lengths": np.int32([300, 99])}, "ragged"),
        (CAUSAL, {"segment_ids": PADDED}, "ragged"),
        (made_of(), {"dropout_rate": 0.5, "dropout_mask": random_mask((T, T))}, "band"),
        (CAUSAL, {"local_window_size": (40, 40)}, "band"),
        (CAUSAL & DOCUMENTS & RIGHT, {"local_window_size": (40, 0)}, "ragged"),
        (LEFT & LEFT.mT & RIGHT, {"local_window_size": (5, 9)}, "spread"),
        (WINDOW, {"local_window_size": (41, 0)}, "bias"),
        (DOCUMENTS & CAUSAL, {"dropout_rate": 0.1, "dropout_rng": np.uint32([1, 2])}, "ragged"),
        (DOCUMENTS, {"bias": normal((4, T, T))}, "bias"),
        (np.repeat(CAUSAL, 4, axis=1), {}, "band"),
        (np.concatenate([CAUSAL] * 3 + [WINDOW], axis=1), {}, "bias"),
        (made_of(t=100, is_causal=True), {}, "band"),
        (made_of(t=100, is_causal=True, causal_alignment="bottom_right"), {}, "bias"),
        (made_of(s=100, is_causal=True), {}, "ragged"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_with_other_shapes_and_options(mask, options, branch):
    t, s = (T, T) if mask.shape[-2] == 1 else mask.shape[-2:]
    with watching_branches() as taken:
        check(*draw(t=t, s=s, k=2), mask=mask, **options, implementation="cudnn")
    assert set(taken) == both_passes(branch)


def test_beside_a_bias_a_causal_mask_still_becomes_a_band(monkeypatch):
    bounds, inputs = set(), kernel._program_inputs

    def noting(pass_name, config, operands):
        jax.debug.callback(lambda _: bounds.add(config.right), operands.query.ravel()[0])
        return inputs(pass_name, config, operands)

    monkeypatch.setattr(kernel, "_program_inputs", noting)
    jax.clear_caches()
    check(*draw(t=T), normal((4, T, T)), mask=CAUSAL, implementation="cudnn")
    jax.effects_barrier()
    assert bounds == {0}


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.parametrize("band", [{}, {"local_window_size": (60, 3)}], ids=["alone", "with a band"])
def test_a_constant_mask_is_reduced_to_the_same_meaning(monkeypatch, name, band):
    mask, _ = STRUCTURED[name]
    monkeypatch.setattr(attention, "run", lambda *arguments: arguments)
    config, operands, *_ = fmha.dot_product_attention(*draw(t=T, d=8), mask=mask, **band)
    ids = None if operands.segment_ids is None else np.asarray(operands.segment_ids.query)
    reduced = made_of(local_window_size=(config.left, config.right), segment_ids=ids)
    reduced &= True if operands.mask is None else np.asarray(operands.mask)
    np.testing.assert_array_equal(reduced, mask & made_of(**band))

    if name in (
        "all true",
        "causal",
        "window",
        "two-sided window",
        "documents",
        "causal documents",
    ):
        assert operands.mask is None
    assert config.examine_mask == (name not in ("random", "a hole", "returning documents"))


def test_a_closed_over_bottom_right_mask_needs_no_run_time_choice():
    mask = jnp.asarray(made_of(t=100, is_causal=True, causal_alignment="bottom_right")[0, 0])
    arrays = draw(t=100, s=T)
    function = functools.partial(fmha.dot_product_attention, mask=mask, implementation="cudnn")
    with watching_branches() as taken:
        check_function(function, arrays, {"mask": np.asarray(mask)})
    assert taken == ["band", "band"]
