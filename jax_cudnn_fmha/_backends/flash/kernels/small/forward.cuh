// The forward pass of a small call, in one launch. small/rows.cuh says how warps share the work.
#pragma once
#include "epilogue/remainder.cuh"
#include "small/merge.cuh"
#include "small/rows.cuh"
#include "small/weights.cuh"

struct SmallForwardArguments {
  SmallInputs in;
  TokenView<Stored> out;
  Remainders remainders;
  float *lse, *offset;      // [B, N, T]
  Grid<const float> sinks;  // [B, N, 1, 1]
  ScoreArguments scores;
  BiasMap bias;
};

struct ForwardTiles {
  WarpTile<kHeadSize> queries;
  KeySlot slots[kStages];
};

// The softmax's denominator of a thread's two rows. `totals` are relative to `row_max`.
struct alignas(16) Denominator {
  float row_max[2] = {kLowest, kLowest}, totals[2] = {};

  // Becomes that of all parts together, and gives each one's share.
  template <int kCount>
  DEVICE void merge(const Denominator (&parts)[kCount], float (&shares)[kCount][2]) {
#pragma unroll
    for (int half = 0; half < kLiveHalves; ++half) {
#pragma unroll
      for (const Denominator& x : parts) row_max[half] = fmaxf(row_max[half], x.row_max[half]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float decay = fast_exp2((parts[i].row_max[half] - row_max[half]) * kLog2E);
        totals[half] += shares[i][half] = __fmul_rn(parts[i].totals[half], decay);
      }
      // Where one part has all the weight, its output stays exactly as it is.
      const float inverse = fast_reciprocal(totals[half]);
#pragma unroll
      for (auto& x : shares) x[half] = x[half] == totals[half] ? 1 : x[half] * inverse;
    }
  }
};

// Its values are the normalised output.
using Attended = Part<kValueSize / 2, Denominator>;

template <typename Probs>
DEVICE void count_rounded(OnlineSoftmax& softmax, Probs& probs) {
  if constexpr (!kHoldsFloat32) softmax.add_rounded(probs.pairs);
}

DEVICE Attended attend(const SmallForwardArguments& a, const WarpRows& rows, ForwardTiles& tiles) {
  OnlineSoftmax softmax(a.scores.unit());
  Attended x = {};
  const auto begin = [&] {
    tiles.queries.copy(a.in.query, [&](int row) { return rows.query(row); }, rows.real_rows());
  };
  const auto add_step = [&](int step, KeySlot& slot, Kept kept, u32 seen) {
    if (!seen) return;
    float scores[kColumns / 2];
    tiles.queries.dot(scores, slot.keys);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      if (half_of(i) < kLiveHalves) scores[i] = rows.modified(scores[i], step, i).value;
    }
    hide(scores, kept);
    softmax.absorb(scores), softmax.rescale(x.values);
    Weights probs;
    probs.take(scores), count_rounded(softmax, probs), probs.add_product(x.values, slot.values);
  };
  rows.for_each_step(rows.steps_in_reach(), tiles.slots, begin, add_step);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax.finish(half, false);
    x.weight.totals[half] = softmax.total(half);
    x.weight.row_max[half] = x.weight.totals[half] == 0 ? kLowest : softmax.offset(half);
  }
  const RowFactors factors = softmax.normalizers(1);
#pragma unroll
  for (int i = 0; i < kValueSize / 2; ++i)
    x.values[i] = half_of(i) < kLiveHalves && factors.is_live[half_of(i)]
                      ? x.values[i] * factors.values[half_of(i)]
                      : 0;
  return x;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    flash_small_forward(const __grid_constant__ SmallForwardArguments a) {
  const int warp = warp_index();
  auto* const of_warps = memory_of_warps<WarpMemory<ForwardTiles, Attended>>();
  const WarpRows rows(a.in, a.scores, blockIdx.x * kWarps + warp);
  float sinks[2] = {};
#pragma unroll
  for (int half = 0; half < kLiveHalves * Spec::kHasSinks; ++half) {
    const Corner at = rows.query(lane_row(half));
    sinks[half] = __ldg(a.sinks.at(at.batch, at.head, 0, 0));
  }
  Attended x = attend(a, rows, of_warps[warp].tiles);
  merge_splits(x, of_warps, warp);
  if (rows.split > 0 || !rows.exists) return;

  const RowFactors factors = {{1, 1}, {x.weight.totals[0] != 0, x.weight.totals[1] != 0}};
  RowFactors shares = {{1, 1}, {true, true}};
#pragma unroll
  for (int half = 0; half < kLiveHalves * Spec::kHasSinks; ++half) {
    const float total = x.weight.totals[half];
    const float of_sink = fast_exp2((sinks[half] - x.weight.row_max[half]) * kLog2E);
    if (factors.is_live[half]) shares.values[half] = total * fast_reciprocal(total + of_sink);
  }
  const auto corner_of = [&](int row) { return rows.query(row); };
  of_warps[warp].tiles.slots[0].values.store<kLiveHalves>(x.values, shares, a.out, corner_of,
                                                          rows.real_rows());
  if (kKeepsRemainder) a.remainders.store(x.values, factors, corner_of, 0);
#pragma unroll
  for (int half = 0; half < kLiveHalves; ++half) {
    const Corner at = rows.query(lane_row(half));
    if (lane_column() != 0 || at.token >= a.out.tokens) continue;
    const u32 place = (at.batch * a.out.heads + at.head) * a.out.tokens + at.token;
    a.lse[place] = kHoldsFloat32 ? logf(x.weight.totals[half]) : __logf(x.weight.totals[half]);
    a.offset[place] = factors.is_live[half] ? x.weight.row_max[half] : 0;
  }
}
