"""What the blockwise backend promises beyond its values: linear memory, and no wasted tiles."""

import jax
import numpy as np
import pytest

from jax_cudnn_fmha._backends import blockwise
from tests.support.compare import draw
from tests.support.jaxprs import compiled_step, shapes, total_bytes, training_step


@pytest.mark.parametrize("key_mask", [False, True])
def test_memory_is_linear_in_length(key_mask):
    def memory(tokens):
        arrays = {"mask": jax.ShapeDtypeStruct((tokens,), bool)} if key_mask else {}
        step = compiled_step(shapes(t=tokens, n=8), arrays, is_causal=True, implementation="xla")
        return total_bytes(step)

    short, long = memory(4096), memory(40960)
    print(f"compiled memory: {short / 1e6:.0f} MB at 4k tokens, {long / 1e6:.0f} MB at 40k")
    assert long <= 10.1 * short


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, 16),
        ({"is_causal": True}, 10),
        ({"local_window_size": (1, 0)}, 7),
        ({"query_seq_lengths": np.int32([17, 3]), "key_value_seq_lengths": np.int32([9, 48])}, 4),
        ({"mask": np.kron(np.eye(4), np.ones((16, 16))) > 0}, 4),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_fully_masked_tiles_are_skipped(monkeypatch, options, tiles):
    visits, scores = [], blockwise._masked

    def counting(config, operands, logits, rows, keys):
        jax.debug.callback(lambda _: visits.append(1), keys.start)
        return scores(config, operands, logits, rows, keys)

    monkeypatch.setattr(blockwise, "_masked", counting)
    monkeypatch.setattr(blockwise, "_block_size", lambda *_: 16)
    jax.clear_caches()
    arrays = draw(t=64, n=1, d=7, dtype=np.float32)
    jax.block_until_ready(training_step(**options, implementation="xla")(arrays, arrays[0]))
    assert len(visits) == 2 * tiles
