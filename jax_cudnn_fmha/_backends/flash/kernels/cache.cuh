// The forward pass over KV caches, dense or paged, on Hopper. cache_work.cuh says who does what.
//
// The producer's lanes each load a page, or a part of one. One warp alone could not keep up with
// small pages. The consumers fetch their own queries.
#pragma once

#include "attention.cuh"
#include "cache_merge.cuh"

// So many tokens lie together. A dense cache has whole tiles.
constexpr int kBoxTokens = Variant::kBoxTokens, kBoxes = kColumns / kBoxTokens;
constexpr bool kIsPaged = Variant::kPageSize > 0;
constexpr int kPageSize = kIsPaged ? Variant::kPageSize : 1;
// TMA takes about as long for a box as for 4 KB, so a small page should come in one.
constexpr bool kInterleaves = Variant::kInterleaves;

struct CacheArguments {
  TensorMap key, value;
  Work work;
  Results results;
  const Variant::Element* query;  // [B, T, N, query_size]
  const int* page_table;          // [sequences, table_size]
  const int* tile_lists;          // [sequences, list_size], under a mask.
  Draft draft;
  Masks masks;
  int query_size, table_size, list_size;
  ScoreArguments scores;
  Variant::BiasMap bias;
};

struct Shared {
  Ring<Step, Variant::kStages> key_ring, value_ring;
  BiasRing<0> bias;
  QueryTile queries;
  Tile<kColumns, kHeadSize, kInterleaves> keys[Variant::kStages];
  Tile<kColumns, kValueSize, kInterleaves> values[Variant::kStages];
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { key_ring.init(), value_ring.init(); }
};

// Calls `visit(bundle, first, end)` for the steps that this block has of each of its bundles.
template <typename Visit>
DEVICE void for_each_piece(const Work& work, Visit visit) {
  const Cut* const cuts = work.cuts + blockIdx.x / work.team_size;
  // The shuffles tell the compiler that the loops are uniform.
  const auto uniform = [](int x) { return __shfl_sync(kWholeWarp, x, 0); };
  int index = uniform(cuts[0].bundle), first = uniform(cuts[0].step);
  const int last = uniform(cuts[1].bundle), last_end = uniform(cuts[1].step);
#pragma unroll 1
  for (; index < last + (last_end > 0); ++index, first = 0) {
    const Bundle bundle = work.bundles[index];
    visit(bundle, first, index == last ? last_end : uniform(bundle.steps));
  }
}

// One of the producer's warps: it loads the keys or the values, and of those some boxes of each
// tile.
class Loader {
 public:
  static constexpr int kWarpsEach = kBoxes > 1 ? kProducerWarps / 2 : 1;

  DEVICE Loader(const CacheArguments& a, const Bundle& bundle, int part)
      : a_(a),
        reach_(bundle.band),
        sequence_(bundle.sequence),
        first_tile_(bundle.first_tile),
        head_((bundle.first_unit + blockIdx.x % a.work.team_size) / bundle.row_tiles),
        part_(part) {}

