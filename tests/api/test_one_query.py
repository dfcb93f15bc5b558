"""For a single query, cuDNN runs its Ampere kernel on Hopper too, which has faults of its own."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.api.test_random import score_mod as by_position
from tests.support.compare import check, check_inference, draw, normal, random_mask

SIZES = {
    "wide": {"s": 428, "n": 2, "k": 2, "d": 192},
    "long, grouped": {"s": 3000, "n": 4, "k": 2, "d": 64},
    "short": {"s": 40, "n": 4, "k": 1, "d": 128},
}


def hiding_a_head(score, batch, head, q_index, kv_index):
    return jnp.where((head != 1) & (kv_index % 3 == 1), score, -jnp.inf)


def option_sets(s, n, **_):
    sparse, bias = random_mask((2, n, 1, s), 0.1), normal((2, n, 1, s), np.float32)
    blind, huge = sparse.copy(), bias.copy()
    blind[0, 1], blind[1, 0, :, : s // 2] = False, False
    huge[0, 1], huge[1, 0] = -1e9, np.finfo(np.float32).min
    lengths = {"key_value_seq_lengths": np.int32([s // 8, s])}
    return {
        "mask": {"mask": sparse},
        "mask that hides a row": {"mask": blind},
        "mask and lengths": {"mask": blind} | lengths,
        "mask and cap": {"mask": blind, "logits_soft_cap": 2.0},
        "bias": {"bias": bias},
        "bias that hides a row": {"bias": np.where(blind, bias, -np.inf)} | lengths,
        "huge bias": {"bias": huge},
        "dropout mask": {"dropout_rate": 0.5, "dropout_mask": ~sparse},
        "score_mod": {"score_mod": by_position},
        "score_mod that hides a row": {"score_mod": hiding_a_head},
        "score_mod and mask": {"score_mod": by_position, "mask": sparse},
        "all": {"score_mod": by_position, "mask": blind, "bias": bias[..., :1]} | lengths,
    }


@pytest.mark.crossed
@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("name", option_sets(s=8, n=2))
@pytest.mark.parametrize("size", SIZES)
def test_the_forward_pass(size, name):
    primals, options = draw(t=1, **SIZES[size]), option_sets(**SIZES[size])[name]
    check_inference(*primals, **options, return_residual=True, implementation="cudnn")


@pytest.mark.parametrize("dropout", [{}, {"dropout_rate": 0.5, "dropout_rng": np.uint32([0, 1])}])
def test_gradients_with_a_huge_bias(dropout):
    bias = option_sets(s=200, n=4)["huge bias"]["bias"]
    check(*draw(t=1, s=200, k=2), bias, **dropout, return_residual=True, implementation="cudnn")
