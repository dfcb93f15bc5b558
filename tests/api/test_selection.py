"""A `KeySelection` means exactly the boolean mask that it spells."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api import attention as api
from jax_cudnn_fmha._backends.blockwise import block_mask, chosen
from jax_cudnn_fmha._backends.flash.heuristics import selection as flash
from jax_cudnn_fmha._backends.shared import selection_masks
from jax_cudnn_fmha._core.block_mask import block_counts
from jax_cudnn_fmha._core.problem import Backend, Config, MaskSource, blank_outputs
from jax_cudnn_fmha._core.repeats import distinct
from tests.support import smooth
from tests.support.compare import check, check_forward, draw, normal, random_mask
from tests.support.jaxprs import shapes
from tests.support.selections import draw_indices, selecting, spell

# Blockwise gathers the keys of the first, and runs masked tiles for the second.
SPARSE = {"t": 21, "s": 301, "groups": 2, "count": 4, "block_size": 3}
DENSE = {"t": 70, "s": 200, "groups": 2, "count": 3, "block_size": 64}
CHOICES = {"sparse": SPARSE, "dense": DENSE}


def problem(groups, count, block_size, seed=0, **sizes):
    """Query, key and value, the function to check, and the options that it needs."""
    tokens = draw(**{"k": 2, "d": 16} | sizes, seed=seed)
    (*batch, t, _, _), s = tokens[0].shape, tokens[1].shape[-3]
    indices = draw_indices((*batch, t, groups, count), block_size, s, seed)
    return tokens, *selecting(indices, block_size, *tokens[:2])


def check_selection(sizes, bias=None, **options):
    tokens, attention, given = problem(**sizes)
    return check(*tokens, bias, attention=attention, **given, **options)


def adapters(route):
    return [name for name, _ in route.adapters]


def reduced(indices, block_size, s, n=2, **options):
    *batch, t, _, _ = np.shape(indices)
    query, key, value = draw(tuple(batch), t, s, n, d=8)
    mask = fmha.key_selection(indices, block_size=block_size)
    tokens = {"query": query, "key": key, "value": value, "mask": mask}
    return api.reduce_arguments(api.DEFAULTS | tokens | options)[:2]


@pytest.mark.emulated("*sparse")
@pytest.mark.parametrize("name", CHOICES)
def test_in_training(implementation, name):
    check_selection(CHOICES[name], return_residual=True, implementation=implementation)


@pytest.mark.flash
@pytest.mark.small("*small*")
@pytest.mark.parametrize("kernel", ["decode", "small"])
@pytest.mark.parametrize("t", [1, 5])
def test_few_queries(kernel, t):
    check_selection(SPARSE | {"t": t}, implementation="flash")


@pytest.mark.gpu
def test_flash_takes_less_than_a_byte_for_each_score():
    def loss(tokens, mask):
        return fmha.dot_product_attention(*tokens, mask=mask, implementation="flash").sum()

    tokens = shapes(t=8192, n=8)
    mask = fmha.key_selection(draw_indices((8192, 2, 64), 4, 8192), block_size=4)
    memory = jax.jit(jax.grad(loss)).lower(tokens, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 8192**2 * 3 / 4


def test_blockwise_gathers_only_a_sparse_choice():
    for sizes, expected in (SPARSE, []), (DENSE, ["selection_as_mask_mod"]):
        tokens, _, given = problem(**sizes)
        indices = jax.ShapeDtypeStruct(given["indices"].shape, np.int32)
        mask = fmha.key_selection(indices, block_size=sizes["block_size"])
        report = fmha.explain(*tokens, mask=mask, implementation="xla")
        assert adapters(report.forward) == adapters(report.backward) == expected


def drawn_sizes(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([1, 4, 6]))
    k, groups = map(int, rng.choice([x for x in range(1, 7) if n % x == 0], 2))
    block_size = int(rng.choice([1, 2, 5, 16, 48, 64, 100, 128, 1000]))
    sizes = {"b": int(rng.integers(1, 3)), "t": int(rng.integers(1, 150)), "n": n, "k": k}
    sizes |= {"s": int(rng.integers(1, 700)), "count": int(rng.integers(1, 7))}
    return sizes | {"groups": groups, "block_size": block_size, "seed": seed}


@pytest.mark.slow_on_cpu
@pytest.mark.long("*-2")
@pytest.mark.parametrize("seed", range(3))
def test_drawn_selections(implementation, seed, request):
    for index in range(40 if request.config.option.long else 1):
        sizes = drawn_sizes(3 * index + seed)
        print(sizes)
        options = {"is_causal": index % 2 != seed % 2, "causal_alignment": "bottom_right"}
        check_selection(sizes, more_grids=True, implementation=implementation, **options)


def hiding_options(t, s):
    """Every other option that hides keys."""
    ids = np.arange(t) // 15 % 2, np.where(np.arange(s) % 11 == 0, -1, np.arange(s) // 7 % 2)
    by_key = random_mask((2, s), 0.9)
    return {
        "query_seq_lengths": np.int32([t, t - 4]),
        "key_value_seq_lengths": np.int32([s - 20, s]),
        "segment_ids": tuple(map(np.int32, ids)),
        "local_window_size": (s - 50, 3),
        "causal_alignment": "bottom_right",
        "mask_mod": lambda b, h, i, j: jnp.asarray(by_key)[b, j] & ((i + j + h) % 7 != 0),
    }


def scoring_options(t, s):
    """Every option that changes the scores or the weights."""
    return {
        "bias": normal((1, 4, t, s)),
        "logits_soft_cap": 5.0,
        "sinks": normal((4,), np.float32),
        "learned": normal((4, 9), np.float32),
        "score_mod": lambda table: lambda x, b, h, i, j: x + table[h, (i + 2 * j + b) % 9],
        "dropout_mask": random_mask((2, 1, t, s)),
        "dropout_rate": 0.3,
        "return_residual": True,
    }


@pytest.mark.slow_on_cpu("*dense*")
@pytest.mark.long("*dense-scoring*")
@pytest.mark.parametrize("options", [hiding_options, scoring_options])
@pytest.mark.parametrize("name", CHOICES)
def test_beside_other_options(own, name, options):
    sizes = CHOICES[name]
    check_selection(sizes, **options(sizes["t"], sizes["s"]), implementation=own)


@pytest.mark.slow_on_cpu
@pytest.mark.long("*deterministic*")
@pytest.mark.parametrize("option", ["accurate_grad", "deterministic_grad"])
def test_careful_gradients(own, option):
    sizes = SPARSE | {"n": 6, "k": 3}
    check_selection(sizes, normal((2, 1, 1, 301)), **{option: True}, implementation=own)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    "derivative", [smooth.jvp, smooth.jvp_of_grad, smooth.grad_of_jvp], ids=lambda x: x.__name__
)
def test_other_derivatives(own, derivative):
    tokens, function, given = problem(**SPARSE, dtype=np.float32)
    options = {"bias": normal((4, 21, 301), np.float32), "learned_scale": np.float32(0.3)}
    smooth.check_derivative(
        derivative, *tokens, function=function, **given, **options, implementation=own
    )


def test_a_query_that_sees_nothing_may_hold_nan(own):
    (query, key, value), attention, given = problem(**SPARSE)
    is_empty = ~given["mask"].any(axis=-1).swapaxes(1, 2)[..., None]
    assert is_empty.any()

    @jax.jit
    def results(query):
        function = functools.partial(attention, **given, implementation=own)
        out, pull_back = jax.vjp(function, query, key, value)
        return out, *pull_back(jnp.ones_like(out))

    spoiled = results(np.where(is_empty, np.nan, query).astype(query.dtype))
    for actual, clean in zip(spoiled, results(query), strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(clean), rtol=2**-7, atol=1e-6)


@pytest.mark.slow_on_cpu
def test_draws_the_dropout_and_gives_the_largest_logits_of_its_mask(own):
    tokens, attention, given = problem(**SPARSE, dtype=np.float32)
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(3), "return_max_logits": True}
    actual = attention(*tokens, **given, **options, implementation=own)
    masked = fmha.dot_product_attention(*tokens, mask=given["mask"], **options, implementation=own)
    for ours, expected in zip(actual, masked, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


def test_over_a_cache_in_8_bits_and_another_layout(own):
    (query, *cache), attention, given = problem(**SPARSE | {"groups": 4})
    stored = [np.int8(np.float32(x) * 20) for x in cache]
    key_scale = np.float32(2.0 ** -np.random.default_rng(0).integers(4, 7, (2, 301, 2)))
    value_scale = np.float32([2**-4, 2**-5])
    true = stored[0] * key_scale[..., None], stored[1] * value_scale[:, None]
    is_chosen = given["mask"].any(axis=(1, 2))[..., None]
    out = attention(
        query,
        *(x.swapaxes(1, 2) for x in stored),
        **given,
        kv_layout="BKSD",
        key_scale=np.where(is_chosen, key_scale, np.nan).swapaxes(1, 2),
        value_scale=value_scale,
        implementation=own,
    )
    check_forward([out], [query, *true], given)


@pytest.mark.slow_on_cpu
def test_blockwise_gathers_in_chunks_of_rows(monkeypatch):
    monkeypatch.setattr(chosen, "tile_rows", lambda *_: 8)
    check_selection(SPARSE | {"t": 19}, normal((19, 301)), implementation="xla")


def test_blockwise_work_and_memory_follow_the_choice():
    def compiled(s):
        def loss(tokens, indices):
            mask = fmha.key_selection(indices, block_size=4)
            return fmha.dot_product_attention(*tokens, mask=mask, implementation="xla").sum()

        query, key = (jax.ShapeDtypeStruct((1, x, 2, 8), np.float32) for x in (2**14, s))
        indices = jax.ShapeDtypeStruct((1, 2**14, 1, 4), np.int32)
        return jax.jit(jax.grad(loss)).lower((query, key, key), indices).compile()

    # Even a bit for each query and block would take 512 MiB.
    assert compiled(2**20).memory_analysis().temp_size_in_bytes < 2**28 + 2**27


@pytest.mark.parametrize("block_size", [1, 3, 16, 48, 128])
def test_the_bits_are_those_of_the_spelled_mask(block_size):
    indices = draw_indices((2, 128, 2, 9), block_size, 192)
    indices[0, 64:, 0] = np.arange(9)
    mask, (config, operands) = (
        spell(indices, block_size, 4, 192),
        reduced(indices, block_size, 192, 4),
    )

    @jax.jit
    def both(operands, mask):
        found = []

        def record(_, masked):
            found.append(masked.block_mask)
            return blank_outputs(masked)

        selection_masks.selection_as_bits(Backend(record, None)).forward(config, operands)
        return found[0], block_mask.examine(Config(1.0), MaskSource(mask), (128, 192))

    ours, expected = both(operands, mask)
    assert ours.kinds.shape[2:] == block_counts((128, 192))
    jax.tree.map(np.testing.assert_array_equal, ours[:3], expected[:3])
    np.testing.assert_array_equal(ours.real_keys, mask.any(axis=(1, 2)))


@pytest.mark.flash
@pytest.mark.emulated(slow=True)
def test_flash_reads_a_bitmap_where_bits_would_be_too_large(monkeypatch):
    monkeypatch.setattr(flash, "_MOST_MASK_WORDS", 0)
    sizes = DENSE | {"block_size": 48, "s": 201}
    tokens, attention, given = problem(**sizes)
    by_key = random_mask((201,), 0.9)
    options = {"mask_mod": lambda b, h, i, j: jnp.asarray(by_key)[j], "implementation": "flash"}
    mask = fmha.key_selection(given["indices"], block_size=48)
    route = fmha.explain(*tokens, mask=mask, **options).backward
    assert adapters(route) == ["selection_as_mask_mod", "pack_real_keys"]
    check(*tokens, attention=attention, **given | {"mask": given["mask"] & by_key}, **options)


@pytest.mark.parametrize("count", [6, 200])
def test_a_repeat_keeps_its_first_place(count):
    indices = draw_indices((2, 5, 2, count), 3, 100)
    is_repeat = np.tril(indices[..., None] == indices[..., None, :], -1).any(axis=-1)
    expected = np.where(is_repeat | (indices < 0) | (indices >= 34), -1, indices)
    selection = reduced(indices, 3, 100)[1].selection
    np.testing.assert_array_equal(distinct(selection).indices, expected)


FORMS = {
    "a list": ([[[2, 2**40, -(2**40)]]], [2, -1, -1]),
    "int64": (np.int64([[[2**32 + 1, 1 - 2**32, 1]]]), [-1, -1, 1]),
    "uint64": (np.uint64([[[2**64 - 1, 2**32, 299]]]), [-1, -1, 299]),
    "uint32": (np.uint32([[[2**32 - 1, 2**31, 0]]]), [-1, -1, 0]),
    "int8": (np.int8([[[127, -128, 0]]]), [127, -1, 0]),
    "no entries": ([[[]]], [-1]),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_indices(name):
    given, expected = FORMS[name]
    for has_x64 in {False, "64" in name}:
        with jax.enable_x64(has_x64):
            indices = reduced(given, 1, 300)[1].selection.indices
        assert indices.dtype == np.int32 and indices.ravel().tolist() == expected


def test_indices_broadcast_along_the_batch():
    tokens, indices = draw((2, 3), 4, 9, d=8), draw_indices((3, 4, 1, 2), 2, 9)
    mask = fmha.key_selection(indices, block_size=2)
    out = fmha.dot_product_attention(*tokens, mask=mask, implementation="xla")
    check_forward([out], tokens, {"mask": spell(indices, 2, 4, 9)})


@pytest.mark.parametrize(("b", "t", "s"), [(0, 3, 5), (1, 0, 5), (1, 3, 0)])
def test_empty_arrays(b, t, s):
    mask = fmha.key_selection(np.zeros((b, t, 2, 3), np.int32), block_size=64)
    out = fmha.dot_product_attention(*draw(b, t, s, d=8), mask=mask)
    assert out.shape == (b, t, 4, 8) and not np.asarray(out).any()


def test_has_token_lists_only_where_flash_could_read_them():
    def lists(block_size, **options):
        config, operands = reduced(np.zeros((1, 8, 2, 3), np.int32), block_size, 300, **options)
        return jax.eval_shape(functools.partial(api.prepared, config), operands).selection.lists

    assert lists(64).shape == lists(100, implementation="flash").shape == (1, 2, 1, 24)
    assert lists(63) is None and lists(64, implementation="xla") is None


def call_with(indices, **options):
    return fmha.dot_product_attention(*draw(t=5, d=8), mask=fmha.key_selection(indices, **options))


GOOD = np.zeros((2, 5, 2, 3), np.int32)
MISTAKES = [
    (lambda: call_with(np.float32(GOOD)), TypeError, "indices must be integer"),
    (lambda: call_with(GOOD == 0), TypeError, "indices must be integer"),
    (lambda: call_with(GOOD[0, :, 0]), ValueError, r"pass indices\[..., None, :\]"),
    (lambda: call_with(GOOD[:, :1]), ValueError, r"\[..., T\] = \(2, 5\)"),
    (lambda: call_with(GOOD[[0, 0, 1]]), ValueError, r"\[..., T\] = \(2, 5\)"),
    (lambda: call_with(GOOD[:, :, [0, 0, 1]]), ValueError, "groups must divide the query heads"),
    (lambda: call_with(GOOD[:, :, :0]), ValueError, "groups must divide the query heads"),
    (lambda: call_with(GOOD, block_size=0), ValueError, "block_size must be an int"),
    (lambda: call_with(GOOD, block_size=(4, 4)), ValueError, "block_size must be an int"),
    (lambda: call_with(GOOD, block_size=2.0), TypeError, "block_size must be an int"),
    (lambda: fmha.block_mask(fmha.key_selection(GOOD)), TypeError, "KeySelection as mask="),
    (
        lambda: fmha.dot_product_attention(*draw(t=5, d=8), fmha.key_selection(GOOD)),
        TypeError,
        "Pass it to an attention call as mask=",
    ),
    (
        lambda: fmha.fp8_attention(*draw(t=5, d=8), mask=fmha.key_selection(GOOD)),
        TypeError,
        "unexpected keyword argument 'mask'",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
