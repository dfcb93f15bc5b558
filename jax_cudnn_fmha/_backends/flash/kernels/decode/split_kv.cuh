// The decode kernel, as both families run it around a main loop: split-KV attention over a dense or
// paged KV cache.
//
// A block keeps one packed tile of Q, with 16 rows for each consumer warp, and streams its split's
// share of K and V. decode/work.cuh says how that work is divided.
#pragma once
#include "common/operands.cuh"
#include "common/softmax.cuh"
#include "decode/merge.cuh"
#include "decode/pages.cuh"
#include "decode/rows.cuh"
#include "decode/work.cuh"
#include "epilogue/store.cuh"
#include "mask/block_mask.cuh"
#include "mask/tile_mask.cuh"
#include "passes/main_loop.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/scores.cuh"

constexpr bool kUsesTma = !kWidens && !kIsPortable;

using Pools = Either<kUsesTma, PoolMaps, RawPools>;

struct DecodeArguments {
  Pools pools;
  Work work;
  Results results;
  TokenView<const Spec::Element> query;
  Tables tables;
  Draft draft;
  Masks masks;
  Grid<const float> key_scale, value_scale;  // [B, K, 1, 1]
  int first_column;                          // Of V. Values above 512 take two launches.
  ScoreArguments scores;
  BiasMap bias;
};

// One warp's 16 rows of a packed tile, as the main loop's View.
template <typename Shared>
struct PackedRows {
  const DecodeArguments& a;
  Shared& shared;
  const KeysInReach reach;
  const Row rows[2];
  const RowMask masks[2];
  // By position, the warp's rows see all of a tile that starts between these columns.
  const int first_full, last_full;
  const float qk_scales[2] = {qk_scale(0), qk_scale(1)};
  Kept kept_ahead;

  DEVICE PackedRows(const DecodeArguments& a, Shared& shared, const WorkTile& work_tile, int warp)
      : a(a),
        shared(shared),
        reach(work_tile.band),
        rows{Row(a.work, work_tile, blockIdx.x, warp * kWarpRows + lane_row(0)),
             Row(a.work, work_tile, blockIdx.x, warp * kWarpRows + lane_row(1))},
        masks{RowMask(a.work, a.draft, work_tile.band, rows[0]),
              RowMask(a.work, a.draft, work_tile.band, rows[1])},
        first_full(
            __reduce_max_sync(kWholeWarp, max(masks[0].first_full(), masks[1].first_full()))),
        last_full(__reduce_min_sync(kWholeWarp, min(masks[0].last_full(), masks[1].last_full()))) {}

