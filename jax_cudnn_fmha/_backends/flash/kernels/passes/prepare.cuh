// The kernel before the backward one: it computes each query's statistics, and zeroes dQ's sums.
//
// A block takes one tile of queries of one head, with 16 rows in each warp. Memory bounds it.
#pragma once
#include "common/operands.cuh"
#include "common/softmax.cuh"
#include "epilogue/dq_sums.cuh"
#include "epilogue/remainder.cuh"
#include "passes/query_blocks.cuh"
#include "passes/row_stats.cuh"

struct PrepareArguments {
  TokenView<const u16> out, d_out;
  Remainders remainders;
  const float *lse, *offset, *d_lse;  // d_lse may be null.
  const float* lift;                  // With kLifts, the exponent of P's lift.
  TokenScales out_scales, d_out_scales;
  TileStats* stats;
  QuerySums* sums;
  QueryBlocks blocks;
};

// Trades a quad's 32 loaded columns of a row, so that each lane has four of either 16, as an MMA
// takes them.
DEVICE void deal(uint4 x, uint2 (&sixteens)[2]) {
  const bool is_low = lane_index() % 4 < 2;
  const uint2 theirs = {__shfl_xor_sync(kWholeWarp, is_low ? x.z : x.x, 2),
                        __shfl_xor_sync(kWholeWarp, is_low ? x.w : x.y, 2)};
  sixteens[0] = is_low ? uint2{x.x, x.y} : theirs;
  sixteens[1] = is_low ? theirs : uint2{x.z, x.w};
}

// The columns that fit the registers at once.
constexpr int kRunColumns = kValueSize < 256 ? kValueSize : 256;

// The dot product of eight steps of the remainder with eight entries of dO.
DEVICE float dot(const RemainderSteps<8>& steps, uint4 d_out) {
  const u32 pairs[] = {d_out.x, d_out.y, d_out.z, d_out.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(pairs[i], Spec::Element{});
    sum += steps.values[2 * i] * pair.x + steps.values[2 * i + 1] * pair.y;
  }
  return sum;
}

// Partial sums of delta = rowsum(dO * O). The diagonals of `upper` and `lower` have those of the
// rounded output. Each lane of a row's quad has a part of the remainder's.
struct Deltas {
  float upper[4] = {}, lower[4] = {}, of_remainders[2] = {};
};

// Adds kRunColumns columns of a warp's rows to their deltas. In float32, the last two arguments
// choose the float16 part of O and of dO.
DEVICE void accumulate_delta(Deltas& sums, const PrepareArguments& a, int first_token, int column,
                             int out_part, int d_out_part) {
  constexpr int kLoads = ceil_div(kRunColumns, 32);
  const QueryBlocks& blocks = a.blocks;
  uint4 out[kLoads][2] = {}, d_out[kLoads][2] = {};
  using Steps = Either<Spec::kRemainderBytes == 2, uint4, uint2>;
  Steps steps[kLoads][2] = {};
  float units[ceil_div(kLoads, 2)][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) {
    const Corner at = blocks.corner(first_token + lane_row(i % 2));
    const int eight = column / 8 + i / 2 * 4 + lane_index() % 4;
    if (at.token >= blocks.tokens || 8 * eight >= a.out.size) continue;
    out[i / 2][i % 2] = __ldg(eights<const uint4>(a.out, at) + out_part * kValueSize / 8 + eight);
    d_out[i / 2][i % 2] =
        __ldg(eights<const uint4>(a.d_out, at) + d_out_part * kValueSize / 8 + eight);
    if (!kKeepsRemainder) continue;
    steps[i / 2][i % 2] = __ldg(eights<const Steps>(a.remainders.steps, at) + eight);
    const float* const of_row = a.remainders.units_of(at);
    if (i / 2 % 2 == 0) units[i / 4][i % 2] = __ldg(of_row + column / kRemainderRun + i / 4);
  }
#pragma unroll
  for (int i = 0; i < 2 * kLoads * kKeepsRemainder; ++i) {
    sums.of_remainders[i % 2] +=
        units[i / 4][i % 2] *
        dot(bit_cast<RemainderSteps<8>>(steps[i / 2][i % 2]), d_out[i / 2][i % 2]);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    uint2 x[2][2], y[2][2];
    deal(out[i][0], x[0]), deal(out[i][1], x[1]), deal(d_out[i][0], y[0]), deal(d_out[i][1], y[1]);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      warp_mma(sums.upper, x[0][k], x[1][k], y[0][k]);
      warp_mma(sums.lower, x[0][k], x[1][k], y[1][k]);
    }
  }
}

