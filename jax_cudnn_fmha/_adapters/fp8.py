"""Adapters for 8-bit attention: one for cuDNN's fp8 kernels, and one that imitates them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha import _fp8 as fp8
from jax_cudnn_fmha._fp8 import PRECISE, WIDE
from jax_cudnn_fmha._problem import Backend, Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._visibility import zero_padding

# A gradient whose largest entry lies this far below the top of its range has lost its small ones.
_MOST_HEADROOM = 2.0**18


def _lengths(operands: Operands) -> tuple[Array | None, ...]:
    """Of query, key and value. An example without queries needs no keys."""
    if operands.q_lengths is None or operands.kv_lengths is None:
        return None, None, None
    kv_lengths = jnp.where(operands.q_lengths == 0, 0, operands.kv_lengths)
    return operands.q_lengths, kv_lengths, kv_lengths


def _inputs(operands: Operands) -> dict[str, Array]:
    """Padding may hold anything, and must not set a scale."""
    return dict(zip("qkv", map(zero_padding, operands[:3], _lengths(operands)), strict=True))


def _narrowed(array: Array, dtype: Any) -> Array:
    """Rounding may have carried float16's largest numbers out of its range."""
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(array, -largest, largest).astype(dtype)


def _encode_inputs(operands: Operands) -> tuple[Operands, dict[str, Array], dict[str, Array]]:
    """Also returns the largest entry and the scale of each."""
    inputs = _inputs(operands)
    peaks = {name: fp8.peak(x) for name, x in inputs.items()}
    scales = {name: fp8.scale_for(peak, PRECISE) for name, peak in peaks.items()}
    query, key, value = (fp8.encoded(x, scales[name], PRECISE) for name, x in inputs.items())
    scales["s"] = jnp.float32(fp8.WEIGHT_SCALE)
    return operands._replace(query=query, key=key, value=value), peaks, scales


def _spoilt(scales: dict[str, Array], scale: Array) -> Array:
    """cuDNN's casts saturate, which could hide an input that is not finite."""
    return jnp.where(jnp.isnan(sum(scales.values())), jnp.nan, scale)


def _gradient_guesses(
    config: Config, operands: Operands, peaks: dict[str, Array]
) -> dict[str, Array]:
    """True bounds for "dp" and "dq". A key's gradients exceed theirs if many rows single it out."""
    d_scores = 2 * operands.sizes.e * config.scale * peaks["do"] * peaks["v"]
    return {
        "dp": d_scores,
        "dq": d_scores * peaks["k"],
        "dk": d_scores * peaks["q"],
        "dv": 256 * peaks["do"],
    }


def quantize(inner: Backend) -> Backend:
    """The kernels write 8 bits too, so each result needs a scale before it is known.

    The output, a mean of values, takes theirs. The gradients take a guess. The kernel reports how
    large they were, and runs again if the guess was poor.
    """

    def forward(config: Config, operands: Operands) -> Outputs:
        encoded, _, scales = _encode_inputs(operands)
        out, lse, *_ = inner.forward(config, encoded._replace(scales=scales | {"o": scales["v"]}))
        out = fp8.decoded(out, _spoilt(scales, scales["v"]))
        return Outputs(_narrowed(out, operands.query.dtype), lse)

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        encoded, peaks, scales = _encode_inputs(operands)
        peaks["do"] = fp8.peak(cotangents.out)
        scales |= {"o": scales["v"], "do": fp8.scale_for(peaks["do"], WIDE)}
        outputs = Outputs(fp8.encoded(outputs.out, scales["o"], PRECISE), outputs.lse)
        cotangents = Cotangents(fp8.encoded(cotangents.out, scales["do"], WIDE))

        def run(limits: dict[str, Array]) -> tuple[Gradients, dict[str, Array]]:
            own = {name: fp8.scale_for(limit, WIDE) for name, limit in limits.items()}
            given = encoded._replace(scales=scales | own)
            return inner.backward(config, given, outputs, cotangents), own

        def decode(gradients: Gradients, own: dict[str, Array]) -> Gradients:
            results: list[Any] = [
                zero_padding(fp8.decoded(x, _spoilt(scales, own[name])), n).astype(
                    operands.query.dtype
                )
                for name, x, n in zip(
                    ("dq", "dk", "dv"), gradients[:3], _lengths(operands), strict=True
                )
            ]
            return Gradients(*results)

        guesses = _gradient_guesses(config, operands, peaks)
        first, first_scales = run(guesses)
        assert first.peaks is not None
        found = first.peaks
        poor = [
            (found[x] > guesses[x]) | ((found[x] > 0) & (found[x] * _MOST_HEADROOM < guesses[x]))
            for x in guesses
        ]
        # A new scale for "dp" changes the others, hence the margin.
        better = {x: jnp.where(found[x] > 0, found[x] * 64, guesses[x]) for x in guesses}
        return lax.cond(
            jnp.array(poor).any(), lambda: decode(*run(better)), lambda: decode(first, first_scales)
        )

    return Backend(forward, backward)


def _rounded(array: Array, dtype: Any, scale: Array | None = None) -> Array:
    scale = fp8.scale_for(fp8.peak(array), dtype) if scale is None else scale
    return _narrowed(fp8.rounded(array, scale, dtype), array.dtype)


def _rounded_inputs(operands: Operands) -> Operands:
    query, key, value = (_rounded(x, PRECISE) for x in _inputs(operands).values())
    return operands._replace(query=query, key=key, value=value)


def round_inputs(inner: Backend) -> Backend:
    """A 16-bit pass over the very numbers that an 8-bit one would see."""

    def forward(config: Config, operands: Operands) -> Outputs:
        return inner.forward(config.replace(fp8=False), _rounded_inputs(operands))

    def backward(config: Config, operands: Operands, *rest: Any) -> Gradients:
        return inner.backward(config.replace(fp8=False), _rounded_inputs(operands), *rest)

    return Backend(forward, backward)


def emulate(blockwise: Backend) -> Backend:
    """Rounds where a Hopper GPU would. The blockwise backend does so for the weights itself."""

    def forward(config: Config, operands: Operands) -> Outputs:
        if not fp8.has_forward_kernel(config):
            return round_inputs(blockwise).forward(config, operands)
        out, lse, *_ = blockwise.forward(config, _rounded_inputs(operands))
        scale = fp8.scale_for(fp8.peak(_inputs(operands)["v"]), PRECISE)
        return Outputs(_rounded(out, PRECISE, scale), lse)

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        if not fp8.has_backward_kernel(config, operands):
            return round_inputs(blockwise).backward(config, operands, outputs, cotangents)
        d_out = _rounded(zero_padding(cotangents.out, operands.q_lengths), WIDE)
        wide = blockwise.backward(config, _rounded_inputs(operands), outputs, Cotangents(d_out))
        results: list[Any] = [fp8.with_mantissa(x, WIDE).astype(x.dtype) for x in wide[:3]]
        return Gradients(*results)

    return Backend(forward, backward)
