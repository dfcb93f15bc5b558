"""Turns dense keys and values into caches whose unused parts are as bad as allowed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from tests.support.compare import check_forward, split_options, with_nan_padding
from tests.support.jaxprs import explain_cudnn
from tests.support.oracle import keep_mask, kept_by
from tests.support.selections import spell

NEWEST = {"is_causal": True, "causal_alignment": "bottom_right"}
_ONLY_PAGED = "local_window_size", "draft_mask", "is_causal", "mask_mod"
_SCALES = "key_scale", "value_scale"


def _unseen(query, key, options):
    """[B, S]: the keys that no row sees."""
    return ~keep_mask(key.shape[:1], query.shape[1], key.shape[1], options).any(axis=(1, 2))


def tree(tokens, children=2):
    """A draft mask in which each token sees itself and its ancestors."""
    kept = np.eye(tokens, dtype=bool)
    for token in range(1, tokens):
        kept[token] |= kept[(token - 1) // children]
    return kept


def _positions(b, t, s, options):
    """Of the queries and the keys, and which keys each query sees but for a window."""
    q_lengths, kv_lengths = (
        np.broadcast_to(np.clip(options.get(f"{side}_seq_lengths", size), 0, size), b)
        for side, size in (("query", t), ("key_value", s))
    )
    draft = np.broadcast_to(options.get("draft_mask", np.tri(t, dtype=bool)), (b, t, t))
    rows, keys = np.zeros((b, t), np.int32), np.tile(np.arange(s, dtype=np.int32), (b, 1))
    is_open = not options.get("is_causal", True) and "draft_mask" not in options
    sees = np.zeros((b, t, s), bool)
    for i, (new, length) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        older = length - new
        rows[i, :new] = older + draft[i, :new, :new].sum(axis=1) - 1
        sees[i, :new, : max(older, 0)] = True
        for j in range(max(-older, 0), new):
            keys[i, older + j], sees[i, :new, older + j] = rows[i, j], draft[i, :new, j] | is_open
    return rows, keys, sees


def as_a_dense_call(query, key, options):
    """The options of `paged_attention` as the oracle takes them."""
    (b, t, *_), s = query.shape, key.shape[1]
    rows, keys, sees = _positions(b, t, s, options)
    window = options.get("local_window_size")
    left, right = (
        t + s if x is None else x for x in (window if isinstance(window, tuple) else [window] * 2)
    )
    distances = rows[..., None] - keys[:, None]
    dense = {x: y for x, y in options.items() if x not in _ONLY_PAGED}
    dense["mask"] = (sees & (distances <= left) & (-distances <= right))[:, None]
    if (chosen := options.get("mask")) is not None:
        dense["mask"] = dense["mask"] & spell(chosen.indices, chosen.block_size, query.shape[2], s)

    def at_positions(b, h, q, kv):
        return b, h, jnp.asarray(rows)[b, q], jnp.asarray(keys)[b, kv]

    if (mask_mod := options.get("mask_mod")) is not None:
        shape = b, query.shape[2], t, s
        dense["mask"] = dense["mask"] & kept_by(lambda *x: mask_mod(*at_positions(*x)), shape)
    if (score_mod := options.get("score_mod")) is not None:
        dense["score_mod"] = lambda score, *x: score_mod(score, *at_positions(*x))
    return dense


def _unused(query, key, options):
    """[B, S]: the keys that no row sees, but for the new ones under a draft."""
    is_seen = as_a_dense_call(query, key, options)["mask"].any(axis=(1, 2))
    if "draft_mask" not in options:
        return ~is_seen
    return ~is_seen & _unseen(query, key, options | NEWEST | {"local_window_size": 0})


def _with_nan(tokens, where):
    return np.where(where[..., None, None], np.nan, tokens).astype(tokens.dtype)


def paginate(key, value, page_size, unseen):
    """Shuffled pools with NaN in every unseen token, and a table with nonsense for unseen pages."""
    b, s = key.shape[:2]
    generator, count = np.random.default_rng(0), b * s // page_size
    # The first and the last page, which entries out of range lead to, stay unused.
    table = 1 + generator.permutation(count).astype(np.int32)
    pools = []
    for tokens in key, value:
        pool = np.full((count + 2, page_size, *tokens.shape[2:]), np.nan, tokens.dtype)
        pool[table] = _with_nan(tokens, unseen).reshape(count, *pool.shape[1:])
        pools.append(pool)
    nonsense = generator.choice(np.int32([-1, -(2**31), 0, count + 2, 2**31 - 1]), count)
    return *pools, np.where(unseen.reshape(count, -1).all(axis=1), nonsense, table).reshape(b, -1)


def _run(function, arrays, options):
    data, static = split_options(options)
    if isinstance(static.get("mask"), fmha.KeySelection):
        data["mask"] = static.pop("mask")
    return jax.jit(functools.partial(function, return_residual=True, **static))(*arrays, **data)


def _in_format(tokens, stored, scale):
    """The stored entries, in the tokens' own dtype, and the true ones."""
    if scale is None:
        return tokens, tokens
    scale = np.float32(scale)[..., None]
    entries = np.float32(tokens) / scale
    entries = np.clip(np.round(entries), -128, 127) if stored == np.int8 else entries
    entries = entries.astype(stored or tokens.dtype)
    return entries.astype(tokens.dtype), np.float32(entries) * scale


