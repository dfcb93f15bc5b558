// The backward pass of a call whose queries all fit one packed tile. See small/rows.cuh.
//
// No other warp sees a step's keys, so dK and dV are complete after it, and K and V are read once.
// float32 has no prepare kernel, and finds delta here.
#pragma once
#include "passes/prepare.cuh"
#include "passes/row_stats.cuh"
#include "small/merge.cuh"
#include "small/rows.cuh"
#include "small/weights.cuh"

struct SmallBackwardArguments {
  SmallInputs in;
  TokenView<const Stored> d_out, out;  // Only float32 has `out`.
  TokenView<Stored> d_query, d_key, d_value;
  const TileStats* stats;             // [B, N]
  const float *lse, *offset, *d_lse;  // [B, N, T], in float32 instead. d_lse may be null.
  float scale;
  ScoreArguments scores;
  BiasMap bias;
};

struct BackwardTiles {
  WarpTile<kHeadSize> queries;
  WarpTile<kValueSize> of_outputs[1 + kHoldsFloat32];
  KeySlot slots[kStages];

  DEVICE WarpTile<kValueSize>& d_out() { return of_outputs[0]; }
  DEVICE WarpTile<kValueSize>& out() { return of_outputs[kHoldsFloat32]; }
};

// The parts of a plain sum all count alike.
struct Alike {
  template <int kCount>
  DEVICE void merge(const Alike (&)[kCount], float (&factors)[kCount][2]) {
#pragma unroll
    for (auto& x : factors) x[0] = x[1] = 1;
  }
};

using QueryGradient = Part<kHeadSize / 2, Alike>;

DEVICE StationaryStats read_stats(const SmallBackwardArguments& a, const WarpRows& rows) {
  StationaryStats stats;
#pragma unroll
  for (int half = 0; half < kLiveHalves; ++half) {
    const Corner at = rows.query(lane_row(half));
    if (at.token >= a.d_out.tokens) continue;
    const u32 head = at.batch * a.d_out.heads + at.head, place = head * a.d_out.tokens + at.token;
    if (!kHoldsFloat32) {
      stats.read_row(half, a.stats[head], at.token);
    } else if (const float lse = __ldg(a.lse + place); lse != -infinity()) {
      stats.lse.values[half] = lse * kLog2E, stats.offset.values[half] = __ldg(a.offset + place);
      stats.delta.values[half] = a.d_lse ? -__ldg(a.d_lse + place) : 0;
    }
  }
  return stats;
}

// Adds each row's dO * O. It rounds as dP does, so the two cancel where one key has all the weight.
DEVICE void add_deltas(ByRow& deltas, BackwardTiles& tiles) {
  float products[kColumns / 2], diagonal[2] = {};
  tiles.d_out().dot(products, tiles.out());
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    if (lane_row(half_of(i)) == lane_column() + column_step(i)) diagonal[half_of(i)] = products[i];
  }
#pragma unroll
  for (int half = 0; half < kLiveHalves; ++half) deltas.values[half] += quad_sum(diagonal[half]);
}

// Stores a step's dK or dV: the transpose of P or dS, times the rows' tokens.
template <int kSize>
DEVICE void store_for_keys(const Weights& weights, WarpTile<kSize>& tokens, float factor,
                           WarpTile<kSize>& staging, const TokenView<Stored>& to,
                           const WarpRows& rows, int step, u32 seen) {
  float gradient[kSize / 2];
  weights.transposed_product(gradient, tokens);
  const RowFactors factors = {{factor, factor},
                              {bool(seen >> lane_row(0) & 1), bool(seen >> lane_row(1) & 1)}};
  staging.template store<2>(
      gradient, factors, to, [&](int column) { return rows.key(step, column); },
      rows.real_columns(step));
}

extern "C" __global__ void __launch_bounds__(kThreads)
    flash_small_backward(const __grid_constant__ SmallBackwardArguments a) {
  const int warp = warp_index();
  auto* const of_warps = memory_of_warps<WarpMemory<BackwardTiles, QueryGradient>>();
  BackwardTiles& tiles = of_warps[warp].tiles;
  const WarpRows rows(a.in, a.scores, blockIdx.x * kWarps + warp);
  const auto corner_of = [&](int row) { return rows.query(row); };
  StationaryStats stats = read_stats(a, rows);
  const float unit = gradient_unit(a.stats);
  const RowFactors factors = {{a.scale * unit, a.scale * unit},
                              {stats.lse(0) != infinity(), stats.lse(2) != infinity()}};
  const auto begin = [&] {
    const u32 own = (factors.is_live[0] | factors.is_live[1] << 8) << lane_row(0);
    const u32 live =
        rows.real_rows() & (Spec::kHasDeadRows ? __reduce_or_sync(kWholeWarp, own) : ~0u);
    tiles.queries.copy(a.in.query, corner_of, live), tiles.d_out().copy(a.d_out, corner_of, live);
    if (kHoldsFloat32) tiles.out().copy(a.out, corner_of, live);
  };

  QueryGradient d_query = {};
  const auto add_step = [&](int step, KeySlot& slot, Kept kept, u32 seen) {
    if (kHoldsFloat32 && step == rows.split) add_deltas(stats.delta, tiles);
    Weights probs = {}, d_scores = {};
    if (seen) {
      float scores[kColumns / 2], d_probs[kColumns / 2];
      tiles.queries.dot(scores, slot.keys), tiles.d_out().dot(d_probs, slot.values);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        const Modified x =
            half_of(i) < kLiveHalves ? rows.modified(scores[i], step, i) : Modified{};
        const float power =
            above(x.value, a.scores.unit(), stats.offset(i)) * kLog2E - stats.lse(i);
        scores[i] = fast_exp2(kept(i) ? power : -infinity());
        // Where P is 0, the slope may be NaN.
        const float d_score = scores[i] * (d_probs[i] - stats.delta(i)) * x.slope;
        d_probs[i] = scores[i] != 0 ? rows.scaled(d_score, i) : 0;
      }
      probs.take(scores), d_scores.take(d_probs);
      d_scores.add_product(d_query.values, slot.keys);
    }
    store_for_keys(probs, tiles.d_out(), unit, slot.values, a.d_value, rows, step, seen);
    store_for_keys(d_scores, tiles.queries, a.scale * unit, slot.keys, a.d_key, rows, step, seen);
  };
  const int steps =
      rows.exists * (kIsOneStep ? 1 : ceil_div(a.d_key.tokens * kTileHeads, kColumns));
  rows.for_each_step({0, steps}, tiles.slots, begin, add_step);
  merge_splits(d_query, of_warps, warp);
  if (rows.split == 0)
    tiles.queries.store<kLiveHalves>(d_query.values, factors, a.d_query, corner_of,
                                     rows.real_rows());
}
