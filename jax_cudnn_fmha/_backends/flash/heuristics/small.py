"""Which calls take the kernels of kernels/small/, and how their warps share the work."""

import math

import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash import tiling
from jax_cudnn_fmha._backends.flash.heuristics import sm80, sm90
from jax_cudnn_fmha._backends.flash.heuristics.choice import decodes
from jax_cudnn_fmha._backends.flash.specs import Kernel, SmallKernel, SmallSpec
from jax_cudnn_fmha._backends.flash.specs.small import tile_heads
from jax_cudnn_fmha._backends.flash.tiling import ROW_BYTES, WARP_ROWS, SmallTiling, Tile
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.long_sums import longest_sum
from jax_cudnn_fmha._core.problem import Config, Operands, Sizes
from jax_cudnn_fmha._runtime.gpus import Gpu

# Of a block, and of a cluster.
_MOST_WARPS = _MOST_BLOCKS = 8
# Of one head's query or value. More would not fit the registers.
_MOST_FORWARD_BYTES, _WIDEST_BACKWARD = 512, 128
# Of one warp. These kernels do not park their sums.
_MOST_STEPS = 256
# A cluster must lie within one of the GPU's partitions, so some SMs get none.
_SMS_FOR_CLUSTERS = 7 / 8


def row_tiles(sizes: Sizes) -> int:
    return math.ceil(sizes.t * sizes.n // sizes.k / WARP_ROWS)


def packed_tiles(sizes: Sizes) -> int:
    return sizes.b * sizes.k // tile_heads(sizes) * row_tiles(sizes)


def _steps(config: Config, sizes: Sizes, is_backward: bool) -> int:
    """Of a packed tile. The backward pass visits hidden keys too, to clear their gradients."""
    seen = longest_sum(config, sizes, over_queries=False) + WARP_ROWS
    return math.ceil((sizes.s if is_backward else min(sizes.s, seen)) / WARP_ROWS)


def _warp_bytes(spec: SmallSpec, is_backward: bool, stages: int) -> int:
    """The size of a WarpMemory."""
    sizes, pairs = spec.tokens[1:3], jnp.dtype(spec.stored).itemsize // 2
    qk, vo = (tiling.panels(x * pairs) * ROW_BYTES * WARP_ROWS for x in sizes)
    part = aligned(32 * (2 * sizes[not is_backward] + 16), 1024)
    return max(qk + vo * pairs * is_backward + stages * (qk + vo), part)


def _registers(spec: SmallSpec, is_backward: bool) -> int:
    """What ptxas takes for a thread."""
    return spec.tokens.widest // 2 * (1 + is_backward) + 64 + 32 * (spec.stored == "float32")


def _resident_warps(gpu: Gpu, spec: SmallSpec, is_backward: bool, stages: int) -> int:
    """On the whole GPU, in whole blocks of the largest size."""
    by_memory = (sm80.sm_bytes(gpu) - 4096) // _warp_bytes(spec, is_backward, stages)
    warps = min(by_memory, 2048 // _registers(spec, is_backward))
    return gpu.sms * (warps - warps % _MOST_WARPS or warps)


def _layout(gpu: Gpu, spec: SmallSpec, is_backward: bool, splits: int, stages: int) -> SmallTiling:
    warp_bytes = _warp_bytes(spec, is_backward, stages)
    room = (sm80 if sm80.serves(gpu) else sm90).SHARED_BYTES // warp_bytes
    warps = min(max(splits, 4), _MOST_WARPS, 1 << room.bit_length() - 1)
    # Where only one such block fits an SM, smaller ones use the rest of its memory.
    warps = splits if splits < warps < room < 2 * warps else warps
    return SmallTiling(
        is_portable=True,
        tile=Tile(warps * WARP_ROWS, WARP_ROWS),
        threads=32 * warps,
        shared_bytes=warps * warp_bytes,
        stages=stages,
        stats_queries=WARP_ROWS,
        splits=min(splits, warps * (1 if sm80.serves(gpu) else min(warps, _MOST_BLOCKS))),
    )


def _tiling(gpu: Gpu, spec: SmallSpec, tiles: int, steps: int, is_backward: bool) -> SmallTiling:
    """As many splits as the GPU holds at once. A second stage must not cost a second wave."""
    room = [_resident_warps(gpu, spec, is_backward, stages) for stages in (1, 2)]
    in_clusters = max(int(gpu.sms * _SMS_FOR_CLUSTERS) * _MOST_WARPS // tiles, _MOST_WARPS)
    most = max(min(room[0] // tiles, in_clusters, 2 * steps - 1), 1)
    single = _layout(gpu, spec, is_backward, 1 << most.bit_length() - 1, stages=1)
    double = _layout(gpu, spec, is_backward, single.splits, stages=2)
    warps = tiles * single.splits
    is_free = warps <= room[1] or (warps > room[0] and room[1] >= gpu.sms * _MOST_WARPS)
    gains = steps > single.splits and double.threads == single.threads
    return double if gains and is_free else single


def _has_features(config: Config, operands: Operands, is_backward: bool) -> bool:
    lacks = operands.dropout, operands.key_sharing, operands.paging, operands.kv_scales
    if any(x is not None for x in lacks) or config.fp8:
        return False
    widest, itemsize = max(operands.sizes[-2:]), operands.query.dtype.itemsize
    if not is_backward:
        return widest * itemsize <= _MOST_FORWARD_BYTES
    learns = config.bias_grad or config.scale_grad or bool(config.capture_grads)
    if itemsize == 4:
        # Its forward pass must choose alike, and does not know what gets a gradient.
        learns = any(x is not None for x in (operands.bias, operands.scale, config.score_mod))
    fits = widest <= _WIDEST_BACKWARD and row_tiles(operands.sizes) == 1
    return fits and not (learns or config.accurate)


def pays(kernel: SmallKernel, steps: int, is_backward: bool) -> bool:
    """Whether it is faster than the large kernels, where each warp has so many steps.

    A step takes a lone warp about 1 us. Here are microseconds on an H200, small against large, for
    (B, T, S, N/K, D) in the forward pass:

    - one tile of rows: (16, 1, 448, 20/20, 64) 12 to 33, but (1, 1, 4096, 32/8, 128) 18 to 13
    - more: (64, 32, 256, 16/16, 64) 26 to 37, but (256, 49, 49, 8/8, 128) 55 to 43
    - float32: (192, 32, 128, 4/4, 32) 19 to 55, but (32, 128, 128, 12/12, 64) 65 to 38
    """
    (gpu, config, operands, spec, layout), (_, t, s, n, k, *_) = kernel, kernel.sizes
    rows, widest = t * n // k, spec.tokens.widest
    # The share of the SMs that get a whole block.
    busy = packed_tiles(kernel.sizes) * layout.splits / (gpu.sms * _MOST_WARPS)
    if is_backward:
        # In float32, the large forward kernel would not split the keys.
        return steps <= 4 or busy >= 0.45 or spec.stored == "float32"
    if s * widest <= 1024 or (steps <= 2 and layout.splits > 1 and rows > WARP_ROWS):
        return True
    if spec.stored == "float32":
        return rows <= 64 and t <= 32
    if rows > WARP_ROWS:
        is_short = max(rows, s) < 64 and widest <= 64 and not spec.scores.is_modified
        return is_short or (rows <= 32 and s <= 256)
    if s <= 512 or (s <= 1024 and steps <= 8) or steps * max(widest, 128) <= 256:
        return True
    # Only the decode kernel evens out unequal lengths, so it keeps the long caches.
    return busy >= 0.9 and (steps <= 16 or not decodes(config, operands))


def small_kernel(
    gpu: Gpu, config: Config, operands: Operands, is_backward: bool
) -> SmallKernel | None:
    """None if another kernel must run the pass, or runs it faster."""
    if not _has_features(config, operands, is_backward):
        return None
    spec, sizes = SmallSpec.of(config, operands, is_backward), operands.sizes
    steps = _steps(config, sizes, is_backward)
    layout = _tiling(gpu, spec, packed_tiles(sizes), steps, is_backward)
    kernel, steps = Kernel(gpu, config, operands, spec, layout), math.ceil(steps / layout.splits)
    if spec.stored == "float32" and not (is_backward or config.stands_alone):
        # A derivative's passes must agree in their scores, and the others split float32 otherwise.
        return small_kernel(gpu, config, operands, is_backward=True) and kernel
    return kernel if steps <= _MOST_STEPS and pays(kernel, steps, is_backward) else None
