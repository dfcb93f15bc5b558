"""Constant masks with structure, which is found at trace time, and never found wrongly."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api import attention
from tests.api.test_packing import FULL, MANY, PADDED, RETURNING, TINY
from tests.support import oracle
from tests.support.branches import watching_branches
from tests.support.compare import check_function, draw, random_mask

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
    "all true": made_of(),
    "causal": CAUSAL,
    "window": WINDOW,
    "left bound alone": made_of(local_window_size=(17, None)),
    "two-sided window": BAND,
    "all false": ~made_of(),
    "left padding": made_of() & LEFT,
    "right padding": made_of() & RIGHT & RIGHT.mT,
    "causal, left padding": CAUSAL & LEFT,
    "window, right padding": WINDOW & RIGHT,
    "two-sided window, padding": BAND & LEFT & LEFT.mT & RIGHT,
    "documents": DOCUMENTS,
    "causal documents": CAUSAL & made_of(segment_ids=MANY),
    "everything": WINDOW & made_of(segment_ids=PADDED) & RIGHT,
    "tiny documents": made_of(segment_ids=TINY),
    "returning documents": made_of(segment_ids=RETURNING),
    "random": random_mask((2, 1, T, T)),
    "a hole": flipped(CAUSAL, 1, 0, 200, 50),
    "one key of the future": flipped(CAUSAL, 0, 0, 100, 101),
    "no diagonal in one row": flipped(CAUSAL, 1, 0, 9, 9),
    "a window one key wider": flipped(WINDOW, 1, 0, 300, 259),
    "a window one key narrower": flipped(WINDOW, 0, 0, 300, 260),
    "a key of the next document": flipped(DOCUMENTS, 1, 0, 191, 192),
    "a key of the last document": flipped(DOCUMENTS, 1, 0, 192, 191),
    "an empty row": CAUSAL & (np.arange(T) != 50)[:, None],
    "two windows": np.stack([WINDOW[0], CAUSAL[0]]),
}


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.parametrize("band", [{}, {"local_window_size": (60, 3)}], ids=["alone", "with a band"])
def test_a_constant_mask_is_reduced_to_the_same_meaning(monkeypatch, name, band):
    mask = STRUCTURED[name]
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


def test_a_closed_over_bottom_right_mask_becomes_a_band():
    mask = jnp.asarray(made_of(t=100, is_causal=True, causal_alignment="bottom_right")[0, 0])
    arrays = draw(t=100, s=T)
    function = functools.partial(fmha.dot_product_attention, mask=mask, implementation="cudnn")
    with watching_branches() as taken:
        check_function(function, arrays, {"mask": np.asarray(mask)})
    assert taken == ["band", "band"]