def in_layout(array, kv_layout):
    """Of keys or values [B or P, S, K, D], or of their scales, in an array of its own."""
    order = ["BSK".index(x) for x in kv_layout[:-1].replace("P", "B")]
    return np.ascontiguousarray(array.transpose(*order, *range(3, array.ndim)))


def _interleaved(keys, values):
    return np.stack([keys, values], axis=3).reshape(*keys.shape[:2], -1, *keys.shape[3:])


def _narrowed(entries, stored):
    if stored == np.int8:
        entries = np.nan_to_num(np.float32(entries), nan=99)
    return np.float32(entries).astype(stored) if stored else entries


def _in_formats(key, value, stored, options):
    """The stored keys and values in their own dtype, and the true ones."""
    pairs = zip((key, value), _SCALES, strict=True)
    return zip(*(_in_format(x, stored, options.get(name)) for x, name in pairs), strict=True)


def _cache(query, key, value, page_size, stored, options):
    """The pools and the table, the call's options, and the primals that they stand for.

    In `options`, a scale by token is [B, S, K or 1]. Under `interleaved="with scales"`, the two
    scales share a pool too.
    """
    entries, (true_key, true_value) = _in_formats(key, value, stored, options)
    unused, layout = _unused(query, key, options), options.get("kv_layout", "PSKD")
    *pools, table = paginate(*entries, page_size, unused)
    scales = {
        name: paginate(*[options[name][..., None]] * 2, page_size, unused)[0][..., 0]
        for name in _SCALES
        if np.ndim(options.get(name)) == 3
    }
    if options.get("interleaved") == "with scales":
        scales = {"key_scale": _interleaved(*scales.values())}
        options = options | {"value_scale": None, "interleaved": True}
    if options.get("interleaved"):
        pools = [_interleaved(*pools)]
    if size := options.get("value_size"):
        pools, true_value = pools[:1], true_key[..., :size]
    pools = [*(in_layout(_narrowed(x, stored), layout) for x in pools), None][:2]
    options = options | {name: in_layout(x, layout) for name, x in scales.items()}
    return (*pools, table), options, (query, true_key, true_value)


def check_paged(query, key, value, page_size, stored=None, **options):
    """`stored` is the pages' dtype, if they have 8 bits. A `mask` is a `KeySelection`."""
    cache, given, primals = _cache(query, key, value, page_size, stored, options)
    arrays = with_nan_padding(query, options, "query"), *cache
    actual = _run(fmha.paged_attention, arrays, given)
    check_forward(actual, primals, as_a_dense_call(query, key, options))


