// The merge kernel of split-KV, for the partial results of a work tile that spans several splits.
//
// It runs after the decode kernel, so no block waits for another. A warp merges one row, or all
// eight warps of a block share one.
#pragma once
#include "common/softmax.cuh"
#include "decode/rows.cuh"
#include "decode/work.cuh"
#include "epilogue/remainder.cuh"

constexpr int kMergeWarps = 8;

// One row's normalised output over some of its keys. Each decode block has two sets of `most_rows`
// of these: for a work tile that it continues, and for one that it starts but does not finish.
struct alignas(16) PartialRow {
  float out[kValueSize];
  float lse, offset;
};

// If a derivative needs the remainder, the output is float32, and XLA rounds its few rows.
using OutElement = Either<kKeepsRemainder, float, Spec::Element>;

DEVICE void store_pair(float* to, float2 x) { *reinterpret_cast<float2*>(to) = x; }
DEVICE void store_pair(Spec::Element* to, float2 x) {
  *reinterpret_cast<u32*>(to) = pack(x.x, x.y);
}

struct Results {
  TokenView<OutElement> out;  // The columns of this launch.
  float *lse, *offset;        // [B, N, T]
  PartialRow* partials;

  DEVICE PartialRow& partial(const Work& work, int block, bool is_start, int row) const {
    return partials[(2 * block + is_start) * work.most_rows + row];
  }
};

struct MergeArguments {
  Work work;
  Results results;
  // 1, or kMergeWarps for few rows: one long sequence may have a partial result in every split.
  int warps_per_row;
};

// A lane's columns of a merged row. `total` and `sums` are relative to `row_max`.
struct Merged {
  static constexpr int kFours = ceil_div(kValueSize, 128);
  float4 sums[kFours];
  float row_max, total;

  DEVICE static Merged of(const PartialRow& part) {
    const auto [lse, offset] = __ldg(reinterpret_cast<const float2*>(&part.lse));
    Merged x = {{}, lse == -infinity() ? kLowest : offset, fast_exp2(lse * kLog2E)};
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float4 out = __ldg(reinterpret_cast<const float4*>(part.out) +
                               min(32 * i + lane_index(), kValueSize / 4 - 1));
      x.sums[i] = {out.x * x.total, out.y * x.total, out.z * x.total, out.w * x.total};
    }
    return x;
  }

  DEVICE void add(const Merged& other) {
    const float higher = fmaxf(row_max, other.row_max);
    const float ours = fast_exp2((row_max - higher) * kLog2E),
                theirs = fast_exp2((other.row_max - higher) * kLog2E);
    row_max = higher, total = total * ours + other.total * theirs;
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float4 x = sums[i], y = other.sums[i];
      sums[i] = {x.x * ours + y.x * theirs, x.y * ours + y.y * theirs, x.z * ours + y.z * theirs,
                 x.w * ours + y.w * theirs};
    }
  }

  DEVICE void store(const Work& work, const Results& results, const Row& row) const {
    const float factor = total == 0 ? 0 : fast_reciprocal(total);
    auto* const out = results.out.row(row.corner());
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const int four = 32 * i + lane_index();
      if (4 * four >= results.out.size) continue;
      store_pair(out + 4 * four, {sums[i].x * factor, sums[i].y * factor});
      store_pair(out + 4 * four + 2, {sums[i].z * factor, sums[i].w * factor});
    }
    if (lane_index() != 0) return;
    results.lse[row.in_stats(work)] = __logf(total);
    results.offset[row.in_stats(work)] = total == 0 ? 0 : row_max;
  }
};

// Latency bounds this kernel, that of fetching its instructions too: the KV cache has pushed them
// out of L2.
extern "C" __global__ void __launch_bounds__(32 * kMergeWarps) flash_merge(const MergeArguments a) {
  constexpr int kAtOnce = 3;
  __shared__ Merged of_warps[kMergeWarps][32];
  const Work& work = a.work;
  const bool share_a_row = a.warps_per_row > 1;
  const u32 warp = threadIdx.x / 32;
  const u32 blocks_per_tile = share_a_row ? work.most_rows : ceil_div(work.most_rows, kMergeWarps);
  const u32 block = blockIdx.x / blocks_per_tile, split = block / work.blocks_per_split;
  const u32 within = blockIdx.x % blocks_per_tile,
            row = share_a_row ? within : within * kMergeWarps + warp;
  const int later_splits = __ldg(&work.splits[split].later_splits),
            index = __ldg(&work.splits[split + 1].work_tile);
  if (later_splits == 0 || row >= work.most_rows) return;
  const WorkTile work_tile = work.work_tiles[index];

  Merged merged = {{}, kLowest, 0};
#pragma unroll 1
  for (int first = share_a_row ? warp * kAtOnce : 0; first <= later_splits;
       first += kAtOnce * a.warps_per_row) {
    Merged parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int part = min(first + i, later_splits);
      parts[i] =
          Merged::of(a.results.partial(work, block + part * work.blocks_per_split, part == 0, row));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i <= later_splits) merged.add(parts[i]);
    }
  }
  if (share_a_row) {
    of_warps[warp][lane_index()] = merged;
    __syncthreads();
    if (warp > 0) return;
#pragma unroll 1
    for (int i = 1; i < kMergeWarps && i * kAtOnce <= later_splits; ++i)
      merged.add(of_warps[i][lane_index()]);
  }
  // This test comes last, so that the loads need not wait for it. Partial results of a row that
  // does not exist may hold anything.
  const Row own(work, work_tile, block, row);
  if (own.exists) merged.store(work, a.results, own);
}
