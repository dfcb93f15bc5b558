"""Writes the few lines that turn the `.cuh` files into one variant's kernels."""

from pathlib import Path

from jax_cudnn_fmha._backends.flash.codegen import mask_mod, score_mod
from jax_cudnn_fmha._backends.flash.codegen.wgmma import product_in_e4m3, products
from jax_cudnn_fmha._backends.flash.features import bias
from jax_cudnn_fmha._backends.flash.features.bias import BiasForm
from jax_cudnn_fmha._backends.flash.heuristics.tiling import (
    PANEL_COLUMNS,
    SPLIT_COLUMNS,
    WARPGROUP_ROWS,
    Gives,
)
from jax_cudnn_fmha._backends.flash.variant import Variant
from jax_cudnn_fmha._runtime.nvrtc import Program

# By dtype, PTX's name of what the tensor cores take.
ELEMENTS = {"bfloat16": "bf16", "float16": "f16", "float32": "f16"}
KERNELS = Path(__file__).parents[1] / "kernels"
_FILES = {
    Gives.OUT: "forward",
    Gives.D_BIAS: "bias_gradient",
    Gives.TANGENT: "tangent",
    Gives.FROM_CACHE: "decode",
    Gives.FROM_BLOCKS: "wide_gradients",
}


def _constants(variant: Variant) -> dict[str, int]:
    producer, consumer = variant.registers
    form = variant.bias or BiasForm("", False, False, 0, False, False, False)
    return {
        "head_size": variant.head_size,
        "value_size": variant.value_size,
        "warpgroups": variant.tile.rows // WARPGROUP_ROWS,
        "columns": variant.tile.columns,
        "queries": variant.queries,
        "share_columns": variant.share_columns,
        "owns_keys": variant.gives.owns_keys,
        "gives_qk": variant.gives.needs_d_weights,
        "gives_values": Gives.D_VALUE in variant.gives,
        "sums_queries": variant.gives is Gives.ALL_GRADIENTS,
        "takes_turns": variant.takes_turns,
        "has_bands": variant.has_bands,
        "has_ids": variant.has_ids,
        "has_bits": variant.has_bits,
        "has_mask_mod": variant.mask_mod is not None,
        "has_real_keys": variant.has_real_keys,
        "masks_by_head": variant.masks_by_head,
        "has_dead_rows": variant.has_dead_rows,
        "is_on_grid": variant.is_on_grid,
        "shares_keys": variant.shares_keys,
        "has_score_mod": variant.score_mod is not None,
        "adds_only": variant.adds_only,
        "in_one_loop": variant.in_one_loop,
        "has_bias": variant.bias is not None,
        "bias_by_query": form.by_query,
        "bias_by_key": form.by_key,
        "bias_is_aligned": form.has_aligned_rows,
        "shares_bias": form.is_partly_shared,
        "goes_by_head": form.goes_by_head,
        "sums_bias": variant.sums_bias,
        "has_head_scales": variant.has_head_scales,
        "sums_scale": variant.sums_scale,
        "draws": variant.kept is not None,
        "kept": variant.kept or 0,
        "has_dropout_mask": variant.has_dropout_mask,
        "parts": variant.parts,
        "is_accurate": variant.is_accurate,
        "keeps_remainder": variant.keeps_remainder,
        "rounds_lse": variant.rounds_lse,
        "fine_delta": variant.fine_delta,
        "splits_weights": variant.splits_weights,
        "lifts": variant.lifts,
        "has_long_rows": variant.has_long_rows,
        "park_steps": variant.park_tokens // variant.tile.columns,
        "moves_bias": variant.moves_bias,
        "moves_scale": variant.moves_scale,
        "loads_in_all_warps": variant.gives is Gives.FROM_CACHE,
        "page_size": variant.page_size or 0,
        "interleaves": variant.interleaves,
        "box_tokens": variant.box_tokens,
        "has_draft": variant.has_draft,
        "has_few_rows": variant.has_few_rows,
        "has_scales": variant.has_scales,
        "has_follower": variant.has_follower,
        "keeps_keys": variant.keeps_keys,
        "slice_columns": variant.slice_columns,
        "is_fp8": variant.is_fp8,
        "threads": variant.threads,
        "strips": variant.strips,
        "shared_bytes": variant.shared_bytes,
        "producer_registers": producer,
        "consumer_registers": consumer,
        **variant.budget._asdict(),
    }


def _declaration(name: str, value: int) -> str:
    name = name.title().replace("_", "")
    return f"  static constexpr {type(value).__name__} k{name} = {int(value)};"


def _products(variant: Variant) -> list[str]:
    if variant.is_portable:
        return ['#include "ptx/mma.cuh"']
    widths = [variant.head_size, variant.value_size]
    if variant.parts or variant.is_wide:
        of_wide = variant.value_size // 2 if variant.has_follower else variant.slice_columns
        widths = [SPLIT_COLUMNS if variant.parts else of_wide, PANEL_COLUMNS]
    return [
        '#include "ptx/wgmma.cuh"',
        *products([*widths, variant.tile.columns, variant.share_columns, 8]),
        product_in_e4m3(variant.tile.columns),
    ]


def program_of(variant: Variant) -> Program:
    of_bias = variant.bias.dtype if variant.bias else "float32"
    element = "float16" if variant.parts else variant.dtype
    family = "sm80" if variant.is_portable else "sm90"
    has_loop = variant.gives in (Gives.OUT, Gives.FROM_CACHE)
    lines = [
        f'#define FMHA_ELEMENT "{ELEMENTS[variant.dtype]}"',
        *["#define FMHA_PORTABLE"] * variant.is_portable,
        *mask_mod.lines(variant.mask_mod),
        *score_mod.lines(variant.function),
        *(f'#include "{name}.cuh"' for name in ("score/hooks", "ptx/floats", "ptx/tma")),
        *_products(variant),
        "struct Variant {",
        *(_declaration(*constant) for constant in _constants(variant).items()),
        f"  using Element = {element};",
        f"  using Stored = {variant.stored or element};",
        f"  using ScoreHook = {variant.hook};",
        f"  using BiasElement = {of_bias};",
        f"  using BiasBits = {bias.ELEMENTS[of_bias]};",
        f"  using BiasMap = {'TensorMap' if variant.budget.bias_stages else 'const void*'};",
        f"  using BiasResult = {variant.bias_result};",
        "};",
        *[f'#include "{family}/{"wide_" * variant.is_wide}attention.cuh"'] * has_loop,
        f'#include "{family}/{_FILES.get(variant.gives, "backward")}.cuh"',
    ]
    return Program("\n".join(lines), KERNELS)