// The deltas of a quad's two rows, in the lane that holds the MMA's diagonal.
//
// They come from the tensor cores, 16 columns at a time, as dP does. Where one key has all the
// probability, dP - delta then cancels exactly. Huge queries and keys would magnify any difference.
DEVICE float2 row_deltas(const PrepareArguments& a, int first_token) {
  Deltas sums;
  const auto add = [&](int out_part, int d_out_part) {
#pragma unroll 1
    for (int column = 0; column < kValueSize; column += kRunColumns) {
      accumulate_delta(sums, a, first_token, column, out_part, d_out_part);
    }
  };
  if (kParts == 2) add(1, 0), add(0, 1);
  add(0, 0);
  float2 deltas =
      lane_row(0) % 2 ? float2{sums.upper[1], sums.lower[3]} : float2{sums.upper[0], sums.lower[2]};
  if (kKeepsRemainder) {
    deltas.x += quad_sum(sums.of_remainders[0]), deltas.y += quad_sum(sums.of_remainders[1]);
  }
  return deltas;
}

// At these sizes ptxas would take a few more than 128 registers, which costs an SM a quarter of its
// thread blocks. 0 leaves the choice to ptxas.
constexpr int kPrepareBlocks = 96 < kValueSize && kValueSize <= 128 ? 256 / kQueries : 0;

extern "C" __global__ void __launch_bounds__(2 * kQueries, kPrepareBlocks)
    flash_prepare(const PrepareArguments a) {
  const QueryBlocks& blocks = a.blocks;
  const int first_row = threadIdx.x / 32 * kWarpRows;
  const bool has_diagonal = lane_row(0) / 2 == lane_index() % 4;
  float lse[2] = {-infinity(), -infinity()}, offset[2] = {}, d_lse[2] = {}, unit[2] = {1, 1};
  bool has_coarse_rows = false, has_dead_rows = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = blocks.first_token() + first_row + lane_row(half);
    if (!has_diagonal || token >= blocks.tokens) continue;
    const u64 place = blocks.in_stats(token);
    lse[half] = a.lse[place], offset[half] = a.offset[place];
    if (a.d_lse) d_lse[half] = a.d_lse[place];
    if (!kIsFloat32) continue;
    unit[half] = widen(bfloat16(*a.out_scales.at(blocks.batch(), blocks.head(), token))) *
                 widen(bfloat16(*a.d_out_scales.at(blocks.batch(), blocks.head(), token)));
  }
  if (kSumsDq) a.sums[blocks.in_workspace()].clear();
  const float2 sums = row_deltas(a, blocks.first_token() + first_row);

  TileStats& stats = a.stats[blocks.in_workspace()];
  const float lift = kLifts ? __ldg(a.lift) : 0;
  if (kLifts && threadIdx.x == 0) stats.unit = fast_exp2(-lift);
#pragma unroll
  for (int half = 0; half < 2 && has_diagonal; ++half) {
    const int row = first_row + lane_row(half);
    const float whole = offset[half] + lse[half], rest = offset[half] - whole + lse[half];
    const bool is_live = lse[half] != -infinity(), splits = is_live && is_coarse(whole);
    stats.offset[row] = splits ? whole : 0;
    stats.rows.lse[row] = is_live ? (splits ? rest : whole) * kLog2E - lift : infinity();
    stats.rows.delta[row] = is_live ? (half ? sums.y : sums.x) * unit[half] - d_lse[half] : 0;
    has_coarse_rows |= splits;
    has_dead_rows |= !is_live && blocks.first_token() + row < blocks.tokens;
  }
  const int2 flags = {__syncthreads_or(has_coarse_rows), __syncthreads_or(has_dead_rows)};
  if (threadIdx.x == 0) stats.rows.has_coarse_rows = flags.x, stats.rows.has_dead_rows = flags.y;
  if (kUsesSemaphore && threadIdx.x < kAdderWarps) stats.semaphores[threadIdx.x] = 0;
}
