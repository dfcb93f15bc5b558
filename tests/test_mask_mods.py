"""What the ready-made predicates keep."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha._backends.flash.codegen.mask_mod import obstacle
from jax_cudnn_fmha._core.modifiers.tracing import trace_mask_mod
from tests.support.oracle import kept_by


def picture(predicate, tokens, example=0):
    assert obstacle(trace_mask_mod(predicate)[0]) is None
    rows = kept_by(predicate, (example + 1, 1, tokens, tokens))[example, 0]
    return " ".join("".join(".x"[int(x)] for x in row) for row in rows)


FORMS = [list, np.int64, np.uint8, jnp.int16]


@pytest.mark.parametrize("form", FORMS)
def test_integers_in_any_form(form):
    assert picture(mask_mods.prefix_lm(form([0, 2])), 3, 1) == "xx. xx. xxx"
    assert picture(mask_mods.shared_prefix(form([0, 1, 1, 2])), 4) == "x... xx.. xxx. x..x"
    spans = mask_mods.bidirectional_spans(form([[0] * 5, [1, 1, 2, 2, 0]]))
    assert picture(spans, 5, 1) == "xx... xx... xxxx. xxxx. xxxxx"
    assert picture(mask_mods.neighbourhood(form([4]), form([3])), 4) == "xxx. xxx. .xxx .xxx"


def test_pictures():
    assert picture(mask_mods.prefix_lm(-1), 2) == "x. xx"
    assert picture(mask_mods.chunked(2), 3) == "xx. xx. ..x"
    assert picture(mask_mods.shared_prefix([0, -1, 1, -1]), 4) == "x... .... x.x. ...."
    spans = mask_mods.bidirectional_spans([True, True, False, False, True, True])
    assert picture(spans, 6) == "xx.... xx.... xxx... xxxx.. xxxxxx xxxxxx"
    assert picture(mask_mods.neighbourhood(4, 2), 4) == "xx.. xx.. .xx. ..xx"
    assert picture(mask_mods.neighbourhood((2, 2), (9, 1)), 4) == "x.x. .x.x x.x. .x.x"
    assert picture(mask_mods.sliding_tile(3, 2, 2), 6) == "xxxx.. " * 4 + "..xxxx ..xxxx"
    parts = mask_mods.chunked(2), mask_mods.prefix_lm(0)
    assert picture(mask_mods.all_of(*parts), 3) == "x.. xx. ..x"
    assert picture(mask_mods.any_of(*parts), 3) == "xx. xx. xxx"
    assert (picture(mask_mods.all_of(), 1), picture(mask_mods.any_of(), 1)) == ("x", ".")


def test_a_neighbourhood_in_three_dimensions():
    kept = kept_by(mask_mods.neighbourhood((4, 5, 6), 3), (1, 120, 120)).reshape(4, 5, 6, 4, 5, 6)
    assert (kept.sum(axis=(3, 4, 5)) == 27).all()
    assert kept[0, 2, 5, :3, 1:4, 3:].all()


def examined(predicate):
    return fmha.block_mask(predicate, shape=(2, 1, 8, 8))


ERRORS = {
    "is for 6 tokens": lambda: examined(mask_mods.shared_prefix([0] * 6)),
    "is for 3 examples": lambda: examined(mask_mods.any_of(mask_mods.prefix_lm([1, 2, 3]))),
    "holds 12 tokens": lambda: examined(mask_mods.sliding_tile((2, 3), 1, 2)),
    "span_ids must have shape": lambda: mask_mods.bidirectional_spans(1),
    "answer_ids must be integer": lambda: mask_mods.shared_prefix([0.5]),
    "must fit int32": lambda: mask_mods.shared_prefix([2**40]),
    "chunk_size must be an int, with no number below 1": lambda: mask_mods.chunked(0),
    "one for each axis of shape": lambda: mask_mods.neighbourhood((2, 2, 2), (1, 1)),
    "each as an argument": lambda: mask_mods.all_of([mask_mods.chunked(2)]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
