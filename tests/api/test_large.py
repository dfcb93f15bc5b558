"""Large problems on a GPU: their results, and their memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods
from tests.conftest import TOO_WIDE
from tests.support.compare import normal
from tests.support.jaxprs import compiled_step, shapes, total_bytes, training_step
from tests.support.settings import lenient

pytestmark = pytest.mark.gpu

LLAMA = {"b": 2, "t": 8192, "n": 32, "k": 8, "d": 128}


def on_device(sizes):
    """Random arrays too large to draw on the host."""
    return [
        jax.jit(lambda seed, x=x: jax.random.normal(jax.random.key(seed), x.shape, x.dtype))(seed)
        for seed, x in enumerate(shapes(**sizes))
    ]


@jax.jit
def relative_error(actual, expected):
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(((actual - expected) ** 2).sum() / (expected**2).sum())


@pytest.mark.parametrize("cause", ["deterministic_grad", "bias"])
def test_quadratic_workspaces_stay_within_2_gb(cause):
    bias = jax.ShapeDtypeStruct((1, 32, 8192, 8192), jnp.bfloat16)
    primals = [*shapes(**LLAMA), *[bias] * (cause == "bias")]
    options = {"deterministic_grad": cause != "bias", "implementation": "cudnn"}
    step = compiled_step(primals, is_causal=True, **options)
    temporary = step.memory_analysis().temp_size_in_bytes
    print(f"{cause}: {temporary / 1e9:.2f} GB of temporaries")
    assert temporary <= 2e9


@pytest.mark.large
def test_sliced_deterministic_gradients_on_llama():
    arrays = on_device(LLAMA)
    step = training_step(is_causal=True, deterministic_grad=True, implementation="cudnn")
    first = step(arrays, arrays[0])
    for _ in range(10):
        assert all(map(jnp.array_equal, first, step(arrays, arrays[0])))
    usual = training_step(is_causal=True, implementation="cudnn")(arrays, arrays[0])
    assert max(map(relative_error, first, usual)) < 0.005


@pytest.mark.large
@pytest.mark.parametrize(
    ("kernels", "case"),
    [("cudnn", "plain"), ("flash", "plain"), ("flash", "ids"), ("flash", "deterministic")],
)
def test_131072_tokens_in_linear_memory(kernels, case):
    sizes = LLAMA | {"b": 1, "t": 131072}
    options = {"implementation": kernels, "deterministic_grad": case == "deterministic"}

    def ids(t):
        return {"segment_ids": np.arange(t, dtype=np.int32) * 3 // t} if case == "ids" else {}

    long, short = (
        compiled_step(shapes(**sizes | {"t": t}), ids(t), is_causal=True, **options)
        for t in (131072, 13107)
    )
    print(f"{total_bytes(long) / 1e9:.2f} GB against {total_bytes(short) / 1e9:.3f} GB")
    assert total_bytes(long) <= 11 * total_bytes(short)

    query, key, value = on_device(sizes)
    results = long([query, key, value], query, **ids(131072))
    # The last rows, with the last keys' gradients, depend on no other query.
    tail = query[:, -256:]
    step = training_step(is_causal=True, causal_alignment="bottom_right", implementation="xla")
    pairs = {name: (x[-256:], x) for name, x in ids(131072).items()}
    for actual, expected in zip(results, step([tail, key, value], tail, **pairs), strict=True):
        assert relative_error(actual[:, -256:], expected[:, -256:]) < 0.01


@pytest.mark.large
def test_more_than_2_to_the_31_elements(fused):
    small = on_device({"b": 1, "t": 128, "n": 8, "k": 1, "d": 128})
    step = training_step(is_causal=True, implementation=fused)
    copies = 2**31 // small[0].size + 3

    @jax.jit
    def worst_errors(small):
        large = [jnp.broadcast_to(x, (copies, *x.shape[1:])) for x in small]
        pairs = zip(step(large, large[0]), step(small, small[0]), strict=True)
        return [abs(a - b).max() / abs(b).max() for a, b in pairs]

    assert all(error < 0.01 for error in worst_errors(small))


@pytest.mark.large
@pytest.mark.parametrize("grown", ["tokens", "bias"])
def test_a_bias_gradient_over_2_to_the_31_elements(grown):
    t = 16 if grown == "tokens" else 2048
    small = [*on_device({"b": 1, "t": t, "n": 4, "k": 4, "d": 64}), normal((1, 4, t, t), "f")]
    small[3] = small[3].astype(jnp.float32 if grown == "tokens" else jnp.bfloat16)
    copies = 2**31 // max(x.size for x in small) + 3
    step = training_step(is_causal=True, implementation="cudnn")

    @jax.jit
    def worst_error(small):
        large = [jnp.broadcast_to(x, (copies, *x.shape[1:])) for x in small]
        if grown == "tokens":
            actual = step([*large[:3], small[3]], large[0])[-1] / copies
        else:
            actual = step(large, large[0])[-1]
        expected = step(small, small[0])[-1]
        return abs(actual - expected).max() / abs(expected).max()

    assert worst_error(small) < 0.01


@pytest.mark.large
def test_answers_to_one_prompt_train_at_131072_tokens_in_little_more_memory_than_causal():
    sizes, prompt, answer = LLAMA | {"b": 1, "t": 131072}, 16384, 14336
    ids = np.repeat(np.arange(9), [prompt, *[answer] * 8])
    masked, causal = (
        compiled_step(shapes(**sizes), implementation="flash", **options)
        for options in ({"mask_mod": mask_mods.shared_prefix(ids)}, {"is_causal": True})
    )
    print(f"{total_bytes(masked) / 1e9:.2f} GB against {total_bytes(causal) / 1e9:.2f} GB")
    assert total_bytes(masked) < 1.2 * total_bytes(causal)

    arrays = on_device(sizes)
    alone = [jnp.concatenate([x[:, :prompt], x[:, -answer:]], axis=1) for x in arrays]
    expected = training_step(is_causal=True, implementation="cudnn")(alone, alone[0])
    for actual, wanted in zip(masked(arrays, arrays[0]), expected, strict=True):
        assert relative_error(actual[:, -answer:], wanted[:, -answer:]) < 0.01


def test_packing_needs_little_more_memory_than_plain_causal(fused):
    arrays = shapes(**LLAMA | {"b": 1, "t": 65536})
    ids = {"segment_ids": jax.ShapeDtypeStruct((1, 65536), jnp.int32)}
    options = {"is_causal": True, "implementation": fused}
    packed, plain = (total_bytes(compiled_step(arrays, x, **options)) for x in (ids, {}))
    print(f"packed: {packed / 1e9:.2f} GB against {plain / 1e9:.2f} GB")
    assert packed <= 1.3 * plain


@pytest.mark.large
@pytest.mark.parametrize("documents", [64, 515], ids=["65536 tokens", "over 2^31 elements"])
def test_a_long_packed_row_equals_its_documents_apart(documents, fused):
    small = on_device(LLAMA | {"b": 1, "t": 1024})
    step = training_step(is_causal=True, implementation=fused)

    @jax.jit
    def worst_errors(small, ids):
        row = [jnp.tile(x, (1, documents, 1, 1)) for x in small]
        pairs = zip(step(row, row[0], segment_ids=ids), step(small, small[0]), strict=True)
        return [abs(a.reshape(-1, *b.shape[1:]) - b).max() / abs(b).max() for a, b in pairs]

    assert all(error < 0.01 for error in worst_errors(small, np.arange(documents * 1024) // 1024))


@pytest.mark.large
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (
            {"t": 8192, "n": 8, "k": 4, "d": 256},
            {
                "logits_soft_cap": 50,
                "local_window_size": 4095,
                "segment_ids": np.arange(8192) // 6000,
            },
        ),
        ({"t": 4096, "n": 64, "k": 8, "d": 64}, {"local_window_size": 127}),
    ],
    ids=["Gemma 2", "sinks"],
)
def test_a_layer_trains_as_it_does_blockwise(sizes, options, fused):
    t, n, k, d = sizes.values()
    tokens = jax.random.normal(jax.random.key(0), (1, t, 256), jnp.bfloat16)
    widths = {"query": n, "key": k, "value": k, "out": n}
    params = {
        name: normal((256, heads, d), np.float32, i) / 16
        for i, (name, heads) in enumerate(widths.items())
    }
    params |= {} if "logits_soft_cap" in options else {"sinks": np.zeros(n, np.float32)}
    optimizer = optax.adam(2e-3)

    def loss(params, implementation):
        weights = {name: params[name].astype(tokens.dtype) for name in widths}
        out = fmha.dot_product_attention(
            *(jnp.einsum("btw,wnd->btnd", tokens, weights[x]) for x in ("query", "key", "value")),
            sinks=params.get("sinks"),
            is_causal=True,
            implementation=implementation,
            **options,
        )
        return jnp.float32((jnp.einsum("btnd,wnd->btw", out, weights["out"]) - tokens) ** 2).mean()

    @functools.partial(jax.jit, static_argnums=0)
    def train(implementation):
        def step(state, _):
            value, gradients = jax.value_and_grad(loss)(state[0], implementation)
            with lenient():
                updates, moments = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), value

        return jax.lax.scan(step, (params, optimizer.init(params)), length=30)[1]

    ours, blockwise = train(fused), train("xla")
    print(f"loss {ours[0]:.3f} -> {ours[-1]:.3f}, and {blockwise[-1]:.3f} blockwise")
    assert ours[-1] < 0.5 * ours[0]
    np.testing.assert_allclose(ours, blockwise, rtol=0.02, atol=2e-3)


@TOO_WIDE("flash-*")
@pytest.mark.large
@pytest.mark.parametrize("t", [4096, 65536])
def test_head_size_512_trains_where_plain_attention_has_no_room(t, own):
    """At 65536 tokens the scores alone would take 275 GB."""
    query, key, value = arrays = on_device({"b": 1, "t": t, "n": 16, "k": 4, "d": 512})
    step = compiled_step(arrays, is_causal=True, implementation=own)
    print(f"{total_bytes(step) / 1e9:.2f} GB")
    assert total_bytes(step) < 12 * query.nbytes + 2e9

    @jax.jit
    @lenient()
    def last_rows(tail, key, value):
        mask = jnp.tri(256, t, t - 256, bool)
        wide = (x.astype(jnp.float32) for x in (tail, key, value))
        out, pull_back = jax.vjp(functools.partial(jax.nn.dot_product_attention, mask=mask), *wide)
        return out, *pull_back(tail.astype(jnp.float32))

    results = zip(step(arrays, query), last_rows(query[:, -256:], key, value), strict=True)
    for actual, expected in results:
        assert relative_error(actual[:, -256:], expected[:, -256:]) < 0.01
