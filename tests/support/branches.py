"""Shows which branch a run-time choice takes."""

import contextlib

import jax
import pytest

from jax_cudnn_fmha._backends.blockwise import tiles
from jax_cudnn_fmha._backends.cudnn import kernel


@contextlib.contextmanager
def watching_branches(queries=320):
    """Yields a list that gets "ragged", "band", "bias" or "blockwise" for each pass that runs.

    A ragged pass that has more rows than `queries` appears as "spread".
    """
    taken, inputs, block_size = [], kernel._inputs, tiles._block_size

    def note(name, operands):
        jax.debug.callback(lambda _: taken.append(name), operands.query.ravel()[0])

    def kernel_inputs(operands):
        if operands.varlen is None:
            note("band" if operands.bias is None else "bias", operands)
        else:
            note("spread" if operands.sizes.t > queries else "ragged", operands)
        return inputs(operands)

    def blockwise_size(platform, operands):
        note("blockwise", operands)
        return block_size(platform, operands)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_inputs", kernel_inputs)
        patch.setattr(tiles, "_block_size", blockwise_size)
        jax.clear_caches()
        yield taken
        jax.effects_barrier()
    jax.clear_caches()
