"""Bounds what a paged call gathers under a selection, where the batch is the long axis."""

from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise.blocks import nth_block
from jax_cudnn_fmha._core.problem import (
    Backend,
    Config,
    Operands,
    Outputs,
    blank_outputs,
    map_arrays,
)


def few_sequences_at_a_time(inner: Backend, sequences: int) -> Backend:
    def forward(config: Config, operands: Operands) -> Outputs:
        batch = operands.sizes.b

        def step(index: Array, outputs: Outputs) -> Outputs:
            block = nth_block(index, sequences, batch)
            # The pools have a batch dimension of size 1, so they stay whole.
            part = inner.forward(config, map_arrays(lambda x, _: block.read(x, 0), operands))
            return map_arrays(lambda whole, _, own: block.write(whole, own, 0), outputs, part)

        return lax.fori_loop(0, -(-batch // sequences), step, blank_outputs(operands, config))

    return inner._replace(forward=forward)
