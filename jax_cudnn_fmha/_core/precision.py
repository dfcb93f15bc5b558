"""How many digits the forward pass of a derivative must keep, beyond those of its output."""

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import FIRST_CAPTURE, KEY, ROW, SCORE, Config, Operands

# The primitives that hand an entry on as it is, or with another sign.
_PASS_ON = {
    *("add", "sub", "neg", "select_n", "convert_element_type", "gather", "dynamic_slice"),
    *("slice", "squeeze", "reshape", "broadcast_in_dim", "concatenate", "transpose"),
}


def _learns_a_factor(config: Config) -> bool:
    """Whether a learned array is multiplied with the score or a position, or is not just added."""
    if config.score_mod is None or not config.capture_grads:
        return False
    jaxpr, learned = config.score_mod.jaxpr, {FIRST_CAPTURE + i for i in config.capture_grads}
    reads, moves = jaxprs.sources(jaxpr), jaxprs.sources(jaxpr, jaxprs.carries_gradients)
    return any(
        moves(x.outvars[0]) & learned and reads(x.outvars[0]) & {SCORE, ROW, KEY}
        for x in jaxpr.eqns
        if x.primitive.name not in _PASS_ON
    )


def for_derivatives(config: Config, operands: Operands) -> Config:
    """Sets the digits that the forward pass keeps. The config must name what gets a gradient.

    The gradient of a learned scale or factor sums dS times the logits or the positions. Their mean
    over a row multiplies any error in delta, which then needs float32's digits: the PV GEMM runs
    on P in two parts, and the remainder takes two bytes.
    """
    if operands.query.dtype.itemsize > 2 or config.implementation == "cudnn":
        return config
    return config.replace(
        keeps_remainder=True, fine_delta=config.scale_grad or _learns_a_factor(config)
    )
