"""KV caches as engines keep them: any order of axes, interleaved heads, and scales by token."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.conftest import ON_GPU, TOO_WIDE
from tests.support.caches import NEWEST, check_dense_cache, check_paged, check_ragged, in_layout
from tests.support.compare import check, draw, normal, random_mask
from tests.support.meshes import collectives, make_mesh

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
DENSE = ["".join(x) + "D" for x in itertools.permutations("BSK")]
POOLS = [x.replace("B", "P") for x in DENSE]


def scales(shape, dtype=np.float32, seed=0):
    """Over a factor of 8, so that another token's scale would show."""
    return (0.04 * 2 ** np.random.default_rng(seed).uniform(0, 3, shape)).astype(dtype)


def drawn_case(index):
    """The check, the arrays and the options of one call."""
    generator = np.random.default_rng([41, index])

    def one_of(*choices):
        return choices[generator.integers(len(choices))]

    kind, page_size = ("dense", "paged", "ragged")[index % 3], one_of(16, 16, 8, 5, 64, 256)
    b, t, k, d = 3, one_of(1, 1, 4, 37), one_of(1, 2, 3), one_of(64, 128, 128, 48)
    s = page_size * math.ceil(one_of(200, 700) / page_size)
    sizes = {"b": b, "t": t, "s": s, "n": k * one_of(1, 4, 7), "k": k, "d": d}
    options = {
        "kv_layout": (DENSE if kind == "dense" else POOLS)[index // 3 % 6],
        "query_seq_lengths": np.int32([t, 1, generator.integers(t + 1)]),
        "key_value_seq_lengths": np.int32([s, *generator.integers(t, s, 2)]),
        "stored": one_of(None, np.int8, np.int8, E4M3, E5M2),
        "local_window_size": one_of(None, None, (150, 2)),
    }
    if options["stored"] or one_of(False, True):
        for seed, name in enumerate(("key_scale", "value_scale")):
            shape = one_of((b, s, k), (b, s, k), (b, s, 1), (k,))
            options[name] = scales(shape, one_of(np.float32, jnp.bfloat16, jnp.float16), seed)
    arrays = draw(**sizes, dtype=one_of(jnp.bfloat16, jnp.float16))
    if kind == "dense":
        ids = np.zeros((b, t), np.int32), np.int32(random_mask((b, s))) - 1
        hides = one_of({}, {"mask": random_mask((b, 1, one_of(1, t), s))}, {"segment_ids": ids})
        return check_dense_cache, arrays, options | NEWEST | hides
    options |= {"interleaved": one_of(False, True), "is_causal": one_of(False, True)}
    options |= {"mask_mod": one_of(None, None, lambda b, h, q, kv: q // 96 == kv // 96)}
    return check_paged if kind == "paged" else check_ragged, [*arrays, page_size], options


@pytest.mark.long("flash-1[2-7]")
@pytest.mark.emulated("flash-[0-3]")
@pytest.mark.emulated("flash-[4-9]", "flash-1[0-7]", slow=True)
@pytest.mark.parametrize("index", range(54 if ON_GPU else 18))
def test_drawn_layouts_and_formats(index, own):
    run, arrays, options = drawn_case(index)
    run(*arrays, **options, implementation=own)


LENGTHS = {
    "query_seq_lengths": np.int32([20, 1, 0]),
    "key_value_seq_lengths": np.int32([300, 1, 9]),
}
BY_TOKEN = {"key_scale": scales((3, 320, 2)), "value_scale": scales((3, 320, 2), seed=1)}
CASES = {
    "one pool of scales": ({}, {"interleaved": "with scales", "stored": np.int8, **BY_TOKEN}),
    "small interleaved pages": ({"d": 128}, {"interleaved": True, "kv_layout": "KPSD"}),
    "heads of 256": ({"d": 256}, {"stored": np.int8, **BY_TOKEN}),
    "wide and interleaved": ({"d": 320}, {"interleaved": True, **BY_TOKEN}),
    "a latent": (
        {"n": 16, "k": 1, "d": 576},
        {"value_size": 512, "stored": E4M3, "key_scale": scales((3, 320, 1))},
    ),
}


@TOO_WIDE("flash-wide*", "flash-a latent")
@pytest.mark.emulated("*-one pool of scales")
@pytest.mark.emulated("*-heads of 256", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("name", CASES)
def test_pools(name, own):
    sizes, options = CASES[name]
    arrays = draw(**{"b": 3, "t": 20, "s": 320, "k": 2} | sizes)
    check_ragged(*arrays, 16, **LENGTHS, **options, implementation=own)


@pytest.mark.emulated
@pytest.mark.parametrize("unit", [1e-6, 300])
def test_float16_weights_keep_their_range_under_any_scale(unit, own):
    query, key, value = draw(b=1, t=2, s=600, k=2, dtype=jnp.float16)
    # The scales grow along the row, so that the kernel must change its unit on the way.
    scale = unit * scales((1, 600, 2)) * np.linspace(1, 9, 600, dtype="f")[None, :, None]
    value = np.float32(value) * scale[..., None] * min(5000, 10 / unit)
    options = {"key_scale": np.float32(1), "value_scale": scale, "implementation": own}
    check_dense_cache(query, key, value.astype(key.dtype), E5M2, **options)


@pytest.mark.emulated("*-many queries")
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param({"t": 300}, {"mask": np.tri(300, 320, dtype=bool)}, id="many queries"),
        pytest.param({"dtype": np.float32}, {}, id="float32"),
        pytest.param({"d": 40}, {}, id="an odd head size"),
    ],
)
def test_any_dense_call_takes_8_bits(sizes, options, own):
    arrays = draw(**{"b": 3, "t": 3, "s": 320, "k": 2} | sizes)
    check_dense_cache(*arrays, np.int8, **BY_TOKEN, **options, kv_layout="BKSD", implementation=own)


def in_the_layout(query, key, value, *bias, kv_layout, **options):
    batch = [*range(key.ndim - 3)]
    axes = {"B": batch, "S": [len(batch)], "K": [len(batch) + 1], "D": [len(batch) + 2]}
    order = [axis for letter in kv_layout for axis in axes[letter]]
    # Without the barrier, XLA would hand the kernels the arrays as they were.
    cache = jax.lax.optimization_barrier([x.transpose(order) for x in (key, value)])
    return fmha.dot_product_attention(query, *cache, *bias, kv_layout=kv_layout, **options)


TRAINING = {
    "BKSD": ({"t": 200, "n": 4, "k": 2}, {"is_causal": True}),
    "SKBD": ({"t": 70, "s": 1100, "d": 128}, {"key_value_seq_lengths": np.int32([1100, 30])}),
    "KBSD": ({"b": (2, 3), "t": 40, "k": 2}, {"bias": normal((4, 40, 40))}),
    "SBKD": ({"b": (), "t": 70, "k": 2, "d": 20}, {}),
    "KSBD": ({"t": 70, "k": 2, "dtype": np.float32}, {}),
    "BKSD, wide": ({"t": 130, "k": 2, "d": 320}, {"is_causal": True}),
}


@TOO_WIDE("flash-*wide")
@pytest.mark.refused("cudnn-KSBD", because="only bfloat16 and float16")
@pytest.mark.refused("cudnn-*wide", because="above 256")
@pytest.mark.emulated("*-BKSD")
@pytest.mark.emulated("*-KBSD", "*-KSBD", slow=True)
@pytest.mark.parametrize("name", TRAINING)
def test_training(name, implementation):
    sizes, options = TRAINING[name]
    attention = functools.partial(in_the_layout, kv_layout=name[:4])
    check(*draw(**sizes), **options, attention=attention, implementation=implementation)


def assert_near(actual, expected):
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=2**-6, atol=2**-6)


def test_forward_mode(own):
    arrays, tangents = draw(t=70, k=2), draw(t=70, k=2, seed=1)
    functions = functools.partial(in_the_layout, kv_layout="SKBD"), fmha.dot_product_attention
    assert_near(
        *(jax.jvp(functools.partial(f, implementation=own), arrays, tangents) for f in functions)
    )


def test_scales_of_a_wide_cache_have_gradients():
    query, key, value = draw(t=5, s=30, k=2, d=16, dtype=np.float32)
    key[:, 25:] = np.nan
    arrays = query, key, value, scales((2,)), scales((2, 30, 1))
    attention = functools.partial(
        fmha.dot_product_attention, key_value_seq_lengths=25, implementation="xla"
    )

    def in_place(q, k, v, of_k, of_v):
        return (attention(q, k, v, key_scale=of_k, value_scale=of_v) ** 2).sum()

    def by_hand(q, k, v, of_k, of_v):
        k = jnp.nan_to_num(k) * of_k[None, None, :, None]
        return (attention(q, k, v * of_v[..., None]) ** 2).sum()

    actual, expected = (jax.jit(jax.grad(f, range(5)))(*arrays) for f in (in_place, by_hand))
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-7)


