"""The same bits in every run, however the blocks are scheduled."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.api.test_large import on_device
from tests.support.jaxprs import training_step
from tests.support.other_stream import OtherStream

pytestmark = pytest.mark.gpu

IDS = {"segment_ids": np.arange(2000) // 700}


@pytest.fixture
def busy_gpu():
    """Short kernels on another stream take SMs away and give them back."""
    done, count = threading.Event(), []

    def disturb():
        stream = OtherStream()
        while not done.is_set():
            count.append(stream.occupy(blocks=1 + len(count) * 37 % 100, seconds=3e-4))

    thread = threading.Thread(target=disturb)
    thread.start()
    yield count
    done.set()
    thread.join()


@pytest.mark.parametrize(
    ("parts", "sizes", "arrays"),
    [
        ("apart", {"k": 4, "d": 128}, {}),
        ("apart", {"k": 1, "d": 64}, IDS),
        ("apart", {"k": 8, "d": 256}, {}),
        ("summed", {"k": 1, "d": 64}, {}),
        # A missing fence seldom shows in smaller cases.
        ("summed", {"k": 8, "d": 128, "n": 32, "t": 8192}, {}),
    ],
    ids=["grouped", "one key head, packed", "wide", "in turns", "in turns, long"],
    indirect=["parts"],
)
def test_200_runs_agree(parts, sizes, arrays, busy_gpu):
    primals = on_device({"b": 2, "t": 2000, "n": 16} | sizes)
    step = training_step(is_causal=True, deterministic_grad=True, implementation="flash")
    first = jax.block_until_ready(step(primals, primals[0], **arrays))
    agree = jax.jit(lambda *runs: jnp.stack([*map(jnp.array_equal, *runs)]).all())
    assert agree(first, first)
    before = len(busy_gpu)
    verdicts = [agree(first, step(primals, primals[0], **arrays)) for _ in range(200)]
    assert all(verdicts)
    assert len(busy_gpu) > before + 10