def check_dense_cache(query, key, value, stored=None, **options):
    """`dot_product_attention` over a cache in any format, with NaN in padding and its scales."""
    entries, true = _in_formats(key, value, stored, options)
    layout = options.get("kv_layout", "BSKD")

    def spoiled(tokens):
        return in_layout(with_nan_padding(tokens, options, "key_value"), layout)

    by_token = (name for name in _SCALES if np.ndim(options.get(name)) == 3)
    scales = {name: spoiled(options[name][..., None])[..., 0] for name in by_token}
    arrays = (
        with_nan_padding(query, options, "query"),
        *(_narrowed(spoiled(x), stored) for x in entries),
    )
    actual = _run(fmha.dot_product_attention, arrays, options | scales)
    check_forward(actual, (query, *true), options)


_BEFORE, _AFTER = 2, 5


def _is_new(query, lengths):
    return np.arange(query.shape[1]) < lengths[:, None]


def ragged_batch(query, key, value, page_size, stored=None, **options):
    """The arrays of `ragged_paged_attention`, from padded queries. Some rows have no owner."""
    lengths = options["query_seq_lengths"]
    rows = query[_is_new(query, lengths)]
    filler = np.full((_BEFORE + _AFTER, *rows.shape[1:]), np.nan, rows.dtype)
    cache, *_ = _cache(query, key, value, page_size, stored, options)
    return {
        "query": np.concatenate([filler[:_BEFORE], rows, filler[_BEFORE:]]),
        **dict(zip(("key_pages", "value_pages", "page_table"), cache, strict=True)),
        "key_value_seq_lengths": options["key_value_seq_lengths"],
        "query_offsets": np.cumsum([_BEFORE, *lengths], dtype=np.int32),
    }


def _ragged_selection(chosen, is_new):
    """From indices [B, T, G, count]. The rows without an owner choose the first block."""
    indices = np.pad(np.asarray(chosen.indices)[is_new], [(_BEFORE, _AFTER), (0, 0), (0, 0)])
    return fmha.key_selection(indices, block_size=chosen.block_size)


def check_ragged(query, key, value, page_size, stored=None, **options):
    """It takes what `check_paged` does, and packs the queries and their selection itself."""
    arrays = ragged_batch(query, key, value, page_size, stored, **options)
    _, given, primals = _cache(query, key, value, page_size, stored, options)
    own = {name: x for name, x in given.items() if not name.endswith("seq_lengths")}
    if "mask" in own:
        own["mask"] = _ragged_selection(own["mask"], _is_new(query, options["query_seq_lengths"]))
    padded = []
    for result, empty in zip(
        _run(fmha.ragged_paged_attention, arrays.values(), own), (0, -np.inf), strict=True
    ):
        result = np.asarray(result)
        assert (result[:_BEFORE] == empty).all() and (result[-_AFTER:] == empty).all()
        padded.append(np.full((*query.shape[:2], *result.shape[1:]), empty, result.dtype))
        padded[-1][_is_new(query, options["query_seq_lengths"])] = result[_BEFORE:-_AFTER]
    check_forward(padded, primals, as_a_dense_call(query, key, options))


def check_decoding(query, key, value, **options):
    """Also asserts that the call takes the route for caches."""
    adapters = dict(explain_cudnn(query, key, value, **options).forward.adapters)
    assert adapters.keys() & {"split_kv_cache", "split_off_edges"}
    cache = (_with_nan(x, _unseen(query, key, options)) for x in (key, value))
    arrays = with_nan_padding(query, options, "query"), *cache
    actual = _run(fmha.dot_product_attention, arrays, options | {"implementation": "cudnn"})
    check_forward(actual, (query, key, value), options)