def test_8_bits_have_no_derivatives():
    query, cache = normal((1, 2, 2, 16)), np.ones((1, 9, 2, 16), np.int8)
    options = {"key_scale": 1, "value_scale": 1, "implementation": "xla"}
    with pytest.raises(TypeError, match="in int8 has no derivatives"):
        jax.vjp(lambda x: fmha.dot_product_attention(x, cache, cache, **options), query)
    assert fmha.explain(query, cache, cache, **options).backward.implementation == "none"


@pytest.mark.parametrize("mapped", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("is_paged", [False, True], ids=["dense", "paged"])
def test_vmap_over_a_cache_and_its_scales(is_paged, mapped, own):
    query = normal((2, 2, 3, 4, 32))
    arrays = normal((2, 2, 2, 16, 32), E4M3), scales((2, 2, 2, 16))

    def attention(query, cache, scale):
        options = {"key_scale": scale, "value_scale": 0.5, "implementation": own}
        if not is_paged:
            return fmha.dot_product_attention(query, cache, cache, kv_layout="KBSD", **options)
        table = np.int32([[1, 0], [0, 1]])
        return fmha.paged_attention(query, cache, cache, table, 20, kv_layout="KPSD", **options)

    def example(i):
        return [x[0 if axis is None else i] for x, axis in zip(arrays, mapped, strict=True)]

    given = [x[0] if axis is None else x for x, axis in zip(arrays, mapped, strict=True)]
    expected = np.stack([jax.jit(attention)(query[i], *example(i)) for i in range(2)])
    assert_near(jax.jit(jax.vmap(attention, (0, *mapped)))(query, *given), expected)


@pytest.mark.parametrize("kv_layout", POOLS)
def test_append_writes_any_layout(kv_layout):
    pool, new = normal((5, 4, 3, 8), np.float32), normal((2, 3, 3, 8), np.float32, 1)
    arguments = new, [[4, 1], [2, -1]], [6, 5]
    expected = np.array(pool)
    expected[[4, 1, 1], [3, 0, 1]], expected[2, 2:] = new[0], new[1, :2]
    actual = fmha.append_to_pages(in_layout(pool, kv_layout), *arguments, kv_layout=kv_layout)
    np.testing.assert_array_equal(actual, in_layout(expected, kv_layout))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_append_takes_a_scale_for_each_token(is_ragged):
    new = normal((1, 3, 2, 8), np.float32)
    new[0, 1] = 0
    scale = np.abs(new).max(axis=-1) / 127
    rows = (lambda x: x[0]) if is_ragged else (lambda x: x)
    options = {"scale": rows(scale), "query_offsets": [0, 3] if is_ragged else None}
    pool = fmha.append_to_pages(np.ones((1, 3, 2, 8), np.int8), rows(new), [[0]], 3, **options)
    assert (np.abs(np.float32(pool) * scale[..., None] - new) <= 0.501 * scale[..., None]).all()
    assert not np.asarray(pool)[0, 1].any()


def serve(query, new, pool, of_pool, table, lengths, **options):
    """One step over an interleaved, head-major pool in int8."""
    scale = jnp.abs(new).max(axis=-1).astype(jnp.float32) / 127
    append = functools.partial(
        fmha.append_to_pages, page_table=table, key_value_seq_lengths=lengths, kv_layout="KPSD"
    )
    pool = append(pool, new, scale=scale)
    of_pool = append(of_pool[..., None], scale[..., None])[..., 0]
    forms = {"kv_layout": "KPSD", "interleaved": True, "key_scale": of_pool}
    out = fmha.paged_attention(query, pool, None, table, lengths, **forms, **options)
    return out, pool, of_pool


BY_HEAD = *[P(None, None, "model")] * 2, P("model"), P("model"), P(), P()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharding_by_heads_sends_nothing(kind):
    pool = np.int8(normal((4, 4, 8, 32), np.float32) * 20)
    arrays = normal((2, 3, 8, 32)), normal((2, 3, 4, 32)), pool, scales(pool.shape[:-1])
    arrays += np.int32([[2, 0], [1, 3]]), np.int32([16, 11])
    step = jax.jit(functools.partial(serve, implementation="xla"))
    expected = step(*arrays)
    with jax.set_mesh(make_mesh(kind, model=2)):
        placed = jax.device_put(arrays, BY_HEAD)
        compiled = step.lower(*placed).compile()
        assert_near(jax.device_get(compiled(*placed)), expected)
    assert not collectives(compiled)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_cache_and_its_scales_may_be_sharded_along_the_keys(kind):
    query, cache = normal((2, 1, 4, 32)), np.int8(normal((2, 2, 256, 32), np.float32) * 20)

    def attention(query, cache, scale, call=fmha.dot_product_attention):
        options = {"key_scale": scale, "value_scale": scale, "implementation": "xla"}
        return call(query, cache, cache, kv_layout="BKSD", **options)

    expected = jax.jit(attention)(query, cache, scale := scales(cache.shape[:-1]))
    with jax.set_mesh(make_mesh(kind, model=4)):
        placed = jax.device_put((query, cache, scale), (P(), *[P(None, None, "model")] * 2))
        assert_near(jax.device_get(jax.jit(attention)(*placed)), expected)
        assert attention(*placed, fmha.explain).split == "keys along model"


def _typed(devices, shape, dtype=jnp.bfloat16, spec=P()):  # noqa: B008
    sharding = NamedSharding(Mesh(devices, "model"), spec)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def serving(devices, implementation):
    shapes = (16, 1, 32, 128), (16, 1, 16, 128), (16, 8192, 16, 128), (16, 8192, 16)
    dtypes = jnp.bfloat16, jnp.bfloat16, np.int8, np.float32, np.int32, np.int32
    arrays = map(functools.partial(_typed, devices), (*shapes, (16, 512), (16,)), dtypes, BY_HEAD)
    step = functools.partial(serve, implementation=implementation)
    return jax.jit(step, donate_argnums=(2, 3)).lower(*arrays)


def decoding(devices, implementation, kv_layout, stored):
    shape = tuple({"B": 16, "S": 8192, "K": 8}[x] for x in kv_layout[:-1])

    def step(query, key, value, scale, mask):
        options = {"key_scale": scale, "value_scale": scale} if stored == np.int8 else {}
        options |= {"kv_layout": kv_layout, "implementation": implementation}
        return fmha.dot_product_attention(query, key, value, mask=mask, **options)

    cache = _typed(devices, (*shape, 128), stored)
    more = _typed(devices, shape), _typed(devices, (16, 1, 1, 8192), bool)
    return jax.jit(step).lower(_typed(devices, (16, 1, 32, 128)), cache, cache, *more)


def training(devices, implementation):
    def loss(query, key, value):
        options = {"kv_layout": "BKSD", "implementation": implementation}
        return fmha.dot_product_attention(query, key, value, **options).sum()

    cache = _typed(devices, (16, 8, 8192, 128))
    return jax.jit(jax.grad(loss, (1, 2))).lower(_typed(devices, (16, 256, 8, 128)), cache, cache)


# What these give only names an array that is there already.
_FREE = "parameter", "bitcast", "get-tuple-element"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lower", "count", "arguments"),
    [
        *((decoding, 1, (x, "BKSD", np.int8)) for x in ("flash", "xla")),
        *((decoding, 1, (x, "SKBD", jnp.bfloat16)) for x in ("flash", "xla")),
        (serving, 1, ("flash",)),
        (serving, 2, ("flash",)),
        (serving, 1, ("xla",)),
        (training, 1, ("flash",)),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_no_operation_has_the_size_of_the_cache(absent_gpus, lower, count, arguments):
    hlo = absent_gpus.hlo(lower, count, *arguments)
    # Unanchored, the search would be quadratic in the lines that hold a kernel's binary.
    large = [
        line
        for line, shape, name in re.findall(r"(?m)^(.* = \w+\[([\d,]+)\]\S* ([\w-]+)\(.*)", hlo)
        if math.prod(map(int, shape.split(","))) >= 16 * 8192 * 8 * 128 // count
        and name not in _FREE
        # The scatter of the new tokens writes in place.
        and "scatter" not in line
    ]
    assert not large


POOL = np.zeros((4, 8, 2, 32), jnp.bfloat16)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kv_layout": "BKSD"}, "letters of \"PSKD\" in any order, with D last.* got 'BKSD'"),
        ({"kv_layout": "PKDS"}, "with D last"),
        ({"kv_layout": "PKSD"}, r"12 in query and 8 in key_pages, read as \[pages, K, page_size"),
        ({"interleaved": True}, "pass value_pages=None"),
        (
            {"interleaved": True, "key_pages": POOL[:, :, :1], "value_pages": None},
            r"an even number of heads.* got 1 in key_pages.* \(4, 8, 1, 32\)",
        ),
        ({"key_scale": np.ones((4, 2, 8))}, r"without D, \(4, 8, 2\).* of shape \(4, 2, 8\)\.$"),
        ({"value_scale": np.ones((4, 8, 2, 1))}, r"Pass value_scale\[\.\.\., 0\]"),
        ({"key_pages": lambda: jax.new_ref(jnp.asarray(POOL))}, r"jax.Ref.* key_pages\[\.\.\.\]"),
    ],
)
def test_bad_pools(changes, cause):
    arguments = {"key_pages": POOL, "value_pages": POOL, "page_table": [[0]]}
    arguments |= {name: x() if callable(x) else x for name, x in changes.items()}
    with pytest.raises((TypeError, ValueError), match=cause):
        fmha.paged_attention(normal((1, 1, 12, 32)), key_value_seq_lengths=1, **arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_layout": "SKBD"}, r'\(S, K, 3, 16\) under kv_layout="SKBD".* got \(3, 9, 2, 16\)'),
        ({"key_scale": np.ones((3, 9))}, r"that of key without D, \(3, 9, 2\)"),
        ({"mask": np.ones((3, 5, 9), bool)}, r"pass mask\[:, None\]"),
        ({"mask": np.ones((3, 5, 8), bool)}, r"got \(3, 5, 8\)\.$"),
    ],
)
def test_bad_dense_caches(options, cause):
    with pytest.raises(ValueError, match=cause):
        fmha.dot_product_attention(*draw(b=3, t=5, s=9, k=2, d=16), **options)
