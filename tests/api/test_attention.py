"""Outputs and gradients for each shape, dtype and option, on both backends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.support.compare import check, draw, normal, random_mask
from tests.support.settings import lenient

BOTTOM_RIGHT = {"causal_alignment": "bottom_right"}


def label(case):
    return ",".join(f"{k}={getattr(v, '__name__', v)}" for k, v in case.items()).replace(" ", "")


def lengths(queries, keys):
    return {"query_seq_lengths": np.int32(queries), "key_value_seq_lengths": np.int32(keys)}


@pytest.mark.crossed
@pytest.mark.slow_on_cpu("cudnn-full-*")
@pytest.mark.emulated("*causal*", slow=True)
@pytest.mark.emulated(
    "*causal-t=128,*", "*causal-t=300,*", "*full-t=33,*", "*causal-t=130,*", "*full-d=100,*"
)
@pytest.mark.parametrize(
    "sizes",
    [
        {"t": 128},
        {"t": 128, "dtype": jnp.float16},
        {"t": 300, "n": 6, "k": 2},
        {"t": 192, "k": 1, "d": 128},
        {"t": 33, "s": 301},
        {"t": 301, "s": 33, "k": 2},
        {"t": 1, "s": 77, "k": 2},
        {"t": 77, "s": 1},
        {"t": 130, "d": 256, "k": 2},
        {"d": 5},
        {"d": 100, "dv": 36},
        {"d": 192, "dv": 128},
        {"d": 256, "dv": 128},
        {"d": 64, "dv": 250},
        {"b": ()},
        {"b": (2, 1, 3)},
    ],
    ids=label,
)
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_shapes(implementation, sizes, is_causal):
    check(*draw(**sizes), is_causal=is_causal, implementation=implementation)


BANDS = [
    {"is_causal": True, **BOTTOM_RIGHT},
    {"is_causal": True, "local_window_size": (5, 9)},
    {"is_causal": True, "local_window_size": 70, **BOTTOM_RIGHT},
    {"local_window_size": (3, 2)},
    {"local_window_size": (3, 2), **BOTTOM_RIGHT},
    {"local_window_size": (0, 0)},
    {"local_window_size": (7, None), **BOTTOM_RIGHT},
    {"local_window_size": (None, 7)},
]


@pytest.mark.crossed
@pytest.mark.slow_on_cpu("cudnn-700-800-*")
@pytest.mark.emulated("*-270-100-is_causal=True,causal*", "*-700-800-local_window_size=(3,2)")
@pytest.mark.parametrize("band", BANDS, ids=label)
@pytest.mark.parametrize(("t", "s"), [(150, 270), (270, 100), (700, 800)])
def test_bands(implementation, band, t, s):
    check(*draw(b=1, t=t, s=s, n=2, k=1, d=32), **band, implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize("band", [{}, {"is_causal": True}, *BANDS], ids=label)
def test_bands_with_lengths(implementation, band):
    padding = lengths([600, 41, 500, 1], [640, 555, 20, 129])
    arrays = draw(b=4, t=600, s=640, n=2, k=1, d=32)
    check(*arrays, **band, **padding, return_residual=True, implementation=implementation)


@pytest.mark.parametrize("name", ["query_seq_lengths", "key_value_seq_lengths"])
def test_one_length_array_alone(implementation, name):
    options = {name: np.int32([50, 3]), "is_causal": True, **BOTTOM_RIGHT}
    check(*draw(), **options, implementation=implementation)


SCORE_SHAPES = [
    (2, 4, 40, 72),
    (1, 4, 40, 72),
    (2, 1, 40, 72),
    (40, 72),
    (2, 1, 1, 72),
    (4, 1, 72),
    (72,),
    (2, 4, 40, 1),
    (),
]


@pytest.mark.crossed
@pytest.mark.emulated("*learned*", slow=True)
@pytest.mark.slow
@pytest.mark.parametrize("shape", SCORE_SHAPES, ids=str)
@pytest.mark.parametrize("bias_grad", [True, False], ids=["learned", "fixed"])
def test_bias(implementation, shape, bias_grad):
    arrays = *draw(t=40, s=72, k=2), normal(shape)
    check(*arrays, bias_grad=bias_grad, return_residual=True, implementation=implementation)


@pytest.mark.parametrize("shape", SCORE_SHAPES, ids=str)
def test_mask(implementation, shape):
    mask = np.asarray(random_mask(shape))
    check(*draw(t=40, s=72, k=2), mask=mask, implementation=implementation)


@pytest.mark.crossed
@pytest.mark.emulated("*learned*", slow=True)
@pytest.mark.slow
@pytest.mark.sanitized
@pytest.mark.parametrize("band", [{"is_causal": True}, *BANDS[2:5]], ids=label)
@pytest.mark.parametrize("bias_grad", [True, False], ids=["learned", "fixed"])
def test_everything_together(implementation, band, bias_grad):
    check(
        *draw(t=530, s=601, n=2, k=1, d=20, dv=12),
        normal((2, 530, 601)),
        bias_grad=bias_grad,
        mask=random_mask((2, 1, 1, 601)),
        scale=0.2,
        return_residual=True,
        **band,
        **lengths([530, 77], [400, 601]),
        implementation=implementation,
    )


@pytest.mark.parametrize("band", BANDS[2:5], ids=label)
def test_key_mask_with_a_band(implementation, band):
    mask = random_mask((2, 1, 1, 650))
    check(*draw(t=600, s=650, n=2, d=16), mask=mask, **band, implementation=implementation)


def test_bias_shared_by_some_batch_dimensions(implementation):
    arrays = *draw(b=(2, 3), t=16), normal((2, 1, 1, 16, 16))
    check(*arrays, mask=random_mask((3, 4, 16, 16)), implementation=implementation)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_bias_of_another_dtype(implementation, dtype):
    check(*draw(), normal((1, 4, 64, 64), dtype), implementation=implementation)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("d", [64, 256])
def test_logsumexp_is_differentiable(implementation, dtype, d):
    arrays = draw(t=100, k=2, d=d, dtype=dtype)
    check(*arrays, is_causal=True, return_residual=True, implementation=implementation)


@pytest.mark.emulated("*--0.2")
@pytest.mark.parametrize("scale", [1.0, -0.2, 0.0])
def test_scale(implementation, scale):
    check(*draw(d=16), scale=scale, is_causal=True, implementation=implementation)


def test_a_traced_scale_gets_a_gradient(implementation):
    query, key, value = draw(dtype=jnp.float16)

    def loss(attention, scale, **options):
        return (attention(query, key, value, scale=scale, **options).astype(float) ** 2).sum()

    ours = jax.grad(loss, 1)(fmha.dot_product_attention, 0.2, implementation=implementation)
    with lenient():
        stock = jax.grad(loss, 1)(jax.nn.dot_product_attention, 0.2)
    np.testing.assert_allclose(ours, stock, rtol=2e-3)


def test_float32_keeps_its_precision():
    check(
        *draw(t=300, s=530, k=2, dtype=np.float32),
        normal((4, 300, 530), np.float32),
        mask=random_mask((2, 1, 300, 530)),
        is_causal=True,
        return_residual=True,
        **BOTTOM_RIGHT,
        **lengths([300, 11], [530, 270]),
        implementation="xla",
    )


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({"is_causal": True}, slice(20, None)),
        ({"local_window_size": (2, 0)}, slice(20, None)),
        ({"local_window_size": (2, 3)}, slice(23, None)),
        ({"mask": np.arange(64) % 3 != 1}, slice(1, None, 3)),
    ],
)
def test_changing_a_hidden_key_changes_nothing(implementation, options, hidden):
    query, key, value = draw()

    def first_rows():
        out = fmha.dot_product_attention(
            query, key, value, **options, implementation=implementation
        )
        return np.asarray(out[:, :20], np.float32)

    before = first_rows()
    key[:, hidden], value[:, hidden] = 50, -1000
    np.testing.assert_array_equal(first_rows(), before)
