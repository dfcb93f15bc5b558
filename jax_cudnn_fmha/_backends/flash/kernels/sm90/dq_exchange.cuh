// How Hopper's two consumer warpgroups compute their shares of dQ, and add them to the sums.
#pragma once
#include "common/operands.cuh"
#include "epilogue/dq_sums.cuh"
#include "passes/row_stats.cuh"

DEVICE WarpSums& sums_in(Staging& staging) {
  static_assert(!kSumsDq || sizeof(WarpSums) <= sizeof(Staging));
  return reinterpret_cast<WarpSums&>(staging);
}

DEVICE void stage_sums(const float (&x)[kShareColumns / 2], Staging& staging) {
  wait_until_stores_have_read();
  sums_in(staging).write(x);
  fence_async_proxy();
  __syncwarp();
}

// A bulk addition from shared memory is much faster than atomics from registers.
DEVICE void add_sums(WarpSums* to, const float (&x)[kShareColumns / 2], Staging& staging) {
  stage_sums(x, staging);
  if (!is_leader()) return;
  bulk_add(to, sums_in(staging));
  commit_stores();
}

// A right operand of ones. dS times it has dS's row sums in each of 8 columns.
struct Ones {
  Tile<8, kPanelColumns> tile;

  DEVICE void init() {
    for (u32& pair : reinterpret_cast<u32(&)[sizeof(tile) / 4]>(tile)) pair = pack(1, 1);
  }
};

struct QueryShare {
  float d_query[kShareColumns / 2], row_sums[4];
};

// dQ needs the dS of both warpgroups, which they exchange here.
//
// A warpgroup writes a step's dS only after the other has written the one before, and so has read
// the one three steps back. Hence three tiles need no barrier for being free.
struct Exchange {
  static constexpr int kStages = 3;
  using Tiles = Tile<kRows, kColumns>[kStages];
  Barrier full[kStages];

  DEVICE void init() {
    for (Barrier& barrier : full) barrier.init(kConsumerWarps);
  }

  DEVICE void write(Tiles& tiles, u32 pipe_index, int warp, const u32 (&d_scores)[kColumns / 4]) {
    tiles[pipe_index % kStages].strip(warp * kWarpRows).write<kColumns>(d_scores);
    arrive(pipe_index);
  }

  DEVICE void arrive(u32 pipe_index) {
    if (lane_index() == 0) full[pipe_index % kStages].arrive();
  }

  // Starts a warpgroup's share of dS K, and for `accurate_grad` its share of dS's row sums.
  DEVICE void start_gemm(QueryShare& result, const Tiles& tiles, u32 pipe_index,
                         const TokenTile<kRows, kHeadSize>& keys, const Ones& ones, int warpgroup) {
    const Share share(4 * warpgroup);
    full[pipe_index % kStages].wait(pipe_index / kStages);
    mma_fence();
#pragma unroll
    for (int k = 0; k < kRows / 16 >> Spec::kHasKeylessWarpgroup; ++k) {
      mma(result.d_query, tiles[pipe_index % kStages].rows(k, share.row),
          keys.rows(k, share.column), k > 0);
    }
    // Warpgroups that have the same queries take half of the keys each.
    constexpr int kSteps = kQueries == 128 ? kRows / 16 : kRows / 32;
    auto d_scores = tiles[pipe_index % kStages].rows(0, share.row);
    if (share.column > 0) d_scores.base += kSteps * kRowBytes;
#pragma unroll
    for (int k = 0; k < kSteps * kIsAccurate; ++k) {
      mma(result.row_sums, d_scores, ones.tile.columns(0), k > 0);
      d_scores.constant += kRowBytes;
    }
    mma_commit();
  }
};