  template <typename Slot>
  DEVICE void run(Ring<Step, Variant::kStages>& ring, Slot* slots, const TensorMap& map, u32& turn,
                  int first, int end) const {
    if (first == end) return;
    Found next = find(first);
#pragma unroll 1
    for (int step = first; step < end; ++step, ++turn) {
      // The tables are read a step ahead, since they may be as far away as the cache.
      const Found found = next;
      next = find(min(step + 1, end - 1));
      const u32 stage = ring.acquire(turn);
      if (part_ == 0 && lane_index() == 0) {
        ring.notes[stage] = {found.column};
        ring.filled[stage].arrive_expecting(sizeof(Slot));
      }
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (32 * i + lane_index() >= kOwnBoxes) continue;
        const u32 key = found.column + row_of(i);
        const Corner at = {found.pages[i], int(kIsPaged ? key % kPageSize : key), head_};
        if constexpr (kInterleaves) {
          const int group = at.batch * (kPageSize / 8) + at.token / 8;
          slots[stage].load_groups(map, group, head_, ring.filled[stage], row_of(i));
        } else {
          slots[stage].load(map, at, ring.filled[stage], row_of(i));
        }
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kOwnBoxes = kBoxes / kWarpsEach, kRounds = ceil_div(kOwnBoxes, 32);

  struct Found {
    int column, pages[kRounds];
  };

  DEVICE int row_of(int round) const {
    return (part_ * kOwnBoxes + (32 * round + lane_index()) % kOwnBoxes) * kBoxTokens;
  }

  // Out of reach it names no page, and TMA gives zeros without reading anything.
  DEVICE Found find(int step) const {
    const int tile = kHasTable ? __ldg(a_.tile_lists + u64(sequence_) * a_.list_size + step)
                               : first_tile_ + step;
    Found found = {tile * kColumns, {sequence_}};
#pragma unroll
    for (int i = 0; i < kRounds * kIsPaged; ++i) {
      const int key = found.column + row_of(i);
      const int* const entry =
          a_.page_table + u64(sequence_) * a_.table_size + u32(key) / kPageSize;
      found.pages[i] = key + kBoxTokens > reach_.first && key < reach_.end ? __ldg(entry) : -1;
    }
    return found;
  }

  const CacheArguments& a_;
  const KeysInReach reach_;
  const int sequence_, first_tile_, head_, part_;
};

DEVICE void produce(const CacheArguments& a, Shared& shared, int warp) {
  if (warp / 2 >= Loader::kWarpsEach) return;
  u32 turn = 0;
  for_each_piece(a.work, [&](const Bundle& bundle, int first, int end) {
    const Loader loader(a, bundle, warp / 2);
    if (warp % 2 == 0) {
      loader.run(shared.key_ring, shared.keys, a.key, turn, first, end);
    } else {
      loader.run(shared.value_ring, shared.values, a.value, turn, first, end);
    }
  });
}

// One warp's 16 rows of a unit, as attention.cuh takes them.
struct PackedRows {
  const CacheArguments& a;
  Shared& shared;
  const KeysInReach reach;
  const Row rows[2];
  const RowMask masks[2];
  // By position, the warp's rows see all of the tiles that start from the first to the last.
  const int first_full, last_full;
  Kept kept_ahead;

  DEVICE PackedRows(const CacheArguments& a, Shared& shared, const Bundle& bundle, int warp)
      : a(a),
        shared(shared),
        reach(bundle.band),
        rows{Row(a.work, bundle, blockIdx.x, warp * kWarpRows + lane_row(0)),
             Row(a.work, bundle, blockIdx.x, warp * kWarpRows + lane_row(1))},
        masks{RowMask(a.work, a.draft, bundle.band, rows[0]),
              RowMask(a.work, a.draft, bundle.band, rows[1])},
        first_full(
            __reduce_max_sync(kWholeWarp, max(masks[0].first_full(), masks[1].first_full()))),
        last_full(__reduce_min_sync(kWholeWarp, min(masks[0].last_full(), masks[1].last_full()))) {}

  // Rows that are not live get zeros.
  DEVICE void load_queries(int warp) const {
    u32 pairs[kHeadSize / 4];
#pragma unroll
    for (int i = 0; i < kHeadSize / 4; ++i) {
      const int column = lane_column() + column_step(2 * i);
      const auto* const from = a.query + rows[i % 2].in_tokens(a.work) * a.query_size + column;
      const bool is_read = masks[i % 2].is_live() && column < a.query_size;
      pairs[i] = is_read ? __ldg(reinterpret_cast<const u32*>(from)) : 0;
    }
    sync_warpgroup();
    shared.queries.strip(warp * kWarpRows).write<kHeadSize>(pairs);
    sync_warpgroup();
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
      scores[i] = a.scores.modified(scores[i], bias, at, indices).value;
    }
  }

  DEVICE bool has_padding(Step step) const {
    return step.column < reach.first || step.column + kColumns > reach.end;
  }

  DEVICE bool is_padding(Step step, int row) const {
    return row < kColumns && (step.column + row < reach.first || step.column + row >= reach.end);
  }

  DEVICE Kept survivors(u32, Step) const { return {}; }
  DEVICE Scales key_scales(Step) const { return {}; }
  DEVICE Scales value_scales(Step) const { return {}; }
  DEVICE void free_queries() const {}
  DEVICE bool never() const { return a.work.group == 0; }
};

// To the outputs if the block had all of the unit's keys, and otherwise for the merge.
DEVICE void store(Attention<PackedRows>& attention, int warp, bool is_start, bool is_end) {
  const Work& work = attention.view.a.work;
  const Results& results = attention.view.a.results;
  OnlineSoftmax& softmax = attention.softmax;
#pragma unroll
  for (int half = 0; half < 2; ++half) softmax.finish(half, !attention.view.masks[half].is_live());
  const RowFactors factors = softmax.normalizers(1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row& row = attention.view.rows[half];
    if (!row.exists) continue;
    const auto pair = [&](int i) {
      const float* const x = attention.out + 4 * i + 2 * half;
      const float factor = factors.values[half];
      return factors.is_live[half] ? float2{x[0] * factor, x[1] * factor} : float2{};
    };
    if (is_start && is_end) {
      auto* const out = results.out + row.in_tokens(work) * results.size + lane_column();
#pragma unroll
      for (int i = 0; i < kValueSize / 8; ++i) {
        if (8 * i < results.size) *reinterpret_cast<u32*>(out + 8 * i) = pack(pair(i).x, pair(i).y);
      }
      if (lane_column() != 0) continue;
      results.lse[row.in_stats(work)] = softmax.log_sum(half);
      results.offset[row.in_stats(work)] = softmax.offset(half);
    } else {
      PartialRow& partial =
          results.partial(work, blockIdx.x, is_start, warp * kWarpRows + lane_row(half));
#pragma unroll
      for (int i = 0; i < kValueSize / 8; ++i) {
        *reinterpret_cast<float2*>(partial.out + 8 * i + lane_column()) = pair(i);
      }
      if (lane_column() == 0)
        partial.lse = softmax.log_sum(half), partial.offset = softmax.offset(half);
    }
  }
}

DEVICE void consume(const CacheArguments& a, Shared& shared, int warp) {
  u32 turn = 0;
  for_each_piece(a.work, [&](const Bundle& bundle, int first, int end) {
    PackedRows rows(a, shared, bundle, warp);
    Attention<PackedRows> attention(rows, shared.queries, warp);
    // Beside a prompt's chunk, the second warpgroup has nothing to do for a single token.
    const Row top(a.work, bundle, blockIdx.x, warp / 4 * kWarpgroupRows);
    if (__all_sync(kWholeWarp, top.exists && top.token < bundle.band.rows && first < end)) {
      rows.load_queries(warp);
      attention.attend(turn, end - first, [] {});
    } else {
#pragma unroll 1
      for (u32 own = turn; own != turn + end - first; ++own) {
        shared.key_ring.wait(own), shared.key_ring.release(own);
        shared.value_ring.wait(own), shared.value_ring.release(own);
      }
    }
    turn += end - first;
    store(attention, warp, first == 0, end == bundle.steps);
    __syncwarp();
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_cache(const __grid_constant__ CacheArguments a) {
  run_block<Shared>(a);
}
