"""The few adapters around the flash kernels, and when a call needs each."""

import math
from collections.abc import Iterator

import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.codegen.mask_mod import obstacle
from jax_cudnn_fmha._backends.flash.features import masks, score_mods
from jax_cudnn_fmha._backends.flash.heuristics import sm80
from jax_cudnn_fmha._backends.flash.heuristics.choice import can_decode, decodes
from jax_cudnn_fmha._backends.flash.heuristics.selection import keeps_latents, takes_bits, way
from jax_cudnn_fmha._backends.flash.specs import bias
from jax_cudnn_fmha._backends.shared import dense_mask, latents, selection_masks
from jax_cudnn_fmha._backends.shared.alignment import ALIGNMENT, with_aligned_heads
from jax_cudnn_fmha._backends.shared.fp8 import round_inputs
from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._backends.shared.scale import make_scale_positive, scale_gradient_from_query
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.kv_cache import dequantised
from jax_cudnn_fmha._core.offers import Call
from jax_cudnn_fmha._core.problem import Adapter, Config, Operands
from jax_cudnn_fmha._core.sharing import spread
from jax_cudnn_fmha._runtime import gpus

# A mask_mod indexes its arrays in 32 bits.
_MOST_BITMAP_WORDS = 2**31 - 1


def has_whole_copies(operands: Operands) -> bool:
    """Whether the heads of keys and values fill copies of 16 bytes."""
    return math.gcd(*operands.sizes[-2:]) * operands.key.dtype.itemsize % 16 == 0


@rewriting
def align_head_sizes(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, with_aligned_heads(operands)


def _with_own_keys(operands: Operands) -> Operands:
    key, value = (spread(x, operands.key_sharing) for x in operands.qkv[1:])
    return operands._replace(key=key, value=value, key_sharing=None)


@rewriting
def dequantise(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, dequantised(_with_own_keys(operands))


@rewriting
def repeat_keys(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, _with_own_keys(operands)


@rewriting
def widen_bias(config: Config, operands: Operands) -> tuple[Config, Operands]:
    assert operands.bias is not None
    return config, operands._replace(bias=operands.bias.astype(jnp.bfloat16))


def _packing(gpu: gpus.Gpu) -> Adapter:
    @rewriting
    def pack_mask(config: Config, operands: Operands) -> tuple[Config, Operands]:
        assert operands.mask is not None
        return config, operands._replace(block_mask=masks.pack(gpu, operands.mask))

    return pack_mask


def _bits_of_keys(gpu: gpus.Gpu) -> Adapter:
    @rewriting
    def pack_real_keys(config: Config, operands: Operands) -> tuple[Config, Operands]:
        assert operands.mask is not None
        blocks = masks.pack(gpu, operands.mask).within(operands.block_mask)
        return config, operands._replace(block_mask=blocks)

    return pack_real_keys


def selection_as_a_mask(gpu: gpus.Gpu, operands: Operands) -> list[tuple[Adapter, str]]:
    """Turn a selection into a mask."""
    if takes_bits(operands):
        return [(selection_masks.selection_as_bits, "the dense kernels read it as a mask's bits")]
    if selection_masks.bitmap_size(operands) > _MOST_BITMAP_WORDS:
        raise UnsupportedError("as a mask for flash, this selection would take over 8 GiB")
    if operands.paging:
        return [(selection_masks.paged_selection_as_mask_mod, "the decode kernel reads its bitmap")]
    return [
        (selection_masks.selection_as_mask_mod, "its bits for each head would take over 1 GiB"),
        (_bits_of_keys(gpu), "the keys that no query chose are padding"),
    ]


def _reads_latents(gpu: gpus.Gpu, call: Call) -> bool:
    """Whether the call's kernel finds the values within the keys."""
    if call.operands.selection:
        return way(gpu, call).by == "queries" and keeps_latents(call.operands)
    is_decoded = call.pass_name == "forward" and decodes(call.config, call.operands)
    return is_decoded and has_whole_copies(call.operands)


def needed(gpu: gpus.Gpu, call: Call) -> Iterator[tuple[Adapter, str]]:
    """The adapters that the call needs, each with its reason, from the outermost inward."""
    if call.operands.is_latent and not _reads_latents(gpu, call):
        yield latents.slice_values, latents.REASON
    reads_scales = can_decode(call.config, call.operands) and has_whole_copies(call.operands)
    if call.operands.kv_scales and not reads_scales:
        yield (
            dequantise,
            "the kernel that reads scales takes no float32, dropout or sharing under vmap, and "
            "only heads that fill multiples of 16 bytes",
        )
    if call.operands.selection and call.operands.key_sharing:
        yield repeat_keys, "the kernels that gather take no keys that examples share"
    if call.config.mask_mod is not None and (cause := obstacle(call.config.mask_mod)):
        reason = f"flash cannot compile {cause} in mask_mod"
        if dense_mask.is_too_large(call.config, call.operands):
            raise UnsupportedError(f"{reason}, and {dense_mask.TOO_LARGE}")
        yield dense_mask.mask_mod_as_array, reason
        yield _packing(gpu), "the kernels read that array as bits"
    if score_mods.is_faster_as_a_bias(call.config, call.operands):
        yield score_mods.score_mod_as_bias, "many examples share what score_mod looks up and adds"
    elif call.pass_name == "tangent" and call.config.capture_grads:
        raise UnsupportedError("flash takes no tangent of an array that score_mod reads")
    elif call.config.deterministic and score_mods.has_no_fixed_order(call.config):
        raise UnsupportedError(
            "flash has no fixed order for the gradient of what score_mod reads by query"
        )
    if (given := call.operands.bias) is not None and given.dtype.name not in bias.ELEMENTS:
        yield widen_bias, f"the kernels have no instruction that reads {given.dtype}"
    if call.config.fp8 and not call.config.stands_alone:
        yield (
            round_inputs,
            "a derivative's passes must agree in their scores, so all run in 16 bits",
        )
    elif call.config.fp8 and sm80.serves(gpu):
        yield round_inputs, "only Hopper has a kernel in 8 bits"
    elif call.config.fp8 and (specs.is_wide(call.operands) or decodes(call.config, call.operands)):
        yield round_inputs, "there is no 8-bit kernel for wide heads or for few queries"
    if call.config.scale_grad and specs.is_wide(call.operands):
        yield scale_gradient_from_query, "the kernels for wide heads do not sum a scale's gradient"
    if call.config.scale <= 0:
        yield make_scale_positive, "the kernels find a row's peak before they scale its scores"
    if math.gcd(*call.operands.sizes[-2:]) % ALIGNMENT:
        yield align_head_sizes, f"the kernels move head sizes that are multiples of {ALIGNMENT}"
