// The kernel after a backward one that sums dQ: it scales and rounds those sums.
//
// A block takes one tile of queries of one head. Each warp transposes its share from register order
// into rows, through shared memory. Memory bounds it.
#pragma once
#include "epilogue/dq_sums.cuh"
#include "epilogue/store.cuh"
#include "passes/query_blocks.cuh"
#include "passes/row_stats.cuh"

struct FinishArguments {
  const TileStats* stats;
  QuerySums* sums;
  TokenView<u16> d_query;
  QueryBlocks blocks;
  float scale;
};

extern "C" __global__ void __launch_bounds__(32 * kSummingWarps)
    flash_finish(const FinishArguments a) {
  constexpr int kRowParts = kShareColumns / 8;
  // The padding spreads a warp's eight rows over the banks.
  __shared__ __align__(16) u32 pairs[kSummingWarps][kWarpRows][kShareColumns / 2 + 4];
  const QueryBlocks& blocks = a.blocks;
  const int warp = threadIdx.x / 32;
  const Share share(warp);
  const float* const lse = a.stats[blocks.in_workspace()].rows.lse + share.row;
  const auto is_live = [&](int half) {
    return !Spec::kHasDeadRows || lse[lane_row(half)] != infinity();
  };
  const float scale = a.scale * gradient_unit(a.stats);
  const RowFactors factors = {{scale, scale}, {is_live(0), is_live(1)}};
  float sums[kShareColumns / 2];
  u32 rounded[kShareColumns / 4];
  a.sums[blocks.in_workspace()].warps[warp].read(sums);
  pack(rounded, sums, factors);
#pragma unroll
  for (int i = 0; i < 2 * kRowParts; ++i) {
    pairs[warp][lane_row(i % 2)][i / 2 * 4 + lane_index() % 4] = rounded[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < ceil_div(kRowParts, 2); ++i) {
    const int row = (32 * i + lane_index()) / kRowParts, part = (32 * i + lane_index()) % kRowParts;
    const int token = blocks.first_token() + share.row + row, place = share.column / 8 + part;
    if (row >= kWarpRows || token >= blocks.tokens || 8 * place >= a.d_query.size) continue;
    eights<uint4>(a.d_query, blocks.corner(token))[place] =
        reinterpret_cast<uint4*>(pairs[warp][row])[part];
  }
}
