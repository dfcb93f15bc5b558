"""Drawn combinations of shapes, dtypes and options against the oracle. `--long` draws many more."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from jax_cudnn_fmha._adapters import masks
from tests.support.caches import NEWEST, check_decoding, check_paged
from tests.support.compare import EXACT_RATE, check, check_inference, draw, normal, random_mask
from tests.support.modifiers import SLOPES
from tests.support.oracle import keep_mask

QUICK = {"cudnn": 4, "xla": 1, "caches": 1}
# A single query runs on another of cuDNN's forward kernels, and few of the other cases have one.
LONG = {"cudnn": 27, "xla": 1, "caches": 4, "one_query": 4}
CASES_PER_SHARD = 12


def pytest_generate_tests(metafunc):
    counts = LONG if metafunc.config.option.long else QUICK
    shards = [(kind, shard) for kind, count in counts.items() for shard in range(count)]
    metafunc.parametrize(("kind", "shard"), shards)


# Tile borders, and lengths at which shifting a band starts to pay.
LENGTHS = st.one_of(
    st.sampled_from([65, 1, 2, 63, 64, 128, 129, 192, 256, 600]), st.integers(1, 700)
)
HEAD_SIZES = st.one_of(st.sampled_from([64, 8, 128, 192, 256]), st.integers(1, 256))
SIDES = st.one_of(st.integers(0, 4), st.integers(0, 300), st.none())


def score_mod(score, batch, head, q_index, kv_index):
    # Steep slopes would leave rows with one key that counts, like dropout's in docs/api.md.
    return score * (1 + batch / 4) - SLOPES[head] * abs(q_index - kv_index) / 128


def sometimes(draw_from):
    return draw_from(st.sampled_from([False, True, False]))


@st.composite
def score_shapes(draw_from, full):
    return tuple(draw_from(st.sampled_from([size, 1, size])) for size in full)


@st.composite
def cases(draw_from, queries=LENGTHS):
    batch = draw_from(st.sampled_from([(2,), (), (1,), (3,), (2, 2)]))
    k, group = draw_from(st.integers(1, 2)), draw_from(st.integers(1, 3))
    t, d = draw_from(queries), draw_from(HEAD_SIZES)
    sizes = {
        "b": batch,
        "t": t,
        "s": draw_from(st.one_of(LENGTHS, st.just(t))),
        "n": k * group,
        "k": k,
        "d": d,
        "dv": draw_from(st.one_of(st.just(d), HEAD_SIZES)),
        "dtype": draw_from(st.sampled_from([jnp.bfloat16, jnp.float16])),
        "seed": draw_from(st.integers(0, 99)),
    }
    options = {
        "is_causal": draw_from(st.booleans()),
        "causal_alignment": draw_from(st.sampled_from(["bottom_right", "top_left"])),
        "local_window_size": draw_from(st.one_of(st.none(), st.tuples(SIDES, SIDES))),
        "scale": draw_from(st.sampled_from([None, None, 0.05, -0.1])),
        "return_residual": draw_from(st.booleans()),
        "deterministic_grad": sometimes(draw_from),
    }
    generator = np.random.default_rng(sizes["seed"])
    for name, size in ("query_seq_lengths", t), ("key_value_seq_lengths", sizes["s"]):
        if sometimes(draw_from):
            choices = [0, 1, size, size + 3, *generator.integers(size + 1, size=4)]
            options[name] = np.asarray(generator.choice(choices, batch), np.int32)
    scores = (*batch, sizes["n"], t, sizes["s"])
    if sometimes(draw_from):
        kept = draw_from(st.sampled_from([0.5, 0.02, 0.98]))
        options["mask"] = random_mask(draw_from(score_shapes(scores)), kept, sizes["seed"])
        if draw_from(st.booleans()):
            ids = np.sort(generator.integers(-1, 3, (*batch, max(scores[-2:]))))
            structure = {
                "local_window_size": draw_from(st.tuples(SIDES, SIDES)),
                "segment_ids": (ids[..., :t], ids[..., : sizes["s"]]) if kept < 0.9 else None,
            }
            options["mask"] = keep_mask(batch, *scores[-2:], structure)
    if sometimes(draw_from):
        dtype = draw_from(st.sampled_from([sizes["dtype"], jnp.float32]))
        bias = normal(draw_from(score_shapes(scores)), dtype)
        fill = draw_from(st.sampled_from([1.0, -np.inf, jnp.finfo(dtype).min]))
        bias[~random_mask(bias.shape, seed=1)] = fill
        options |= {"bias": bias, "bias_grad": draw_from(st.booleans())}
    if sometimes(draw_from):
        documents = draw_from(st.sampled_from([3, 1, 12, 200]))
        ids = generator.integers(-1, documents, (*batch, max(t, sizes["s"])), np.int32)
        ids = ids if sometimes(draw_from) else np.sort(ids)
        at_the_end = draw_from(st.booleans())
        options["segment_ids"] = tuple(
            ids[..., -n:] if at_the_end else ids[..., :n] for n in scores[-2:]
        )
    if sometimes(draw_from):
        options["logits_soft_cap"] = draw_from(st.sampled_from([2.0, 50]))
    if sometimes(draw_from):
        options["sinks"] = normal((sizes["n"],), np.float32) * 2
    if sometimes(draw_from):
        options["score_mod"] = score_mod
    dropout = draw_from(st.sampled_from([None, "dropout_rng", None, "dropout_mask", None]))
    if dropout == "dropout_mask":
        options |= {
            "dropout_rate": EXACT_RATE,
            dropout: random_mask(draw_from(score_shapes(scores))),
        }
    elif dropout and sizes["dv"] * 16 >= sizes["s"]:
        options |= {"dropout_rate": EXACT_RATE, dropout: np.uint32([0, sizes["seed"]])}
    return sizes, options


@st.composite
def cache_cases(draw_from):
    """For a dense cache, or a paged one."""
    page_size = draw_from(st.sampled_from([None, 16, 128, 4, 48, 256]))
    t = draw_from(st.one_of(st.integers(1, 17), st.integers(1, 128 if page_size else 70)))
    s = draw_from(st.integers(16 * t + 256, 1500 + 16 * t))
    k, d = draw_from(st.integers(1, 3)), 8 * draw_from(st.integers(1, 32))
    sizes = {
        "b": draw_from(st.integers(1, 4)),
        "t": t,
        "s": s + -s % (page_size or 1),
        "n": k * draw_from(st.integers(1, 4)),
        "k": k,
        "d": d,
        "dv": draw_from(st.sampled_from([d, 64])),
        "dtype": draw_from(st.sampled_from([jnp.bfloat16, jnp.float16])),
    }
    options = {"local_window_size": draw_from(st.one_of(st.none(), st.integers(0, s)))}
    for name, size in ("key_value_seq_lengths", s), ("query_seq_lengths", t):
        lengths = st.one_of(st.just(size), st.integers(0, size), st.integers(0, 2 * t))
        options[name] = np.int32([draw_from(lengths) for _ in range(sizes["b"])])
    if sometimes(draw_from):
        options["logits_soft_cap"] = 2.0
    if sometimes(draw_from):
        options["sinks"] = normal((sizes["n"],), np.float32) * 2
    return sizes, options | {"page_size": page_size}


def check_cache(*arrays, page_size, **options):
    if page_size:
        check_paged(*arrays, page_size, **options, implementation="cudnn")
    else:
        check_decoding(*arrays, **NEWEST, **options)


def check_one_query(*arrays, bias_grad=None, **options):
    """The forward pass alone. With so few rows, the output's rounding can dominate a gradient."""
    check_inference(*arrays, **options, implementation="cudnn")


# How each kind of case is drawn and checked.
KINDS = {
    "cudnn": (cases(), functools.partial(check, implementation="cudnn")),
    "xla": (cases(), functools.partial(check, implementation="xla")),
    "caches": (cache_cases(), check_cache),
    "one_query": (cases(queries=st.just(1)), check_one_query),
}


@pytest.mark.slow
def test_drawn_cases(kind, shard, monkeypatch):
    monkeypatch.setattr(masks, "FEWEST_SCORES", 2**16)
    strategy, check_case = KINDS[kind]
    passed = []

    @seed(shard)
    @settings(
        max_examples=CASES_PER_SHARD,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        # Each attempt at shrinking would compile kernels.
        phases=[Phase.generate],
    )
    @given(strategy)
    def agrees_with_the_oracle(case):
        sizes, options = case
        check_case(*draw(**sizes), **options)
        passed.append(case)

    agrees_with_the_oracle()
    assert len(passed) >= CASES_PER_SHARD
