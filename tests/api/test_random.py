"""Drawn combinations of shapes, dtypes and options against the oracle. `--long` draws many more."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.conftest import exceeds_portable_kernels, runs_a_sample
from tests.support.caches import NEWEST, check_decoding, check_paged, check_ragged, tree
from tests.support.compare import EXACT_RATE, check, draw, normal, random_mask
from tests.support.modifiers import LEARNED, SLOPES
from tests.support.oracle import keep_mask
from tests.support.predicates import drawn_predicate
from tests.support.processes import python
from tests.support.smooth import TOLERANCES, check_derivative, jvp

QUICK = {
    "flash": 4,
    "flash_masks": 2,
    "flash_scores": 2,
    "flash_float32": 2,
    "flash_accurate": 1,
    "flash_tangents": 2,
    "flash_serving": 2,
    "flash_formats": 2,
    "flash_wide": 2,
    "cudnn": 4,
    "xla": 1,
    "caches": 1,
    "one_query": 1,
}
# A single query runs on another of cuDNN's forward kernels, and few of the other cases have one.
LONG = {
    "flash": 24,
    "flash_masks": 16,
    "flash_scores": 24,
    "flash_float32": 12,
    "flash_accurate": 4,
    "flash_tangents": 12,
    "flash_serving": 12,
    "flash_formats": 12,
    "flash_wide": 12,
    "cudnn": 27,
    "xla": 1,
    "caches": 4,
    "one_query": 4,
}
CASES_PER_SHARD = 12
SAMPLED_CASES_PER_SHARD = 5


def pytest_generate_tests(metafunc):
    if "shard" not in metafunc.fixturenames:
        return
    counts = LONG if metafunc.config.option.long else QUICK
    shards = [(kind, shard) for kind, count in counts.items() for shard in range(count)]
    shards = [pytest.param(*x, marks=[pytest.mark.flash] * ("flash" in x[0])) for x in shards]
    metafunc.parametrize(("kind", "shard"), shards)


class Dice:
    """Built on `random()` alone, the one method whose sequence Python promises to keep."""

    def __init__(self, seed):
        self._random = random.Random(seed).random

    def pick(self, *choices):
        return choices[int(self._random() * len(choices))]

    def either(self):
        return self.pick(False, True)

    def sometimes(self):
        return self.pick(False, False, True)

    def integer(self, low, high):
        """Both ends are included, and favoured, as are small values."""
        uniform, small = (low + int(self._random() ** x * (high - low + 1)) for x in (1, 3))
        return self.pick(low, high, *[uniform, small] * 4)


# Tile borders, and lengths at which shifting a band starts to pay.
EDGE_LENGTHS = 1, 2, 63, 64, 65, 128, 129, 192, 256, 600
TILE_EDGES = 1, 63, 64, 65, 127, 128, 129, 385
EDGE_HEAD_SIZES = 8, 64, 128, 192, 256


def length(dice):
    return dice.pick(dice.pick(*EDGE_LENGTHS), dice.integer(1, 700))


def head_size(dice):
    return dice.pick(dice.pick(*EDGE_HEAD_SIZES), dice.integer(1, 256))


def window(dice):
    return tuple(dice.pick(dice.integer(0, 4), dice.integer(0, 300), None) for _ in range(2))


def score_mod(score, batch, head, q_index, kv_index):
    # Steep slopes would leave rows with one key that counts, like dropout's in docs/api.md.
    distance = abs(q_index - kv_index).astype(jnp.float32)
    return score * (1 + batch.astype(jnp.float32) / 4) - SLOPES[head] * distance / 128


def score_shape(dice, full):
    return tuple(dice.pick(size, size, 1) for size in full)


def drawn_bias(dice, scores, dtype):
    bias = normal(score_shape(dice, scores), dtype)
    bias[~random_mask(bias.shape, seed=1)] = dice.pick(1.0, -np.inf, jnp.finfo(dtype).min)
    return {"bias": bias, "bias_grad": dice.either()}


def drawn_dropout(dice, kind, sizes, scores):
    if kind == "dropout_mask":
        return {"dropout_rate": EXACT_RATE, kind: random_mask(score_shape(dice, scores))}
    if kind and sizes["dv"] * 16 >= sizes["s"]:
        return {"dropout_rate": EXACT_RATE, kind: np.uint32([0, sizes["seed"]])}
    return {}


def attention_case(dice, queries=None, **fixed):
    batch = dice.pick((2,), (), (1,), (3,), (2, 2))
    k, group = dice.integer(1, 2), dice.integer(1, 3)
    t, d = queries or length(dice), head_size(dice)
    sizes = {
        "b": batch,
        "t": t,
        "s": dice.pick(length(dice), length(dice), t),
        "n": k * group,
        "k": k,
        "d": d,
        "dv": dice.pick(d, head_size(dice)),
        "dtype": dice.pick(jnp.bfloat16, jnp.float16),
        "seed": dice.integer(0, 99),
    } | fixed
    batch = sizes["b"]
    options = {
        "is_causal": dice.either(),
        "causal_alignment": dice.pick("bottom_right", "top_left"),
        "local_window_size": dice.pick(None, window(dice)),
        "scale": dice.pick(None, None, 0.05, -0.1),
        "return_residual": dice.either(),
        "deterministic_grad": dice.sometimes(),
    }
    generator = np.random.default_rng(sizes["seed"])
    for name, size in ("query_seq_lengths", t), ("key_value_seq_lengths", sizes["s"]):
        if dice.sometimes():
            choices = [0, 1, size, size + 3, *generator.integers(size + 1, size=4)]
            options[name] = np.asarray(generator.choice(choices, batch), np.int32)
    scores = (*batch, sizes["n"], t, sizes["s"])
    if dice.sometimes():
        kept = dice.pick(0.5, 0.02, 0.98)
        options["mask"] = random_mask(score_shape(dice, scores), kept, sizes["seed"])
        if dice.either():
            ids = np.sort(generator.integers(-1, 3, (*batch, max(scores[-2:]))))
            structure = {
                "local_window_size": window(dice),
                "segment_ids": (ids[..., :t], ids[..., : sizes["s"]]) if kept < 0.9 else None,
            }
            options["mask"] = keep_mask(batch, *scores[-2:], structure)
    if dice.sometimes():
        options |= drawn_bias(dice, scores, dice.pick(sizes["dtype"], jnp.float32))
    if dice.sometimes():
        documents = dice.pick(3, 1, 12, 200)
        ids = generator.integers(-1, documents, (*batch, max(t, sizes["s"])), np.int32)
        ids = ids if dice.sometimes() else np.sort(ids)
        at_the_end = dice.either()
        options["segment_ids"] = tuple(
            ids[..., -n:] if at_the_end else ids[..., :n] for n in scores[-2:]
        )
    if dice.sometimes():
        options["logits_soft_cap"] = dice.pick(2.0, 50)
    if dice.sometimes():
        options["sinks"] = normal((sizes["n"],), np.float32) * 2
    if dice.sometimes():
        options["score_mod"] = score_mod
    dropout = dice.pick(None, "dropout_rng", None, "dropout_mask", None)
    return sizes, options | drawn_dropout(dice, dropout, sizes, scores)


def flash_case(dice):
    """Without masks, and without what `flash_score_case` adds."""
    sizes, options = attention_case(dice)
    left_out = "mask", "bias", "score_mod", "dropout"
    options = {name: x for name, x in options.items() if not name.startswith(left_out)}
    if options["local_window_size"] and dice.sometimes():
        sides = options["local_window_size"]
        options["local_window_size"] = tuple(np.array(x or 0, np.int32) for x in sides)
    lengths = {x: dice.pick(*TILE_EDGES) for x in "ts" if dice.sometimes()}
    return sizes | ({} if "segment_ids" in options else lengths), options


def drawn_mask(dice, batch, n, t, s):
    """A band or blocks, then perhaps with one entry flipped, or with empty rows and columns."""
    shape, seed = score_shape(dice, (*batch, n, t, s)), dice.integer(0, 99)
    rows, columns = (np.arange(x) // dice.pick(1, 16, 64, 100, 128) for x in shape[-2:])
    blocks = random_mask(shape, dice.pick(0.5, 0.1, 0.9), seed)[..., rows[:, None], columns]
    band = keep_mask((), *shape[-2:], {"local_window_size": window(dice)})[0]
    mask = np.broadcast_to(dice.pick(blocks, blocks, band), shape).copy()
    if dice.either():
        mask[tuple(dice.integer(0, x - 1) for x in shape)] ^= True
    if dice.sometimes():
        mask[..., :: dice.pick(7, 64), :] = mask[..., 1 :: dice.pick(3, 129)] = False
    return mask


def flash_mask_case(dice):
    sizes, options = flash_case(dice)
    has_array, has_predicate = dice.pick((True, False), (False, True), (True, True))
    if has_array:
        options["mask"] = drawn_mask(dice, *(sizes[x] for x in "bnts"))
    return sizes, options | {"mask_mod": drawn_predicate(dice) if has_predicate else None}


def flash_score_case(dice):
    """A bias, a modifier and dropout, at least one of them, beside any of the other options."""
    sizes, options = dice.pick(flash_case, flash_mask_case)(dice)
    has_bias, has_modifier, drops = (dice.pick(*range(1, 8)) & np.array([1, 2, 4])).tolist()
    if has_bias and dice.either() and not options.keys() & {"mask", "segment_ids"}:
        # Such rows suit TMA.
        sizes["s"] = min(sizes["s"] + -sizes["s"] % 8, 696)
    scores = (*sizes["b"], sizes["n"], sizes["t"], sizes["s"])
    if has_bias:
        options |= drawn_bias(dice, scores, dice.pick(jnp.bfloat16, jnp.float16, jnp.float32))
    if has_modifier:
        name = dice.pick(None, None, *LEARNED)
        options |= LEARNED[name] if name else {"score_mod": score_mod}
        options["deterministic_grad"] &= name in (None, "slopes", "a temperature", "a gate by key")
    dropout = dice.pick("dropout_rng", "dropout_mask") if drops else None
    return sizes, options | drawn_dropout(dice, dropout, sizes, scores)


def any_flash_case(dice):
    return dice.pick(flash_case, flash_mask_case, flash_score_case, flash_score_case)(dice)


def float32_case(dice):
    sizes, options = any_flash_case(dice)
    return sizes | {"dtype": np.float32}, options


def tangent_case(dice):
    """Flash takes no tangent of what a modifier reads."""
    sizes, options = dice.pick(any_flash_case, any_flash_case, float32_case)(dice)
    if "learned" in options:
        options["score_mod"] = options["score_mod"](jnp.asarray(options.pop("learned")))
    options.pop("bias_grad", None)
    if sizes["dtype"] is np.float32 and dice.either():
        options |= {"precision": "tensorfloat32", "tolerance": TOLERANCES["float16"]}
    return sizes, options


def cache_case(dice):
    """For a dense cache, or a paged one."""
    page_size = dice.pick(None, 16, 128, 4, 48, 256)
    t = dice.integer(1, dice.pick(17, 128 if page_size else 70))
    s = dice.integer(16 * t + 256, 1500 + 16 * t)
    k, d = dice.integer(1, 3), 8 * dice.integer(1, 32)
    sizes = {
        "b": dice.integer(1, 4),
        "t": t,
        "s": s + -s % (page_size or 1),
        "n": k * dice.integer(1, 4),
        "k": k,
        "d": d,
        "dv": dice.pick(d, 64),
        "dtype": dice.pick(jnp.bfloat16, jnp.float16),
    }
    options = {"local_window_size": dice.pick(None, dice.integer(0, s))}
    for name, size in ("key_value_seq_lengths", s), ("query_seq_lengths", t):
        options[name] = np.int32(
            [
                dice.pick(size, dice.integer(0, size), dice.integer(0, 2 * t))
                for _ in range(sizes["b"])
            ]
        )
    if dice.sometimes():
        options["logits_soft_cap"] = 2.0
    if dice.sometimes():
        options["sinks"] = normal((sizes["n"],), np.float32) * 2
    return sizes, options | {"page_size": page_size}


def serving_case(dice):
    """A continuous batch, or a padded one that may be a tree of drafts."""
    page_size, is_ragged = dice.pick(16, 16, 1, 4, 32, 48, 128, 256, 7), dice.either()
    b, t = dice.integer(1, dice.pick(4, 40)), dice.integer(1, dice.pick(4, 20, 200))
    s, k = dice.integer(1, dice.pick(300, 12000 // b)), dice.pick(1, 2, 3, 4)
    d = dice.pick(64, 128, 8 * dice.integer(1, 32))
    sizes = {"b": b, "t": t, "s": s + -s % page_size, "n": k * dice.pick(1, 2, 4, 7), "k": k}
    sizes |= {"d": d, "dv": dice.pick(d, d, 64), "dtype": dice.pick(jnp.bfloat16, jnp.float16)}
    options = {
        "page_size": page_size,
        "is_ragged": is_ragged,
        "query_seq_lengths": np.int32([dice.pick(1, t, dice.integer(0, t)) for _ in range(b)]),
        "key_value_seq_lengths": np.int32([dice.pick(s, dice.integer(0, s)) for _ in range(b)]),
        "local_window_size": dice.pick(None, None, dice.integer(0, s)),
    }
    if dice.sometimes():
        options["logits_soft_cap"] = 2.0
    if dice.sometimes():
        options["sinks"] = normal((sizes["n"],), np.float32) * 2
    if dice.sometimes():
        options["score_mod"] = lambda score, b, h, *rest: score_mod(score, b % 3, h % 6, *rest)
    if not is_ragged and dice.either():
        options["draft_mask"] = dice.pick(tree(t), random_mask((b, t, t), 0.3))
    return sizes, options


def wide_size(dice):
    return dice.pick(dice.pick(264, 320, 512, 576, 1024), dice.integer(257, 1024))


def wide_case(dice):
    """Flash has no gradient there of a bias, or of what a modifier reads."""
    sizes, options = any_flash_case(dice)
    if "learned" in options:
        options["score_mod"] = options["score_mod"](jnp.asarray(options.pop("learned")))
    d = wide_size(dice)
    d, dv = dice.pick((d, d), (d, d), (d, wide_size(dice)), (d, sizes["dv"]), (sizes["d"], d))
    return sizes | {"d": d, "dv": max(dv, sizes["dv"])}, options | {"bias_grad": False}


def format_case(dice):
    """Pages of 8 bits or with scales, latent values and wide heads, in any combination."""
    sizes, options = serving_case(dice)
    d, dv = (x + -x % 16 for x in (dice.pick(sizes["d"], wide_size(dice)), sizes["dv"]))
    sizes |= {"d": d, "dv": dice.pick(d, dv)}
    if d > 256:
        sizes |= (
            {"n": dice.pick(sizes["n"], 128 // sizes["t"] or 4), "k": 1} if dice.either() else {}
        )
        options.pop("sinks", None)
    options["stored"] = dice.pick(None, jnp.float8_e4m3fn, jnp.float8_e5m2, np.int8)
    names = ["key_scale", "value_scale"]
    if dice.either():
        options["value_size"], names = min(dice.pick(512, d, dv), d), names[:1]
    for name in names if options["stored"] or dice.sometimes() else ():
        by_head = np.linspace(0.03, 0.05, sizes["k"], dtype=np.float32)
        options[name] = dice.pick(by_head, -by_head, np.float32(0.04))
    return sizes, options


def check_serving(*arrays, page_size, is_ragged, **options):
    (check_ragged if is_ragged else check_paged)(
        *arrays, page_size, **options, implementation="flash"
    )


def check_cache(*arrays, page_size, **options):
    if page_size:
        check_paged(*arrays, page_size, **options, implementation="cudnn")
    else:
        check_decoding(*arrays, **NEWEST, **options)


check_training = functools.partial(check, more_grids=True)

# How each kind of case is drawn and checked.
KINDS = {
    "flash": (flash_case, functools.partial(check_training, implementation="flash")),
    "flash_masks": (flash_mask_case, functools.partial(check_training, implementation="flash")),
    "flash_scores": (flash_score_case, functools.partial(check_training, implementation="flash")),
    "flash_float32": (float32_case, functools.partial(check, implementation="flash")),
    "flash_accurate": (
        any_flash_case,
        functools.partial(check_training, implementation="flash", accurate_grad=True),
    ),
    # A few entries may all happen to be small.
    "flash_tangents": (
        tangent_case,
        functools.partial(check_derivative, jvp, floor=0.05, implementation="flash"),
    ),
    "flash_serving": (serving_case, check_serving),
    "flash_formats": (format_case, check_serving),
    "flash_wide": (wide_case, functools.partial(check_training, implementation="flash")),
    "cudnn": (attention_case, functools.partial(check_training, implementation="cudnn")),
    "xla": (attention_case, functools.partial(check_training, implementation="xla")),
    "caches": (cache_case, check_cache),
    "one_query": (
        functools.partial(attention_case, queries=1),
        functools.partial(check_training, implementation="cudnn"),
    ),
}


def drawn(kind, shard, index):
    """The sizes and options of one case, which depend on nothing but these three."""
    return KINDS[kind][0](Dice(f"{kind} {shard} {index}"))


def summary(sizes, options):
    def brief(x):
        if isinstance(x, tuple):
            return tuple(map(brief, x))
        if isinstance(x, np.ndarray):
            return x.tolist() if x.size <= 8 else f"{x.dtype}{list(x.shape)}"
        return getattr(x, "__name__", x)

    return ", ".join(f"{name}={brief(x)}" for name, x in (sizes | options).items())


@pytest.mark.emulated("flash-0", "flash_masks-0", "flash_scores-0", "flash_serving-0", slow=True)
@pytest.mark.slow
def test_drawn_cases(kind, shard, pytestconfig):
    for index in range(SAMPLED_CASES_PER_SHARD if runs_a_sample(pytestconfig) else CASES_PER_SHARD):
        sizes, options = drawn(kind, shard, index)
        try:
            KINDS[kind][1](*draw(**sizes), **options)
        except Exception as error:
            if exceeds_portable_kernels(error):
                continue
            error.add_note(f"drawn({kind!r}, {shard}, {index}): {summary(sizes, options)}")
            raise


def last_summaries():
    return [summary(*drawn(kind, 0, CASES_PER_SHARD - 1)) for kind in KINDS]


def test_another_process_draws_the_same_cases():
    code = "from tests.api.test_random import last_summaries; print(last_summaries())"
    run = python("-c", code, JAX_PLATFORMS="cpu", PYTHONHASHSEED=1)
    assert run.stdout.strip() == str(last_summaries())


def test_the_long_run_reaches_every_edge():
    places = ((shard, index) for shard in range(LONG["cudnn"]) for index in range(CASES_PER_SHARD))
    sizes = [drawn("cudnn", *place)[0] for place in places]
    for name in "t", "s":
        assert {x[name] for x in sizes} >= {*EDGE_LENGTHS, 700}
    for name in "d", "dv":
        assert {x[name] for x in sizes} >= {*EDGE_HEAD_SIZES, 1}


# One of two keys has nearly all the weight, so the output's rounding would dominate dQ and dK.
DOMINANT_KEY = {"bias": np.float32([[8, 0]]), "bias_grad": False}
BESIDE_IT = {
    "nothing": {},
    "sinks": {"sinks": np.float32([-1, 0, 1, 2])},
    "logsumexp": {"return_residual": True, "sinks": np.float32([-1, 0, 1, 2])},
    "dropout": {"dropout_rate": 0.3, "dropout_mask": random_mask((64, 2))},
}


def with_scaled_dq(factor):
    def attention(query, *arrays, **options):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, d_query: (d_query * factor,))
        return fmha.dot_product_attention(scaled(query), *arrays, **options)

    return attention


@pytest.mark.slow
@pytest.mark.parametrize("options", BESIDE_IT.values(), ids=BESIDE_IT)
def test_our_own_backends_need_no_excuse_for_the_outputs_rounding(options, own):
    arrays, options = draw(s=2), DOMINANT_KEY | options | {"implementation": own}
    check_training(*arrays, **options)
    with pytest.raises(AssertionError, match="dq: rms"):
        check_training(*arrays, **options, attention=with_scaled_dq(1.03))


@pytest.mark.slow
@pytest.mark.parametrize("options", BESIDE_IT.values(), ids=BESIDE_IT)
def test_cudnn_by_name_is_excused_that_rounding_and_no_fault(options):
    arrays, options = draw(s=2), DOMINANT_KEY | options | {"implementation": "cudnn"}
    check_training(*arrays, **options)
    with pytest.raises(AssertionError, match="dq, given the output: rms"):
        check_training(*arrays, **options, attention=with_scaled_dq(1.03))
    with pytest.raises(AssertionError, match="dq: rms"):
        check(*arrays, **options)


@pytest.mark.parametrize("seed", [62, 82])
def test_a_single_row_is_excused_its_rounding_and_no_fault(seed):
    """On the test double, these seeds are unlucky for the bias's gradient and for the output."""
    arrays = *draw(b=(), t=1, s=2, n=1, d=8, seed=seed), normal((1, 1, 1), np.float32, seed + 1)
    options = {"sinks": normal((1,), np.float32, seed) * 2, "return_residual": True}
    check_training(*arrays, **options, implementation="cudnn")
    with pytest.raises(AssertionError, match="dq, given the output: rms"):
        check_training(*arrays, **options, implementation="cudnn", attention=with_scaled_dq(1.05))
