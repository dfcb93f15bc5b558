"""Naive float32 attention in NumPy. It shares no code with the package."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.settings import lenient


def keep_mask(batch, t, s, options):
    """[..., 1, T, S] from every option that hides keys, except the dense mask."""

    def length(name, size):
        given = options.get(name)
        given = size if given is None else np.clip(np.asarray(given, np.int64), 0, size)
        return np.broadcast_to(given, batch)[..., None, None, None]

    q_length, kv_length = length("query_seq_lengths", t), length("key_value_seq_lengths", s)
    i, j = np.arange(t)[:, None], np.arange(s)
    keep = (i < q_length) & (j < kv_length)
    position = i + kv_length - q_length if options.get("causal_alignment") == "bottom_right" else i
    if options.get("is_causal"):
        keep &= j <= position
    window = options.get("local_window_size")
    left, right = window if isinstance(window, tuple) else (window, window)
    if left is not None:
        keep &= j >= position - left
    if right is not None:
        keep &= j <= position + right
    if (ids := options.get("segment_ids")) is not None:
        q_ids, kv_ids = ids if isinstance(ids, tuple) else (ids, ids)
        q_ids, kv_ids = q_ids[..., None, :, None], kv_ids[..., None, None, :]
        keep &= (q_ids == kv_ids) & (q_ids >= 0)
    return keep


def real_rows(batch, t, options):
    """[..., 1, T, 1], false for padding."""
    lengths, ids = options.get("query_seq_lengths"), options.get("segment_ids")
    real = np.arange(t) < (t if lengths is None else np.asarray(lengths)[..., None])
    if ids is not None:
        real = real & (np.asarray(ids[0] if isinstance(ids, tuple) else ids) >= 0)
    return np.broadcast_to(real, (*batch, t))[..., None, :, None]


@functools.lru_cache(1)
def kept_by(mask_mod, shape):
    """[..., N, T, S], as JAX itself evaluates the predicate."""
    *batch, n, t, s = shape
    places = np.ix_(*(np.arange(x, dtype=np.int32) for x in (np.prod(batch, dtype=int), n, t, s)))
    with lenient(), jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.jit(jnp.vectorize(mask_mod))(*places)).reshape(shape)


def _sum_to(shape, x):
    x = x.sum(axis=tuple(range(x.ndim - len(shape))))
    return np.sum(x, axis=tuple(a for a, size in enumerate(shape) if size == 1), keepdims=True)


def _modified(scores, options):
    """Also returns the pull-back to the scores and to what is learned. The modifier broadcasts."""
    cap, score_mod, learned = map(options.get, ("logits_soft_cap", "score_mod", "learned"))
    if cap is None and score_mod is None:
        return scores, lambda d_scores: (d_scores, None)
    *batch, n, t, s = scores.shape
    example = np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1, 1, 1)
    places = example, np.arange(n)[:, None, None], np.arange(t)[:, None], np.arange(s)

    def modify(scores, learned):
        scores = scores if cap is None else cap * jnp.tanh(scores / cap)
        if score_mod is None:
            return scores
        function = score_mod if learned is None else score_mod(learned)
        return jnp.broadcast_to(function(scores, *map(jnp.int32, places)), scores.shape)

    with lenient(), jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        modified, pull_back = jax.vjp(
            modify, scores, None if learned is None else np.float32(learned)
        )

    def on_the_host(d_scores):
        with lenient(), jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
            d_logits, d_learned = jax.device_get(pull_back(np.float32(d_scores)))
        return np.where(d_scores == 0, 0, d_logits), d_learned

    return np.asarray(modified), on_the_host


@np.errstate(over="ignore", invalid="ignore")
def attention(primals, cotangents, options, rounded=lambda x: x):
    """Returns out, lse, dq, dk, dv and the gradients of any bias, sinks and learned array.

    With the option `learned`, `score_mod` takes that array and returns the modifier.
    `primals` is (query, key, value) or (query, key, value, bias), and `cotangents` is (d_out,) or
    (d_out, d_lse). `rounded` is applied wherever plain 16-bit attention would store a value.
    """
    query, key, value, *bias = (np.asarray(x, np.float32) for x in primals)
    d_out, *d_lse = (np.asarray(x, np.float32) for x in cotangents)
    *batch, t, n, d = query.shape
    s, k = key.shape[-3:-1]
    q, d_out = query.swapaxes(-2, -3), d_out.swapaxes(-2, -3)
    key, value = (np.repeat(x, n // k, axis=-2).swapaxes(-2, -3) for x in (key, value))
    scale = np.float32(d**-0.5 if options.get("scale") is None else options["scale"])

    keep = keep_mask(batch, t, s, options)
    if options.get("mask") is not None:
        keep = keep & options["mask"]
    if options.get("mask_mod") is not None:
        keep = keep & kept_by(options["mask_mod"], (*batch, n, t, s))
    scores, through_modifiers = _modified(rounded(q @ key.mT) * scale, options)
    scores = np.where(keep, scores + sum(bias), -np.inf)
    sinks = np.float32(-np.inf if options.get("sinks") is None else options["sinks"])
    sinks = np.where(real_rows(batch, t, options), np.reshape(sinks, (-1, 1, 1)), -np.inf)
    peak = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    live = peak != -np.inf
    weights, sink_weights = (np.exp(x - np.where(live, peak, 0)) for x in (scores, sinks))
    sink_weights = np.where(sinks == np.inf, 1, sink_weights)
    total = np.where(live, weights.sum(axis=-1, keepdims=True) + sink_weights, 1)
    weights /= total
    dropout = np.float32(options.get("dropout_mask", True) / (1 - options.get("dropout_rate", 0)))
    stored = rounded(weights * dropout)
    out, lse = rounded(stored @ value), (peak + np.log(total))[..., 0]

    d_weights = rounded(d_out @ value.mT) * dropout
    shift = sum(x.mT[..., None] for x in d_lse) - (weights * d_weights).sum(axis=-1, keepdims=True)
    d_scores = rounded(weights * (d_weights + shift))
    d_logits, d_learned = through_modifiers(d_scores)
    d_logits = rounded(d_logits * scale)
    d_sinks = _sum_to((n, 1, 1), rounded(rounded(sink_weights / total) * shift)).ravel()
    others = {"sinks": d_sinks, "learned": d_learned}

    def per_kv_head(x):
        return rounded(rounded(x).swapaxes(-2, -3).reshape(*batch, s, k, n // k, -1).sum(axis=-2))

    return (
        out.swapaxes(-2, -3),
        lse.mT,
        rounded(d_logits @ key).swapaxes(-2, -3),
        per_kv_head(d_logits.mT @ q),
        per_kv_head(stored.mT @ d_out),
        *(rounded(_sum_to(x.shape, d_scores)) for x in bias),
        *(rounded(x) for name, x in others.items() if options.get(name) is not None),
    )
