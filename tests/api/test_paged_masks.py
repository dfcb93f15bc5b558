"""`is_causal=False` and `mask_mod` over a paged cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api import ragged
from jax_cudnn_fmha._api.layouts import arranged
from jax_cudnn_fmha._backends.flash.heuristics.choice import decode_kernel
from jax_cudnn_fmha._backends.flash.launch import decode_plan
from jax_cudnn_fmha._runtime import gpus, launches
from tests.support.caches import check_paged, check_ragged, ragged_batch, tree
from tests.support.compare import draw

S = 640
LENGTHS = {
    "query_seq_lengths": np.int32([70, 1, 0, 9]),
    "key_value_seq_lengths": np.int32([600, 411, 9, 9]),
}
# The tokens of an image share a number, and text has 0.
IMAGES = np.int32([np.arange(S) // 25 % 3 * (np.arange(S) // 25), *np.zeros((3, S))])


def with_images(b, h, q, kv):
    images = jnp.asarray(IMAGES)
    return (kv <= q) | ((images[b, q] > 0) & (images[b, q] == images[b, kv]))


def chunked(b, h, q, kv):
    return q // 192 == kv // 192


OPEN = {"is_causal": False}
CASES = {
    "open": OPEN,
    "a window": OPEN | {"local_window_size": (100, 7)},
    "a traced window": OPEN | {"local_window_size": (np.array(100), np.array(7))},
    "images": OPEN | {"mask_mod": with_images, "local_window_size": (300, None)},
    "chunks": {"mask_mod": chunked},
    "by head": {"mask_mod": lambda b, h, q, kv: (kv < 4) | (q - kv < 40 * h)},
    "by key": OPEN | {"mask_mod": lambda b, h, q, kv: kv % 3 != b},
    "not compiled": {"mask_mod": lambda b, h, q, kv: jnp.sort(jnp.stack([q, kv]))[0] % 2 == 0},
}


@pytest.mark.crossed
@pytest.mark.emulated("*-images-check_ragged", "*-chunks-check_paged")
@pytest.mark.emulated("*-check_ragged", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("check", [check_paged, check_ragged])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_oracle(name, check, own):
    check(*draw(b=4, t=70, s=S, n=6, k=2), 16, **LENGTHS, **CASES[name], implementation=own)


@pytest.mark.emulated(slow=True)
def test_under_a_draft_positions_are_depths(own):
    options = {
        "draft_mask": tree(9),
        "mask_mod": chunked,
        "local_window_size": (np.array(99), np.array(0)),
    }
    lengths = np.int32([387, 200])
    check_paged(
        *draw(t=9, s=S, k=2), 16, key_value_seq_lengths=lengths, **options, implementation=own
    )


@pytest.mark.parametrize("name", ["open", "chunks"])
def test_cudnn_refuses(name):
    with pytest.raises(fmha.UnsupportedError, match="is causal and takes no mask_mod"):
        check_paged(*draw(b=4, t=70, s=S), 16, **LENGTHS, **CASES[name], implementation="cudnn")


@pytest.mark.emulated
@pytest.mark.flash
def test_hidden_tiles_are_skipped():
    lengths = {"query_seq_lengths": np.int32([1, 1]), "key_value_seq_lengths": np.int32([640, 300])}
    arrays = ragged_batch(*draw(t=1, s=S, n=1), 16, **lengths)

    def steps(arrays):
        options = fmha.ragged_paged_attention.__kwdefaults__ | {"mask_mod": mask_mod}
        config, operands, *_ = ragged.reduce_arguments(arrays | options)
        kernel = decode_kernel(gpu := gpus.find("cuda", "this test"), config, arranged(operands))
        work_tiles = launches.run("forward", decode_plan.plan(kernel), gpu)["work_tiles"]
        return work_tiles[:4, 10] * kernel.tiling.tile.columns

    def mask_mod(b, h, q, kv):
        return (kv < 128) | (q // 128 == kv // 128)

    # Two sequences without keys own the rows before and after.
    keys = jax.jit(steps)(arrays).tolist()
    assert keys in ([0, 256, 256, 0], [0, 256, 192, 0])
