"""A `KeySelection` as the `mask` of the paged calls. Unchosen tokens and pages hold NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.blockwise import chosen
from tests.support.caches import check_paged, check_ragged, tree
from tests.support.compare import draw, normal
from tests.support.meshes import make_mesh, place
from tests.support.selections import draw_indices

S, PAGE = 192, 16
LENGTHS = {
    "query_seq_lengths": np.int32([9, 1, 0, 5]),
    "key_value_seq_lengths": np.int32([180, 111, 9, 5]),
}
CHECKS = {"paged": check_paged, "ragged": check_ragged}


def scales(seed, heads=2):
    return np.float32(2.0 ** -np.random.default_rng(seed).integers(4, 7, (4, S, heads)))


def check(call, block_size=1, groups=2, count=12, k=2, **options):
    indices = draw_indices((4, 9, groups, count), block_size, S)
    mask = fmha.key_selection(indices, block_size=block_size)
    CHECKS[call](*draw(4, 9, S, k=k, d=32), PAGE, mask=mask, **LENGTHS | options)


CASES = {
    "tokens": {},
    "blocks": {"block_size": 24, "count": 3, "groups": 4, "kv_layout": "KPSD"},
    "latents": {"groups": 1, "k": 1, "value_size": 16, "sinks": normal((4,), np.float32)},
    "int8": {"stored": np.int8, "key_scale": scales(0), "value_scale": np.float32([2**-4, 2**-5])},
    "fp8 latents": {"stored": jnp.float8_e4m3fn, "key_scale": scales(1, 1), "value_size": 16},
    "interleaved": {
        "interleaved": "with scales",
        "stored": np.int8,
        "key_scale": scales(2),
        "value_scale": scales(3),
        "kv_layout": "PKSD",
    },
    "a window": {"is_causal": False, "local_window_size": (np.array(100), 2), "count": 40},
    "modifiers": {
        "mask_mod": lambda b, h, q, kv: (b + h + q + kv) % 5 != 0,
        "score_mod": lambda x, b, h, q, kv: x + (q - kv + b).astype(x.dtype) / 64,
        "logits_soft_cap": 5.0,
    },
}


@pytest.mark.emulated("*ragged-tokens", "*paged-latents", slow=True)
@pytest.mark.long("*-paged-[bfim]*", "*-paged-a*", "*-ragged-[lf]*", "*-ragged-int8")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("call", CHECKS)
def test_against_the_spelled_mask(own, call, name):
    check(call, **CASES[name], implementation=own)


@pytest.mark.slow_on_cpu
def test_beside_a_draft(own):
    check("paged", block_size=4, count=30, draft_mask=tree(9), implementation=own)


def drawn_case(seed):
    rng = np.random.default_rng(seed)
    b, t, n = int(rng.integers(1, 5)), int(rng.choice([1, 2, 7, 40])), int(rng.choice([2, 6, 16]))
    k, groups = map(int, rng.choice([x for x in (1, 1, 2, 3, n) if n % x == 0], 2))
    page_size, block_size = map(int, (rng.choice([1, 8, 24, 64]), rng.choice([1, 1, 4, 50, 64])))
    s = page_size * int(rng.integers(t // page_size + 1, 400 // page_size))
    count = int(rng.integers(1, 80 // block_size + 3))
    indices = draw_indices((b, t, groups, count), block_size, s)
    options = {
        "mask": fmha.key_selection(indices, block_size=block_size),
        "query_seq_lengths": np.int32(rng.integers(0, t + 1, b)),
        "key_value_seq_lengths": np.int32(rng.integers(t, s + 1, b)),
        "is_causal": bool(rng.random() < 0.7),
        "kv_layout": "".join(rng.permutation([*"PSK"])) + "D",
    }
    options |= [{}, {"value_size": 16}, {"interleaved": True}][rng.integers(3)]
    if rng.random() < 0.4:
        options |= {"stored": np.int8, "key_scale": np.float32(2**-5)}
        options |= {} if "value_size" in options else {"value_scale": np.float32(2**-4)}
    return (*draw(b, t, s, n, k, d=32, seed=seed), page_size), options


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("call", CHECKS)
def test_drawn_cases(own, call, request):
    for index in range(30 if request.config.option.long else 1):
        arguments, options = drawn_case(seed := 2 * index + (call == "ragged"))
        print("seed", seed)
        CHECKS[call](*arguments, **options, implementation=own)


def test_blockwise_takes_few_sequences_at_a_time(monkeypatch):
    monkeypatch.setattr(chosen, "rows_at_once", lambda *_: 3)
    check("ragged", count=11, **CASES["int8"], implementation="xla")


def test_blockwise_memory_follows_neither_the_pool_nor_the_tokens():
    def attend(query, pool, table, lengths, offsets, indices):
        options = {"mask": fmha.key_selection(indices), "value_size": 32, "implementation": "xla"}
        return fmha.ragged_paged_attention(query, pool, None, table, lengths, offsets, **options)

    floats = (2**12, 2, 64), (2**16, 64, 1, 64)
    integers = (256, 256), (256,), (257,), (2**12, 1, 2048)
    types = [jax.ShapeDtypeStruct(x, np.float32) for x in floats]
    types += [jax.ShapeDtypeStruct(x, np.int32) for x in integers]
    # The pool takes 1 GiB, and all chosen keys would take 2 GiB.
    memory = jax.jit(attend).lower(*types).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 2**28


def small_call(function=fmha.paged_attention, **options):
    query, pool, table = normal((2, 3, 4, 16)), normal((4, 8, 2, 16)), np.int32([[0, 1], [2, 3]])
    is_ragged = function is fmha.ragged_paged_attention
    query, offsets = (query.reshape(6, 4, 16), [[0, 3, 6]]) if is_ragged else (query, [])
    return function(query, pool, -pool, table, [16, 9], *offsets, **options)


@pytest.mark.slow_on_cpu
def test_vmap_maps_the_selection_of_a_ragged_call(own):
    def attend(indices):
        mask = fmha.key_selection(indices)
        return small_call(fmha.ragged_paged_attention, mask=mask, implementation=own)

    indices = draw_indices((2, 6, 2, 4), 1, 16)
    expected = np.float32([*map(jax.jit(attend), indices)])
    np.testing.assert_allclose(np.float32(jax.jit(jax.vmap(attend))(indices)), expected, atol=2**-6)


def selection(*shape):
    return fmha.key_selection(np.zeros(shape, np.int32))


RAGGED = functools.partial(small_call, fmha.ragged_paged_attention)
MISTAKES = [
    (small_call, np.ones((3, 16), bool), TypeError, "mask must be a KeySelection"),
    (small_call, selection(2, 4, 1, 2), ValueError, r"\[..., T\] = \(2, 3\)"),
    (small_call, selection(2, 3, 3, 2), ValueError, "groups must divide the query heads"),
    (RAGGED, selection(2, 3, 1, 2), ValueError, r"\[tokens, G, count\], with tokens = 6"),
]


@pytest.mark.parametrize(("call", "mask", "error", "message"), MISTAKES)
def test_mistakes(call, mask, error, message):
    with pytest.raises(error, match=message):
        call(mask=mask)


def test_explain_takes_the_arguments_of_the_call():
    explain = functools.partial(fmha.explain, of=fmha.paged_attention, gpu="sm80")
    report = small_call(explain, mask=selection(2, 3, 1, 2))
    assert "paged_selection_as_mask_mod" in dict(report.forward.adapters)


@pytest.mark.slow_on_cpu
@pytest.mark.long("*auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_heads(kind):
    mesh, indices = make_mesh(kind), draw_indices((2, 3, 2, 4), 1, 16)

    def on_mesh(query, *rest, **options):
        query = place(mesh, query, P("data", None, "model"))
        return fmha.paged_attention(query, *rest, **options)

    def attend(function, indices):
        return small_call(function, mask=fmha.key_selection(indices), implementation="xla")

    expected = attend(fmha.paged_attention, indices)
    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(attend, on_mesh))(indices)
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=2**-6)


def test_cudnn_refuses():
    with pytest.raises(fmha.UnsupportedError, match="cuDNN takes no selection"):
        small_call(mask=selection(2, 3, 1, 2), implementation="cudnn")
