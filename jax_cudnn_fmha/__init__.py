"""Fast attention for JAX on NVIDIA GPUs: fused kernels of our own, and cuDNN's."""

from jax_cudnn_fmha._api.appending import append_to_pages
from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.block_masks import BlockMask, block_mask
from jax_cudnn_fmha._api.context_parallel import context_parallel_attention
from jax_cudnn_fmha._api.explain import Explanation, explain
from jax_cudnn_fmha._api.fp8 import fp8_attention
from jax_cudnn_fmha._api.merging import merge_attention
from jax_cudnn_fmha._api.paged import paged_attention
from jax_cudnn_fmha._api.ragged import ragged_paged_attention
from jax_cudnn_fmha._api.selections import KeySelection, key_selection
from jax_cudnn_fmha._core.errors import (
    FallbackWarning,
    FusionError,
    FusionWarning,
    ShardingWarning,
    UnsupportedError,
)
from jax_cudnn_fmha._core.offers import Route
from jax_cudnn_fmha._rewriter.fuse import fuse_attention, fusion_report
from jax_cudnn_fmha._rewriter.report import FusionReport, Site
from jax_cudnn_fmha._runtime.extension import EXPORT_CHECKS

__version__ = "0.2.0"

__all__ = [
    "EXPORT_CHECKS",
    "BlockMask",
    "Explanation",
    "FallbackWarning",
    "FusionError",
    "FusionReport",
    "FusionWarning",
    "KeySelection",
    "Route",
    "ShardingWarning",
    "Site",
    "UnsupportedError",
    "append_to_pages",
    "block_mask",
    "context_parallel_attention",
    "dot_product_attention",
    "explain",
    "fp8_attention",
    "fuse_attention",
    "fusion_report",
    "key_selection",
    "merge_attention",
    "paged_attention",
    "ragged_paged_attention",
]