  // Copies the warp's rows of Q to shared memory. Rows that are not live get zeros.
  DEVICE void load_queries(int warp) const {
    sync_warpgroup();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* const from = a.query.row(rows[half].corner());
#pragma unroll 4
      for (int k = lane_index() % 4; k < kHeadSize / 8; k += 4) {
        start_copy(shared.queries.eight(warp * kWarpRows + lane_row(half), k), from + 8 * k,
                   masks[half].is_live && 8 * k < a.query.size);
      }
    }
    commit_copies(), wait_for_copies<0>(), fence_async_proxy();
    sync_warpgroup();
  }

  DEVICE float scale_in(const Grid<const float>& scales) const {
    const Position& at = rows[0].at;
    return Spec::kHasScales ? __ldg(scales.at(at.batch, u32(at.head) / a.work.group, 0, 0)) : 1;
  }

  DEVICE float qk_scale(int half) const {
    return scale_in(a.key_scale) * a.scores.head_scale(rows[half].at.batch, rows[half].at.head);
  }

  DEVICE Kept find_kept(Step step) const {
    const Kept kept = {{masks[0].kept(a.masks, rows[0].at, step.column),
                        masks[1].kept(a.masks, rows[1].at, step.column)}};
    __syncwarp();
    return kept;
  }

  // See TileMask::look_ahead.
  DEVICE void look_ahead(Step step, u32) {
    if (kHasTable) kept_ahead = find_kept(step);
  }

  DEVICE bool is_empty(Step) const { return !masks[0].is_live && !masks[1].is_live; }

  DEVICE bool is_full(Step step) const {
    if (!kHasTable) return first_full <= step.column && step.column <= last_full;
    return __all_sync(kWholeWarp, (kept_ahead.bits[0] & kept_ahead.bits[1]) == ~0u);
  }

  DEVICE Kept kept(u32, Step step) const { return kHasTable ? kept_ahead : find_kept(step); }

  DEVICE void modify(float (&scores)[kColumns / 2], u32, Step step) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      Position at = rows[half_of(i)].at;
      const int first_key = step.column + lane_column();
      at.key = first_key + column_step(i);
      const Indices indices = {at.query, i64{first_key} + column_step(i),
                               i64{first_key - at.query} + column_step(i)};
      const float bias = kHasBias ? load_bias(a.scores.bias, at, at) : 0;
      const float factor = qk_scales[half_of(i)];
      const float qk = kHasHeadScales ? __fmul_rn(scores[i], factor) : scores[i] * factor;
      scores[i] = a.scores.modified(qk, bias, at, indices).value;
    }
  }

  DEVICE bool has_padding(Step step) const {
    if (kHasRealKeys && step.is_padded) return true;
    return kUsesTma && (step.column < reach.first || step.column + kColumns > reach.end);
  }

  DEVICE bool is_padding(Step step, int row) const {
    const int key = step.column + row;
    return row < kColumns &&
           (key < reach.first || key >= reach.end || is_never_seen(a.masks, rows[0].at.batch, key));
  }

  DEVICE Kept survivors(u32, Step) const { return {}; }
  DEVICE Scales key_scales(Step) const { return {}; }
  DEVICE Scales value_scales(Step) const { return {}; }
  DEVICE void free_queries() const {}
  DEVICE bool never() const { return a.work.group == 0; }
};

// The epilogue. It writes the outputs if the block had all of the work tile's steps, and otherwise
// partial results for the merge.
template <typename View>
DEVICE void store(Attention<View>& attention, int warp, bool is_start, bool is_end) {
  const View& view = attention.view;
  const Work& work = view.a.work;
  const Results& results = view.a.results;
  OnlineSoftmax& softmax = attention.softmax;
#pragma unroll
  for (int half = 0; half < 2; ++half) softmax.finish(half, !view.masks[half].is_live);
  const RowFactors factors = softmax.normalizers(view.scale_in(view.a.value_scale));
  const int first = is_follower() * kOutColumns;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row& row = view.rows[half];
    if (!row.exists) continue;
    const auto pair = [&](int i) {
      const float* const x = attention.out + 4 * i + 2 * half;
      const float factor = factors.values[half];
      return factors.is_live[half] ? float2{x[0] * factor, x[1] * factor} : float2{};
    };
    if (is_start && is_end) {
      auto* const out = results.out.row(row.corner()) + first + lane_column();
#pragma unroll
      for (int i = 0; i < kOutColumns / 8; ++i) {
        if (first + 8 * i < results.out.size) store_pair(out + 8 * i, pair(i));
      }
      if (lane_column() != 0 || is_follower()) continue;
      results.lse[row.in_stats(work)] = softmax.log_sum(half);
      results.offset[row.in_stats(work)] = softmax.offset(half);
    } else {
      PartialRow& partial =
          results.partial(work, blockIdx.x, is_start, warp * kWarpRows + lane_row(half));
#pragma unroll
      for (int i = 0; i < kOutColumns / 8; ++i) {
        store_pair(partial.out + first + 8 * i + lane_column(), pair(i));
      }
      if (lane_column() == 0 && !is_follower())
        partial.lse = softmax.log_sum(half), partial.offset = softmax.offset(half);
    }
  }
}
