// The kernel after a sparse backward one: it scales and rounds one gradient's sums.
//
// A warp takes 16 rows of a panel, in the layout of an accumulator. Memory bounds it.
#pragma once
#include "epilogue/store.cuh"
#include "passes/row_stats.cuh"
#include "sparse/sums.cuh"

struct SparseFinishArguments {
  const float* sums;  // [B, heads, rows, width]
  TokenView<u16> gradient;
  const TileStats* stats;
  int rows, width, together;
  int is_d_query;
  float scale;
  int head_blocks;  // The thread blocks for each head.
};

constexpr int kFinishingWarps = 8;

extern "C" __global__ void __launch_bounds__(32 * kFinishingWarps)
    flash_sparse_finish(const SparseFinishArguments a) {
  const u32 head = blockIdx.x / a.head_blocks, panels = ceil_div(a.width, kPanelColumns);
  const u32 warp = blockIdx.x % a.head_blocks * kFinishingWarps + threadIdx.x / 32;
  const int first = warp / panels * kWarpRows, column = warp % panels * kPanelColumns;
  const SumsLayout layout = {u32(a.width), u32(a.together)};
  const float scale = a.scale * gradient_unit(a.stats);
  RowFactors factors = {{scale, scale}, {true, true}};
  float x[kPanelColumns / 2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = first + lane_row(half);
    if (row >= a.gradient.tokens) continue;
    layout.read(a.sums + u64{head} * a.rows * a.width, row, column, x, half);
    if (!a.is_d_query) continue;
    const TileStats& stats = a.stats[head * (a.rows / kQueries) + row / kQueries];
    factors.is_live[half] = __ldg(stats.rows.lse + row % kQueries) != infinity();
  }
  store_rows(x, factors, a.gradient.from(column), [&](int row) {
    return Corner{int(head / a.gradient.heads), first + row, int(head % a.gradient.heads)};
  });
}
