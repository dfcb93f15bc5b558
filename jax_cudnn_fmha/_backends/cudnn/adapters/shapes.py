"""Adapters that bring sizes into the range where cuDNN is right."""

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.shared.alignment import ALIGNMENT, aligned, with_aligned_heads
from jax_cudnn_fmha._backends.shared.rewriting import resize, rewriting
from jax_cudnn_fmha._core.problem import Lengths
from jax_cudnn_fmha._core.visibility import lengths

# cuDNN's forward pass takes this many rows, and this many keys, at a time.
TILE = 128
# cuDNN's backward pass takes this many rows at a time.
BACKWARD_ROWS = 64


def head_alignment(operands: Operands) -> int:
    """Varlen needs multiples of 16, or cuDNN's workspace grows with slots times row length."""
    return 16 if operands.varlen is not None else ALIGNMENT


def with_lengths(operands: Operands) -> Operands:
    by_example = (jnp.broadcast_to(x, operands.sizes.b) for x in lengths(operands))
    return operands._replace(lengths=Lengths(*by_example))


@rewriting
def state_lengths(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, with_lengths(operands)


@rewriting
def align_head_sizes(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, with_aligned_heads(operands, head_alignment(operands))


@rewriting
def equalize_head_sizes(config: Config, operands: Operands) -> tuple[Config, Operands]:
    sizes = operands.sizes
    widest = max(sizes.d, sizes.e)
    return config, resize(operands, sizes, sizes._replace(d=widest, e=widest))


@rewriting
def align_sequences(config: Config, operands: Operands) -> tuple[Config, Operands]:
    sizes = operands.sizes
    padded = sizes._replace(t=aligned(sizes.t), s=aligned(sizes.s))
    resized = resize(with_lengths(operands), sizes, padded)
    if operands.score_inputs is None or resized.score_inputs is None:
        return config, resized
    # Inputs with one number a head must not be padded, though a single query or key has size 1 too.
    per_head = {name: x for name, x in operands.score_inputs.items() if x.shape[2:] == (1, 1)}
    return config, resized._replace(score_inputs=resized.score_inputs | per_head)
